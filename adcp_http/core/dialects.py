"""Rewrites a handler's reply in the words of the release served, so one handler serves all."""

from adcp_http.core.schemas import Contract
from adcp_http.jsontext import Json

# 3.0 puts these tools' own result in `status`. Since 3.1 that belongs to the envelope.
_OWN_STATUS = {
    "acquire_rights": "rights_status",
    "check_governance": "verdict",
    "create_media_buy": "media_buy_status",
    "creative_approval": "approval_status",
    "report_plan_outcome": "outcome_state",
    "update_media_buy": "media_buy_status",
}
_ENVELOPE_STATUSES = ("completed", "submitted", "working", "input-required", "auth-required")
_CODES_IN_3_0 = {"AUTH_MISSING": "AUTH_REQUIRED", "AUTH_INVALID": "AUTH_REQUIRED"}


def translate(reply: Json, contract: Contract) -> None:
    """Changes the top level of `reply` in place, and gives it a `status`."""
    field = _OWN_STATUS.get(contract.tool)
    status = reply.setdefault("status", "completed")
    if field is None:
        return
    if status not in _ENVELOPE_STATUSES:
        reply.setdefault(field, status)
        reply["status"] = "completed"
    if contract.release == "3.0" and reply["status"] == "completed":
        del reply["status"]
        if field in reply:
            reply["status"] = reply[field]
        if reply.get("confirmed_at", "") is None:
            del reply["confirmed_at"]


def error_code(code: str, version: str | None) -> str:
    return _CODES_IN_3_0.get(code, code) if version == "3.0" else code
