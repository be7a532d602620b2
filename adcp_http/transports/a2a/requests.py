"""Reads an A2A request: its version, its extensions, and the call that a message carries."""

import re
from typing import Any

import msgspec

from adcp_http.exchange import Exchange, Refusal
from adcp_http.json import Json, encode, is_object_text
from adcp_http.transports.a2a import names
from adcp_http.transports.a2a.dialects import DIALECTS, METHODS, Dialect
from adcp_http.transports.jsonrpc import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    MAX_ID_LENGTH,
    METHOD_NOT_FOUND,
    Message,
    RpcError,
    result_message,
)

EXAMPLE = '{"skill": "get_adcp_capabilities", "input": {}}'

_PROFILE = names.PROFILE.encode()
_VERSIONS = {version.encode() for version in DIALECTS}
_EXTENSION_HEADERS = (b"a2a-extensions", b"x-a2a-extensions")
_WHOLE_FLOAT = re.compile(rb"\.0[\s,\]}]")


class Request:
    __slots__ = ("action", "dialect", "http", "id", "in_profile", "params")

    dialect: Dialect
    action: str

    def __init__(self, message: Message, http: Exchange) -> None:
        self.id, method, self.params = message.id, message.method, message.params
        self.http = http
        if self.id is None or method is None:
            raise RpcError(INVALID_REQUEST, "An A2A request needs an id and a method")
        if (version := http.fields.get(b"a2a-version")) and version not in _VERSIONS:
            _check_version(version)
        # The versions share no method, so one that forgot its header is still understood.
        if (known := METHODS.get(method)) is None:
            problem = f"{method[:100]!r} is not an A2A method: use SendMessage or message/send"
            raise RpcError(METHOD_NOT_FOUND, problem)
        self.dialect, self.action = known
        self.in_profile = _activate_profile(http)

    @property
    def owner(self) -> str:
        if self.http.auth_info is None:
            problem = "This call needs credentials: send Authorization: Bearer <token>"
            raise Refusal(401, "auth_missing", problem)
        return self.http.auth_info.principal

    def reply(self, result: Any) -> bytes:
        return result_message(self.id, result)


def _check_version(header: bytes) -> None:
    if b".".join(header.strip().split(b".")[:2]) not in _VERSIONS:
        problem = f"This agent speaks A2A {' and '.join(DIALECTS)}: send one as A2A-Version"
        raise RpcError(names.VERSION_NOT_SUPPORTED, problem)


def _activate_profile(http: Exchange) -> bool:
    for name in _EXTENSION_HEADERS:
        listed = http.fields.get(name)
        if listed and (listed == _PROFILE or _PROFILE in map(bytes.strip, listed.split(b","))):
            http.reply_headers.append((name, _PROFILE))
            return True
    return False


def read_id(fields: Json, name: str) -> str | None:
    value = fields.get(name)
    if value is not None and (type(value) is not str or len(value) > MAX_ID_LENGTH):
        problem = f"{name} must be a string of at most {MAX_ID_LENGTH} characters"
        raise RpcError(INVALID_PARAMS, problem)
    return value or None


def require_id(fields: Json, name: str) -> str:
    if (value := read_id(fields, name)) is None:
        raise RpcError(INVALID_PARAMS, f"{name} is missing")
    return value


def read_invocation(request: Request) -> tuple[Json, str, Any]:
    """The message, the skill that it names and the arguments. Text is never read."""
    found = invocations_in(request.params)
    if len(found) != 1:
        problem = "The message names " + ("several skills" if found else "no skill")
        advice = f"put one data part like {EXAMPLE} in message.parts. The agent card lists them"
        raise RpcError(INVALID_PARAMS, f"{problem}: {advice}")
    message, data = request.params["message"], found[0]
    if request.in_profile:
        _check_profile(message, data)
    if "input" in data and "parameters" in data:
        raise RpcError(INVALID_PARAMS, "Send input or parameters, not both")
    skill = data["skill"]
    arguments: Any = data.get("input", data.get("parameters"))
    if arguments is None and len(data) == 1:
        arguments = {}
    if type(skill) is not str or not (type(arguments) is dict or is_object_text(arguments)):
        raise RpcError(INVALID_PARAMS, f"skill must be a string and input an object: {EXAMPLE}")
    if type(arguments) is dict and _WHOLE_FLOAT.search(request.http.body):
        echoed = {"context": arguments["context"]} if "context" in arguments else {}
        text = encode(arguments)
        arguments.clear()  # or a large request would be in memory twice
        arguments = _restore_integers(text) | echoed
    return message, skill, arguments


def invocations_in(params: Json) -> list[Json]:
    """The data of each part of the message that names a skill."""
    message = params.get("message")
    if type(message) is not dict or type(parts := message.get("parts")) is not list:
        return []
    return [
        data
        for part in parts
        if type(part) is dict and type(data := part.get("data")) is dict and "skill" in data
    ]


def _check_profile(message: Json, data: Json) -> None:
    require_id(message, "messageId")
    if len(data) != 2 or "input" not in data:
        raise RpcError(INVALID_PARAMS, f"The AdCP profile takes just skill and input: {EXAMPLE}")
    _check_parts(message, data, "The AdCP profile")


def check_nothing_is_dropped(message: Json) -> None:
    """A mutation must not go ahead without something that its sender meant as part of it."""
    parts = message["parts"]
    data = parts[0]["data"] if len(parts) == 1 else invocations_in({"message": message})[0]
    if len(data) > 2:
        problem = f"A call that changes something takes just skill and input: {EXAMPLE}"
        raise RpcError(INVALID_PARAMS, problem)
    if len(parts) > 1:
        _check_parts(message, data, "A call that changes something")


def _check_parts(message: Json, data: Json, subject: str) -> None:
    for part in message["parts"]:
        if type(part) is not dict or "url" in part or "raw" in part or "file" in part:
            problem = f"{subject} takes no file parts: put the file's URL in input"
            raise RpcError(names.CONTENT_TYPE_NOT_SUPPORTED, problem)
        if ("text" in part) == ("data" in part) or part.get("data", data) is not data:
            raise RpcError(INVALID_PARAMS, f"{subject} takes one data part, and text parts")


def _whole_or_float(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


# Clients built on protobuf hold every number as a double, and send 7 as 7.0.
_restore_integers = msgspec.json.Decoder(float_hook=_whole_or_float).decode
