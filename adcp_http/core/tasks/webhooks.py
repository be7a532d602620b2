"""The webhooks that tell a buyer how its task ended."""

import uuid
from typing import Any

from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError
from adcp_http.core.tasks.records import Summary
from adcp_http.json import Json
from adcp_http.webhooks.outbox import Delivery, new_delivery

_CONFIG = "push_notification_config"
_SUMMARY_FIELDS = ("task_id", "task_type", "protocol", "status")
_BLANK = "$blank"


def registration(config: Json, headers: dict[str, str], template: Json) -> Json:
    """What a transport with webhooks of its own gives `invoke` as `push`."""
    return {"config": config, "headers": headers, "template": template}


def blank(name: str, spellings: dict[str, str] | None = None) -> Json:
    """A place in a template for the task's `result`, or for a field of its summary."""
    return {_BLANK: name, "spellings": spellings}


def check_registration(call: Call) -> None:
    """Refuses, before the handler runs, a registration that could never be honoured."""
    if call.push is not None and call.contract.can_hand_off:
        require_usable(call, call.push["config"], field=None)
    config = call.arguments.get(_CONFIG)
    if config is None or not _takes_webhooks(call):
        return
    needs_id = call.contract.release >= "3.2" and call.options.require_operation_id
    if needs_id and "operation_id" not in config:
        message = f"{_CONFIG}.operation_id is required: webhooks echo it"
        raise AdcpError("INVALID_REQUEST", message, field=f"{_CONFIG}.operation_id")
    require_usable(call, config, field=f"{_CONFIG}.url")


def require_usable(call: Call, config: Json, field: str | None) -> None:
    try:
        call.agent.webhooks.check(config)
    except ValueError as error:
        raise AdcpError("INVALID_REQUEST", str(error), field=field) from None


def announcing(call: Call, summary: Summary, result: Json) -> list[tuple[str, Delivery]]:
    """The news, with its ids, for the outbox."""
    return [*_in_adcp_form(call, summary, result), *_in_transport_form(call, summary, result)]


def _in_transport_form(call: Call, summary: Summary, result: Json) -> list[tuple[str, Delivery]]:
    if call.push is None:
        return []
    if summary.status != "completed":
        result = result | {"status": summary.status}
    payload = _filled(call.push["template"], summary.shown() | {"result": result})
    return [new_delivery(call.push["config"], payload, call.principal, call.push["headers"])]


def _filled(template: Any, values: Json) -> Any:
    if isinstance(template, list):
        return [_filled(member, values) for member in template]
    if not isinstance(template, dict):
        return template
    if _BLANK not in template:
        return {name: _filled(member, values) for name, member in template.items()}
    value, spellings = values[template[_BLANK]], template["spellings"]
    return value if spellings is None else spellings[value]


def _in_adcp_form(call: Call, summary: Summary, result: Json) -> list[tuple[str, Delivery]]:
    config = call.arguments.get(_CONFIG)
    if config is None or not _takes_webhooks(call):
        return []
    optional = {"token": config.get("token"), "context": call.context}
    payload = {
        "idempotency_key": str(uuid.uuid4()),
        "operation_id": config.get("operation_id", summary.task_id),
        **{name: getattr(summary, name) for name in _SUMMARY_FIELDS},
        "timestamp": summary.updated_at,
        **{name: value for name, value in optional.items() if value is not None},
        "result": result,
    }
    return [new_delivery(config, payload, call.principal)]


def _takes_webhooks(call: Call) -> bool:
    return call.contract.can_hand_off and _CONFIG in call.contract.request_fields
