"""AdCP's status machines, and the rules that every change to a media buy obeys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from pydantic import BaseModel

from adcp_http.core.errors import AdcpError, InvalidTransition
from adcp_http.core.models import Fields, fields_of
from adcp_http.json import Json


@dataclass(frozen=True)
class Lifecycle:
    noun: str
    following: Mapping[str, tuple[str, ...]]
    """For each status that is not final, those that may come next."""

    def is_final(self, status: str) -> bool:
        return status not in self.following

    def move(self, document: Fields, status: str) -> Json:
        """Sets the document's `status`, or raises `INVALID_STATE`.

        Returns the two states as a `force_…_status` scenario reports them.
        """
        current = _state_of(document)["status"]
        if status != current and status not in self.following.get(current, ()):
            raise InvalidTransition(self.noun, current, status)
        if isinstance(document, BaseModel):
            moved = document.model_validate({**fields_of(document), "status": status})
            document.status = moved.status  # type: ignore[attr-defined]
        else:
            cast(Json, document)["status"] = status
        return {"previous_state": current, "current_state": status}


MEDIA_BUY = Lifecycle(
    "media buy",
    {
        # Creatives that come after the start take a buy through pending_start in one step.
        "pending_creatives": ("pending_start", "active", "paused", "rejected", "canceled"),
        "pending_start": ("active", "paused", "rejected", "canceled"),
        "active": ("paused", "completed", "canceled"),
        "paused": ("active", "completed", "canceled"),
    },
)
CREATIVE = Lifecycle(
    "creative",
    {
        "processing": ("pending_review", "approved", "rejected"),
        "pending_review": ("approved", "rejected"),
        "approved": ("pending_review", "suspended", "rejected", "archived"),
        "suspended": ("approved", "rejected", "archived"),
        "rejected": ("processing", "pending_review", "approved", "archived"),
        "archived": ("approved",),
    },
)
ACCOUNT = Lifecycle(
    "account",
    {
        "pending_approval": ("active", "rejected"),
        "active": ("payment_required", "suspended", "closed"),
        "payment_required": ("active", "suspended", "closed"),
        "suspended": ("active", "closed"),
    },
)


def _state_of(document: Fields) -> Mapping[str, Any]:
    """Unlike a request's, the defaults of a seller's own model count."""
    return document.model_dump(mode="json") if isinstance(document, BaseModel) else document


def require_changeable(buy: Fields, request: Fields) -> None:
    """Refuses an update to a media buy that has ended, or whose `revision` has moved on."""
    buy, request = _state_of(buy), fields_of(request)
    if MEDIA_BUY.is_final(buy["status"]):
        code = "NOT_CANCELLABLE" if request.get("canceled") else "INVALID_STATE"
        raise AdcpError(code, f"The media buy is {buy['status']}, and can no longer be changed")
    if request.get("revision", buy["revision"]) != buy["revision"]:
        raise AdcpError(
            "CONFLICT",
            f"The media buy is now at revision {buy['revision']}: read it again, then retry",
            field="revision",
        )
