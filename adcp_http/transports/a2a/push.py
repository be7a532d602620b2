"""Push notifications: reading their configuration, and what goes into the outbox."""

from collections.abc import Iterable
from typing import Any

from adcp_http.core.tasks.webhooks import blank, registration
from adcp_http.json import Json
from adcp_http.runtime import Runtime
from adcp_http.store import Operation
from adcp_http.transports.a2a.dialects import DIALECTS, Dialect
from adcp_http.transports.a2a.requests import read_id
from adcp_http.transports.a2a.tasks import Hook, Task
from adcp_http.transports.jsonrpc import INVALID_PARAMS, RpcError
from adcp_http.webhooks import Webhooks
from adcp_http.webhooks.outbox import count_webhooks, enqueue

MAX_HOOKS = 8
MAX_TOKEN_LENGTH = 4096


def read_hook(fields: Any, dialect: Dialect, task_id: str) -> Hook:
    if type(fields) is not dict or type(url := fields.get("url")) is not str:
        raise RpcError(INVALID_PARAMS, "A push notification configuration needs a url")
    token, authentication = fields.get("token"), fields.get("authentication")
    if token is not None and not _fits_a_header(token):
        problem = f"token must be at most {MAX_TOKEN_LENGTH} printable ASCII characters"
        raise RpcError(INVALID_PARAMS, problem)
    if authentication is not None:
        if type(authentication) is not dict:
            raise RpcError(INVALID_PARAMS, "authentication must be an object")
        schemes, secret = dialect.schemes_in(authentication), authentication.get("credentials")
        authentication = {"schemes": schemes, "credentials": secret}
    id = read_id(fields, "id") or task_id
    return Hook(id, dialect.version, url, token and token.strip(), authentication)


def _fits_a_header(token: Any) -> bool:
    is_short_text = type(token) is str and len(token) <= MAX_TOKEN_LENGTH
    return is_short_text and token.isascii() and token.isprintable()


def check(hooks: Iterable[Hook], webhooks: Webhooks) -> None:
    try:
        for hook in hooks:
            webhooks.check(hook.webhook)
    except ValueError as error:
        raise RpcError(INVALID_PARAMS, str(error)) from None


async def has_room(runtime: Runtime, owner: str) -> bool:
    return await count_webhooks(runtime.store, owner) < runtime.options.max_webhooks_per_caller


def announcing(owner: str, task: Task, hooks: Iterable[Hook]) -> list[Operation]:
    """Puts a task that has ended in the outbox."""
    return [
        operation
        for hook in hooks
        for operation in enqueue(
            hook.webhook, DIALECTS[hook.version].task_event(task), owner=owner, headers=hook.headers
        )
    ]


def for_hand_off(task: Task) -> Json | None:
    """Outside the profile, a message's hook also hears how work that is handed off ends."""
    if task.in_profile or not task.hooks:
        return None
    hook = task.hooks[0]
    dialect = DIALECTS[hook.version]
    states = {name: dialect.state(name) for name in ("completed", "failed", "rejected", "canceled")}
    metadata = {"adcp_task_id": blank("task_id"), "adcp_status": blank("status")}
    fields = {
        "id": task.id,
        "contextId": task.context_id,
        "status": {"state": blank("status", states), "timestamp": blank("updated_at")},
        "artifacts": [dialect.artifact(blank("result")) | {"metadata": metadata}],
    }
    return registration(hook.webhook, hook.headers, dialect.event("task", fields))
