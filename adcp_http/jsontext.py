"""JSON to and from bytes, with integers of any size kept exact."""

import math
import re
from typing import Any

import msgspec

Json = dict[str, Any]


class InvalidJson(ValueError):
    """Text from outside that cannot be read. The message is safe to send back."""


def _model_fields(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


encode = msgspec.json.Encoder(enc_hook=_model_fields, decimal_format="number").encode
decode = msgspec.json.Decoder().decode

_pack = msgspec.msgpack.Encoder(enc_hook=_model_fields).encode
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff]")
_ESCAPED_MARK = re.compile(rb'\\[\\"]')
_AS_ARRAYS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def on_one_line(text: bytes) -> bytes:
    """Escapes the characters that JSON allows raw but that some readers take for a line's end."""
    if text.isascii():
        return text
    for mark in "\x85\u2028\u2029":
        text = text.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return text


def encode_exactly(value: Any) -> bytes:
    """Like `encode`, but refuses NaN and infinity, which would silently turn into null."""
    text = encode(value)
    # On JSON, CPython searches backwards about four times as fast as forwards.
    if text.rfind(b"null") >= 0 and _may_hold_non_finite(value):
        _refuse_non_finite(msgspec.to_builtins(value, enc_hook=_model_fields), "")
    return text


def _may_hold_non_finite(value: Any) -> bool:
    """MessagePack keeps a float's bits, so a byte search rules them out far faster than a walk."""
    try:
        return _PACKED_NON_FINITE.search(_pack(value)) is not None
    except OverflowError:
        return True


def _refuse_non_finite(value: Any, path: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{path.lstrip('.') or 'The value'} is {value}, which JSON cannot carry")
    if isinstance(value, dict):
        for name, member in value.items():
            _refuse_non_finite(member, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        for position, member in enumerate(value):
            _refuse_non_finite(member, f"{path}[{position}]")


def parse(text: bytes, max_nesting: int) -> Any:
    """Decodes text that a caller sent."""
    try:
        value = decode(text)
    except UnicodeDecodeError:
        raise InvalidJson("The body is not valid UTF-8") from None
    except RecursionError:
        raise _too_deep(max_nesting) from None
    except msgspec.DecodeError as error:
        raise InvalidJson(f"The body is not valid JSON: {error}") from None
    if len(text) > 2 * max_nesting and _deeper_than(max_nesting, text):
        raise _too_deep(max_nesting)
    return value


def _too_deep(limit: int) -> InvalidJson:
    return InvalidJson(f"The body is nested more than {limit} levels deep (MCP_MAX_NESTING)")


def _deeper_than(limit: int, text: bytes) -> bool:
    """Works on the brackets of valid JSON, which is many times faster than walking its values."""
    outline = text.translate(_AS_ARRAYS, _NOT_STRUCTURE)
    if outline.count(b"[") <= limit:
        return False
    if b"\\" in text:
        outline = _ESCAPED_MARK.sub(b"", text).translate(_AS_ARRAYS, _NOT_STRUCTURE)
    brackets = b"".join(outline.replace(b'""', b"").split(b'"')[::2])
    depth = 0
    while brackets and depth <= limit:
        brackets, depth = brackets.replace(b"[]", b""), depth + 1
    return depth > limit
