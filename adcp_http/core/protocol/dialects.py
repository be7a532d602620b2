"""Rewrites a handler's reply in the words of the release served, so one handler serves all."""

from typing import Any

from adcp_http.core.errors import AdcpError, InvalidTransition
from adcp_http.core.protocol import formats
from adcp_http.core.protocol.schemas import Contract
from adcp_http.json import Json

CONTROLLER = "comply_test_controller"

# 3.0 puts these tools' own result in `status`. Since 3.1 that belongs to the envelope.
_OWN_STATUS = {
    "acquire_rights": "rights_status",
    "check_governance": "verdict",
    "create_media_buy": "media_buy_status",
    "creative_approval": "approval_status",
    "report_plan_outcome": "outcome_state",
    "update_media_buy": "media_buy_status",
}
FAILURE_FIELDS = {"get_reporting_status": ("view", "failure_kind")}
"""What a tool's error arm needs beside `errors`."""
_ENVELOPE_STATUSES = ("completed", "submitted", "working", "input-required", "auth-required")
_CODES_IN_3_0 = {
    "AUTH_MISSING": "AUTH_REQUIRED",
    "AUTH_INVALID": "AUTH_REQUIRED",
    "SCOPE_INSUFFICIENT": "PERMISSION_DENIED",
}
_CONTROLLER_CODES = {
    "ACCOUNT_NOT_FOUND": "FORBIDDEN",
    "PERMISSION_DENIED": "FORBIDDEN",
    "SCOPE_INSUFFICIENT": "FORBIDDEN",
    "INVALID_STATE": "INVALID_STATE",
    "UNSUPPORTED_FEATURE": "UNKNOWN_SCENARIO",
}


def is_update(tool: str) -> bool:
    """Whether the tool changes what exists already, and may replace or clear parts of it."""
    return tool.startswith(("update_", "sync_", "control_", "refine_")) or tool == CONTROLLER


def translate(reply: Json, contract: Contract) -> None:
    """Changes the top level of `reply` in place, and gives it the `status` that it needs."""
    field = _OWN_STATUS.get(contract.tool)
    status = reply.setdefault("status", "completed")
    if contract.tool == "list_creatives" and isinstance(reply.get("creatives"), list):
        reply["creatives"] = [_with_one_format(each, contract) for each in reply["creatives"]]
    elif contract.release == "3.0" and type(reply.get("products")) is list:
        reply["products"] = list(map(formats.with_format_ids, reply["products"]))
    elif contract.tool == "decline_proposals" and status == "completed":
        del reply["status"]  # Its schema allows one only on a hand-off.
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


def _with_one_format(creative: Any, contract: Contract) -> Any:
    """3.0 knows only `format_id`. Later releases allow that or `format_kind`, but not both."""
    if not isinstance(creative, dict) or not {"format_id", "format_kind"} <= creative.keys():
        return creative
    dropped = "format_kind" if contract.release == "3.0" else "format_id"
    return {name: value for name, value in creative.items() if name != dropped}


def controller_failure(error: AdcpError) -> Json:
    """The test controller has an error arm and codes of its own."""
    reply = {"status": "completed", "success": False, "error_detail": error.message}
    if isinstance(error, InvalidTransition):
        return {**reply, "error": "INVALID_TRANSITION", **(error.details or {})}
    if error.code in _CONTROLLER_CODES:
        code = _CONTROLLER_CODES[error.code]
    elif error.field == "scenario":
        code = "UNKNOWN_SCENARIO"
    elif error.code.endswith("_NOT_FOUND"):
        code = "NOT_FOUND"
    else:
        code = "INVALID_PARAMS" if error.recovery == "correctable" else "INTERNAL_ERROR"
    return {**reply, "error": code}


def error_code(code: str, version: str | None) -> str:
    return _CODES_IN_3_0.get(code, code) if version == "3.0" else code
