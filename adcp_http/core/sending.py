"""`send_webhook`: a webhook of the seller's own, as one more write of a transaction."""

import logging
import uuid
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import msgspec

from adcp_http import json
from adcp_http.core.call import Agent
from adcp_http.core.documents.transaction import Transaction, Write
from adcp_http.json import Json
from adcp_http.store import StoreUnavailable
from adcp_http.timestamps import now
from adcp_http.webhooks.outbox import DELIVERIES, count_webhooks, new_delivery

log = logging.getLogger(__name__)

_ECHOED = ("token", "operation_id", "subscriber_id")


def queue_webhook(
    agent: Agent,
    transaction: Transaction,
    config: Any,
    payload: Any,
    owner: str | None,
    context: Json | None = None,
) -> Coroutine[Any, Any, bool]:
    """Gives False if it is not to be sent. With no `owner`, it counts against its receiver."""
    step = send_webhook(agent, transaction, config, payload, owner, context)
    transaction.steps.append(step)  # A forgotten `await` then fails the call, under that name.
    return step


async def send_webhook(
    agent: Agent,
    transaction: Transaction,
    config: Any,
    payload: Any,
    owner: str | None,
    context: Json | None,
) -> bool:
    """Nothing that a buyer can cause raises here, since the handler may already have booked."""
    if config is None:
        return False
    config, payload = as_object(config, "config"), as_object(payload, "payload")
    if not _is_subscribed(config, payload):
        return False
    try:
        agent.webhooks.check(config, registering=False)
    except ValueError as error:
        log.warning("A webhook for %r is not sent. %s", owner or agent.name, error)
        return False
    id, delivery = new_delivery(config, _completed(payload, config, context), owner or "")
    if owner is None:
        delivery = msgspec.structs.replace(delivery, owner=delivery.receiver)
    if not await _has_room(transaction, delivery.owner, agent.options.max_webhooks_per_caller):
        log.warning("A webhook for %r is not sent: see MCP_MAX_WEBHOOKS_PER_CALLER", delivery.owner)
        return False
    transaction.write(DELIVERIES + id, Write(id, msgspec.Raw(json.encode(delivery)), None, None))
    return True


def as_object(value: Any, name: str) -> Json:
    """It may be, or hold, a model or a date."""
    plain = json.decode(json.encode(value))
    if not isinstance(plain, dict):
        raise TypeError(f"A webhook's {name} is a dict, not {type(value).__name__}")
    return plain


def _is_subscribed(config: Json, payload: Json) -> bool:
    wanted, kind = config.get("event_types"), payload.get("notification_type")
    is_filtered_out = isinstance(wanted, list) and kind is not None and kind not in wanted
    return config.get("active") is not False and not is_filtered_out


def _completed(payload: Json, config: Json, context: Json | None) -> Json:
    """Adds what AdCP asks of such a payload, where the seller left it out."""
    added: Json = {"idempotency_key": str(uuid.uuid4())}
    if "subscriber_id" in config:
        added["fired_at"] = now()
    if "task_type" in payload:
        added["timestamp"] = now()
        added["operation_id"] = payload.get("task_id")
    added |= {name: config[name] for name in _ECHOED if config.get(name) is not None}
    added["context"] = context
    return {name: value for name, value in added.items() if value is not None} | payload


async def _has_room(transaction: Transaction, owner: str, cap: int) -> bool:
    room, writes = cap, transaction.writes
    with suppress(StoreUnavailable):  # The commit can wait out an outage, and this must not end it.
        room -= await count_webhooks(transaction.store, owner)
    return len(writes) < room or sum(key.startswith(DELIVERIES) for key in writes) < room
