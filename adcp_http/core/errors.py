"""AdCP's structured errors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from adcp_http.core.protocol import schemas
from adcp_http.json import Json

Recovery = Literal["transient", "correctable", "terminal"]

_REFUSALS = {
    "bad_request": (-32600, "INVALID_REQUEST"),
    "auth_missing": (-32028, "AUTH_MISSING"),
    "auth_invalid": (-32028, "AUTH_INVALID"),
    "forbidden": (-32028, "PERMISSION_DENIED"),
    "rate_limited": (-32029, "RATE_LIMITED"),
    "unavailable": (-32027, "SERVICE_UNAVAILABLE"),
}


class UnknownTool(LookupError):
    def __init__(self, name: str) -> None:
        super().__init__(f"Unknown tool: {name[:100]}")


class AdcpError(Exception):
    """A failure that the buyer is told about, word for word.

    `recovery` defaults to what the specification gives the code. `no_effect` promises that a
    `SERVICE_UNAVAILABLE` changed nothing outside the store, so that the key can be used again.
    """

    def __init__(
        self,
        code: str,
        message: str,
        *,
        field: str | None = None,
        suggestion: str | None = None,
        recovery: Recovery | None = None,
        retry_after: float | None = None,
        details: Mapping[str, Any] | None = None,
        issues: Sequence[Json] | None = None,
        no_effect: bool = False,
    ) -> None:
        if not isinstance(code, str) or not 1 <= len(code) <= 64:
            raise ValueError("An AdCP error code is a string of 1 to 64 characters")
        if recovery not in (None, "transient", "correctable", "terminal"):
            raise ValueError("recovery is 'transient', 'correctable' or 'terminal'")
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = str(message)
        self.field = field
        self.suggestion = suggestion
        self.recovery = recovery or _standard_recovery(code)
        self.retry_after = retry_after and min(max(math.ceil(retry_after), 1), 3600)
        self.details = details
        self.issues = issues
        self.no_effect = no_effect
        self.others: list[AdcpError] = []

    @classmethod
    def from_list(cls, errors: Sequence[Json]) -> Self:
        """The first of a handler's `errors`, with the rest in `others`."""
        first, *others = (
            cls(error["code"], error["message"], **_optional_fields(error)) for error in errors
        )
        first.others += others
        return first

    def to_json(self) -> Json:
        optional = {name: value for name in _OPTIONAL_FIELDS if (value := getattr(self, name))}
        return {"code": self.code, "message": self.message, **optional}


_OPTIONAL_FIELDS = ("recovery", "field", "suggestion", "retry_after", "details", "issues")


def _optional_fields(error: Json) -> Json:
    return {name: error.get(name) for name in _OPTIONAL_FIELDS}


def _standard_recovery(code: str) -> str:
    # A code of the seller's own is terminal: the buyer cannot know how to correct it.
    return str(schemas.manifest(schemas.RELEASES[-1])["recoveries"].get(code, "terminal"))


def busy(why: str) -> AdcpError:
    """For a wait that was given up. Not `no_effect`: a handler may have acted, and then waited."""
    message = f"{why}. Send the request again, unchanged, shortly"
    return AdcpError("SERVICE_UNAVAILABLE", message, retry_after=2)


def refusal_error(reason: str, message: str, retry_after: int | None = None) -> tuple[int, Json]:
    """The JSON-RPC code and the AdCP error for a request turned away before dispatch."""
    rpc_code, code = _REFUSALS[reason]
    return rpc_code, AdcpError(code, message, retry_after=retry_after).to_json()


class InvalidTransition(AdcpError):
    def __init__(self, noun: str, current: str, wanted: str) -> None:
        message = f"The {noun} is {current}, so it cannot become {wanted}"
        super().__init__("INVALID_STATE", message, details={"current_state": current})
