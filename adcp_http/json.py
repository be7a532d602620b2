"""JSON to and from bytes, with integers of any size kept exact."""

import math
import re
from itertools import chain
from typing import Any

import msgspec

Json = dict[str, Any]


class InvalidJson(ValueError):
    """Text from outside that cannot be read. The message is safe to send back."""


def _model_fields(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    if type(value) is msgspec.Raw:  # which the encoders know, but `to_builtins` does not
        return decode(value)
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


encode = msgspec.json.Encoder(enc_hook=_model_fields, decimal_format="number").encode
decode = msgspec.json.Decoder().decode

_pack = msgspec.msgpack.Encoder(enc_hook=_model_fields).encode
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff]")
_PACKED_EXTREME = re.compile(rb"\xcb(?!\x00{8}|[\x3d-\x42\xbd-\xc2])")
_STRING = re.compile(rb'"[^"]*"')
_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_RUN = re.compile(b"0" * 21 + b"0*")
_LONG_EXPONENT = re.compile(rb"[eE][-+]?0*([2-9]\d(?!\d)|\d{3})")
_OPENING = re.compile(r"[ \n\r\t]*+([\[{])")
_AS_ARRAYS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def opens(text: str) -> str | None:
    """Says "object" or "array" if the text starts like one."""
    opening = _OPENING.match(text)
    return None if opening is None else "object" if opening[1] == "{" else "array"


def is_object_text(value: Any) -> bool:
    return type(value) is str and opens(value) == "object"


def as_object(value: Any) -> Json:
    """Empty unless it is one: what another agent sends may have any shape."""
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def object_in(text: str | bytes) -> Json:
    """Empty if the text is not a JSON object."""
    try:
        return as_object(decode(text))
    except (ValueError, RecursionError):
        return {}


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
    if text.rfind(b"null") >= 0 and _may_hold(_PACKED_NON_FINITE, value):
        _refuse_non_finite(msgspec.to_builtins(value, enc_hook=_model_fields), "")
    return text


def may_hold_long_numbers(value: Any) -> bool:
    """False only if no number in it has over 20 digits when written out in full."""
    return _may_hold(_PACKED_EXTREME, value)


def _may_hold(floats: re.Pattern[bytes], value: Any) -> bool:
    """MessagePack keeps a float's bits, so a byte search rules them out far faster than a walk."""
    try:
        return floats.search(_pack(value)) is not None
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


def most_values(text: bytes) -> int:
    """At least the number of values in the text, where a long number counts as one."""
    return 1 + text.count(b",") + text.count(b"[") + text.count(b"{")


def may_hold_huge_integers(text: bytes) -> bool:
    """Whether it has a run of digits that would be slow even to decode."""
    return b"0" * 100 in text.translate(_AS_ZEROS)


def has_more_values(text: bytes, limit: int) -> bool:
    return count_values(text, limit) > limit


def count_values(text: bytes, limit: int) -> int:
    """Counts, until past the limit, without decoding, which can take 100 times the memory.

    An empty array or object counts twice. A long number counts once for each digit, since to
    compare or fingerprint it, it is written out in full.
    """
    text = _without_escaped_marks(text)
    if text.count(b'"') > 4 * limit:
        return limit + 1
    bare = _STRING.sub(b"", text)
    values = most_values(bare)
    if values <= limit:
        runs = _LONG_RUN.finditer(bare.translate(_AS_ZEROS))
        exponents = _LONG_EXPONENT.finditer(bare)
        for digits in chain((len(run[0]) for run in runs), (int(each[1]) for each in exponents)):
            if (values := values + digits) > limit:
                break
    return values


def _without_escaped_marks(text: bytes) -> bytes:
    return text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text


def _too_deep(limit: int) -> InvalidJson:
    return InvalidJson(f"The body is nested more than {limit} levels deep (MCP_MAX_NESTING)")


def _deeper_than(limit: int, text: bytes) -> bool:
    """Works on the brackets of valid JSON, which is many times faster than walking its values."""
    outline = text.translate(_AS_ARRAYS, _NOT_STRUCTURE)
    if outline.count(b"[") <= limit:
        return False
    if b"\\" in text:
        outline = _without_escaped_marks(text).translate(_AS_ARRAYS, _NOT_STRUCTURE)
    brackets = b"".join(outline.replace(b'""', b"").split(b'"')[::2])
    depth = 0
    while brackets and depth <= limit:
        brackets, depth = brackets.replace(b"[]", b""), depth + 1
    return depth > limit
