"""The webhooks that tell a buyer how its task ended."""

import uuid

from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError
from adcp_http.jsontext import Json
from adcp_http.store import Operation
from adcp_http.webhooks import Webhooks
from adcp_http.webhooks.outbox import enqueue

_CONFIG = "push_notification_config"
_SUMMARY_FIELDS = ("task_id", "task_type", "protocol", "status")


def check_registration(call: Call, webhooks: Webhooks) -> None:
    """Refuses, before the handler runs, a registration that could never be honoured."""
    config = call.arguments.get(_CONFIG)
    if config is None or not _takes_webhooks(call):
        return
    needs_id = call.contract.release >= "3.2" and call.options.require_operation_id
    if needs_id and "operation_id" not in config:
        message = f"{_CONFIG}.operation_id is required: webhooks echo it"
        raise AdcpError("INVALID_REQUEST", message, field=f"{_CONFIG}.operation_id")
    try:
        webhooks.check(config)
    except ValueError as error:
        raise AdcpError("INVALID_REQUEST", str(error), field=f"{_CONFIG}.url") from None


def announcing(call: Call, summary: Json, result: Json) -> list[Operation]:
    """Puts the news in the outbox, in the commit that ends the task."""
    config = call.arguments.get(_CONFIG)
    if config is None or not _takes_webhooks(call):
        return []
    optional = {"token": config.get("token"), "context": call.context}
    payload = {
        "idempotency_key": str(uuid.uuid4()),
        "operation_id": config.get("operation_id", summary["task_id"]),
        **{name: summary[name] for name in _SUMMARY_FIELDS},
        "timestamp": summary["updated_at"],
        **{name: value for name, value in optional.items() if value is not None},
        "result": result,
    }
    return enqueue(config, payload, owner=call.principal)


def _takes_webhooks(call: Call) -> bool:
    return call.contract.can_hand_off and _CONFIG in call.contract.request_fields
