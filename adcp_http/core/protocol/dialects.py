"""Rewrites a handler's reply in the words of the release served, so one handler serves all."""

import logging
from functools import cache, lru_cache
from typing import Any

from msgspec import Raw

from adcp_http import json
from adcp_http.core.errors import AdcpError, InvalidTransition
from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.schemas import Contract
from adcp_http.json import Json

log = logging.getLogger(__name__)

# A product names its formats by `format_ids`, by `format_options`, or both.
#
# AdCP 3.0 needs the first, and the official clients drop a product that lacks the second. Each is
# worked out from the other where the specification says how.


def with_format_ids(product: Any) -> Any:
    """Takes them from the `v1_format_ref` of each option."""
    if type(product) is not dict or "format_ids" in product:
        return product
    try:
        found = [id for each in product["format_options"] for id in each.get("v1_format_ref", ())]
    except (AttributeError, KeyError, TypeError):
        return product  # Validation will say what is wrong with it.
    ids = [id for position, id in enumerate(found) if id not in found[:position]]
    return product | {"format_ids": ids} if ids else product


def with_format_options(products: list[Any]) -> list[Any]:
    """What is added is JSON already, and is valid if the `format_ids` are."""
    completed, ids, options = [], None, None
    for product in products:
        if type(product) is dict and "format_options" not in product and "format_ids" in product:
            if product["format_ids"] != ids:  # Neighbours often have the same.
                options = _options_for(json.encode(ids := product["format_ids"]))
            if options:
                product = product.copy()
                product["format_options"] = options
            else:
                _warn_once(str(product.get("product_id")))
        completed.append(product)
    return completed


def advice(product_id: str) -> str:
    return (
        f"Product {product_id!r} has no format_options, and its format_ids are not all in AdCP's "
        "registry of formats. Buyers' clients may drop it: add format_options"
    )


@lru_cache(maxsize=1024)
def _warn_once(product_id: str) -> None:
    log.warning("%s", advice(product_id))


@lru_cache(maxsize=1024)
def _options_for(format_ids: bytes) -> Raw | None:
    """All or none, because the two lists must describe the same formats."""
    try:
        options = list(map(_option_for, json.decode(format_ids)))
    except (KeyError, TypeError):
        return None  # Validation will say what is wrong with them.
    return Raw(json.encode(options)) if options and all(options) else None


def _option_for(format_id: Json) -> Json | None:
    if (entry := _registry().get(format_id["id"])) is None:
        return None
    params = dict(entry.get("parameters", {}))
    rules = {rule["source_field"]: rule for rule in entry.get("parameter_mappings", ())}
    for name in sorted(format_id.keys() - {"agent_url", "id"}):
        if name not in rules:
            return None
        listed = rules[name].get("transform") == "singleton_array"
        params[rules[name]["target_parameter"]] = [format_id[name]] if listed else format_id[name]
    return {"format_kind": entry["canonical"], "params": params, "v1_format_ref": [format_id]}


@cache
def _registry() -> dict[str, Json]:
    mappings = schemas.load(schemas.RELEASES[-1], "registries/v1-canonical-mapping.json")
    return {
        each["v1_pattern"]["format_id_glob"]: each["v2"]
        for each in mappings["mappings"]
        if "format_id_glob" in each["v1_pattern"]
    }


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
        reply["products"] = list(map(with_format_ids, reply["products"]))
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
    if isinstance(creative, dict) and "format_id" in creative and "format_kind" in creative:
        creative = creative.copy()
        del creative["format_kind" if contract.release == "3.0" else "format_id"]
    return creative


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
