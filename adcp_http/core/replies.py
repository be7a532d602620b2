"""Narrows what a handler produced to one arm of the response, with its envelope, and checks it."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from adcp_http import json
from adcp_http.core.call import Call
from adcp_http.core.documents.transaction import DocumentChanged
from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol import dialects
from adcp_http.core.protocol.schemas import Contract
from adcp_http.core.protocol.violations import find_violations
from adcp_http.json import Json
from adcp_http.settings import ConfigError
from adcp_http.store import StoreUnavailable

log = logging.getLogger(__name__)


class ToolResponse(msgspec.Struct, frozen=True):
    body: bytes
    """The AdCP response as JSON. Transports send these bytes as they are."""
    outcome: str
    """"completed", "submitted" and so on, "replayed", or the error's code."""
    is_error: bool = False

    @property
    def structured_content(self) -> Json:
        content: Json = json.decode(self.body)
        return content

    @property
    def handed_off_as(self) -> str | None:
        """The id of the task that goes on with the work, if this is or replays a hand-off."""
        if self.outcome not in ("submitted", "replayed"):
            return None
        content = self.structured_content
        return content.get("task_id") if content.get("status") == "submitted" else None

    @property
    def content(self) -> list[Json]:
        """The same JSON as MCP text content."""
        return [{"type": "text", "text": self.body.decode()}]


_ENVELOPE = ("status", "adcp_version", "context", "replayed")
_ERROR_ARM = frozenset({*_ENVELOPE, "errors", "adcp_error", "message", "ext"})


class InvalidReply(Exception):
    """A handler returned something that the buyer must not get."""


class _ReturnedError(AdcpError):
    """The error arm, as a handler returned it."""

    reply: Json


def build_response(call: Call, result: Any) -> ToolResponse:
    """Raises `AdcpError` if the handler returned the error arm."""
    reply = dict(result) if type(result) is dict else _fields_of(result)
    if "errors" in reply or "adcp_error" in reply:
        _raise_if_fatal(reply)
    contract = call.contract
    dialects.translate(reply, contract)
    status = reply.get("status")
    _add_envelope(reply, call)
    if (allowed := contract.response_fields) is not None:
        reply = {name: v for name, v in reply.items() if name in allowed or name not in _ENVELOPE}
    try:
        body = json.encode_exactly(_with_format_options(reply, call))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidReply(str(error)) from None
    _validate(contract, status, reply, body)
    return ToolResponse(body, "submitted" if status == "submitted" else "completed")


def replay(call: Call, stored: bytes) -> ToolResponse:
    """A stored reply, marked as such, with the context of this retry."""
    reply = json.decode(stored) | {"replayed": True}
    reply.pop("context", None)
    if call.context is not None:
        reply["context"] = call.context
    return ToolResponse(json.encode(reply), "replayed")


def failure(call: Call, cause: Exception) -> ToolResponse:
    """The error arm. Only an `AdcpError` speaks to the buyer; the rest go to the log."""
    error = public_error(call, cause)
    if call.tool.name == dialects.CONTROLLER:
        refusal = dialects.controller_failure(error)
        _add_envelope(refusal, call)
        return ToolResponse(json.encode(refusal), error.code)
    errors = [
        each.to_json() | {"code": dialects.error_code(each.code, call.version)}
        for each in (error, *error.others)
    ]
    reply = {"status": "failed", "adcp_error": errors[0], "errors": errors}
    if isinstance(error, _ReturnedError):
        needed = dialects.FAILURE_FIELDS.get(call.tool.name, ())
        reply |= {name: error.reply[name] for name in needed if name in error.reply}
    _add_envelope(reply, call)
    try:
        return ToolResponse(json.encode(reply), error.code, is_error=True)
    except (TypeError, ValueError) as unwritable:
        return failure(call, InvalidReply(f"the details of {error.code}: {unwritable}"))


def public_error(call: Call, cause: Exception) -> AdcpError:
    name = call.tool.name
    if isinstance(cause, AdcpError):
        return cause
    call.exception = cause
    if isinstance(cause, DocumentChanged):
        log.warning("%s: %s", name, cause)
        return AdcpError("CONFLICT", "Another request changed the same data. Try again")
    # A store that is refused may hold this very booking, so the buyer must keep its key and retry.
    if isinstance(cause, ConfigError) and not isinstance(cause, StoreUnavailable):
        log.error("%s cannot run: %s", name, cause)
        return AdcpError("CONFIGURATION_ERROR", "The seller's agent is not set up correctly")
    if isinstance(cause, StoreUnavailable):
        log.error("%s could not use the store: %s", name, cause)
    elif isinstance(cause, InvalidReply):
        log.error("%s returned an invalid AdCP %s reply: %s", name, call.version, cause)
    else:
        log.error("%s failed", name, exc_info=cause)
    message = "The seller could not complete the request. Send it again, unchanged, shortly"
    return AdcpError("SERVICE_UNAVAILABLE", message, retry_after=5)


def _fields_of(result: Any) -> Json:
    if isinstance(result, Mapping):
        return dict(result)
    if hasattr(result, "model_dump"):
        return dict(json.decode(json.encode_exactly(result)))
    if isinstance(result, AdcpError):
        raise result
    if inspect.iscoroutine(result):
        result.close()
        raise InvalidReply("it is a coroutine: an await is missing")
    raise InvalidReply(f"it must be a dict or a pydantic model, not {type(result).__name__}")


def _raise_if_fatal(reply: Json) -> None:
    """Errors beside a result are warnings. Alone, or marked as failed, they are the result."""
    errors = reply.get("errors") or reply.get("adcp_error")
    if errors and (reply.get("status") == "failed" or reply.keys() <= _ERROR_ARM):
        try:
            plain = json.decode(json.encode(errors))
            error = _ReturnedError.from_list(plain if isinstance(plain, list) else [plain])
        except (KeyError, TypeError, ValueError):
            raise InvalidReply("each of errors needs a code and a message") from None
        error.reply = reply
        raise error


def _with_format_options(reply: Json, call: Call) -> Json:
    """A buyer that names no version gets the products as the handler wrote them."""
    if call.tool.name != "get_products" or type(products := reply.get("products")) is not list:
        return reply
    if "adcp_version" not in call.arguments and "adcp_major_version" not in call.arguments:
        return reply
    return {**reply, "products": dialects.with_format_options(products)}


def _add_envelope(reply: Json, call: Call) -> None:
    if call.version is not None:
        reply["adcp_version"] = call.version
    if call.context is not None:
        reply["context"] = call.context
    elif "context" in reply:
        del reply["context"]


def _validate(contract: Contract, status: object, reply: Json, body: bytes) -> None:
    validator = contract.response(status)
    try:
        if validator.is_valid(reply):
            return
    except ValueError:
        pass  # It holds a date, a model or the like, so only its JSON form can be judged.
    sent = json.decode(body)
    if validator.is_valid(sent):
        return
    validator = contract.response(status, exact=True)
    if not validator.is_valid(sent):
        raise InvalidReply("; ".join(map(str, find_violations(validator, sent, len(body)))))
