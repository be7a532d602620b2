"""The publisher's side of orders: approving requests, and listing what is to run."""

from collections.abc import AsyncIterator

from adcp_http import AdcpError, Json, Task
from adcp_http.seller.agent import Seller
from adcp_http.seller.booking import QUOTES
from adcp_http.seller.creatives import library
from adcp_http.seller.delivery.feedback import FEEDBACK
from adcp_http.seller.media_buys import buys, views
from adcp_http.seller.media_buys.buys import Buy

_PLUMBING = ("idempotency_key", "push_notification_config", "governance_context", "context")


async def pending(seller: Seller) -> list[Json]:
    """The requests that wait for approval, oldest first."""
    return [
        {"task_id": task.id, "since": task.created_at, "buyer": task.principal, "tool": task.tool}
        | {name: value for name, value in task.request.items() if name not in _PLUMBING}
        for task in await seller.tasks.list()
        if not task.sandbox
    ]


async def approve(seller: Seller, task_id: str) -> Json:
    """Carries a request out, at the prices that stood when it came."""
    await _waiting(seller, task_id)
    return await seller.tasks.approve(task_id)


async def reject(seller: Seller, task_id: str, reason: str) -> None:
    await _waiting(seller, task_id)
    await seller.tasks.reject(task_id, AdcpError("TERMS_REJECTED", reason))
    await seller.shared.delete(QUOTES, task_id)


async def orders(seller: Seller, statuses: list[str]) -> AsyncIterator[Json]:
    """Each live buy with one of these statuses, with all that is needed to run it."""
    async for owner in seller.shared.each(buys.OWNERS):
        store = seller.store_for(owner["principal"])
        buy = await buys.read(store, owner["media_buy_id"])
        if buy and buy.status in statuses:
            ids = sorted({id for package in buy.packages for id in package.approvals})
            creatives = [await library.read(store, creative_key(buy, id)) for id in ids]
            feedback = store.each(FEEDBACK, where={"media_buy_id": buy.media_buy_id})
            order = buy.to_json()
            del order["due"], order["history"]
            yield order | {
                "buyer": owner["principal"],
                "packages": [
                    views.package_view(each, buy) | each.to_json() for each in buy.packages
                ],
                "creatives": [each.to_json() for each in creatives if each],
                "feedback": [each async for each in feedback],
            }


async def _waiting(seller: Seller, task_id: str) -> Task:
    task = await seller.tasks.get(task_id)
    if task is None or task.sandbox:
        raise LookupError(f"There is no task {task_id} in this store")
    return task


async def owned(seller: Seller, media_buy_id: str) -> tuple[str, Buy]:
    owner = await seller.shared.get(buys.OWNERS, media_buy_id)
    buy = owner and await buys.read(seller.store_for(owner["principal"]), media_buy_id)
    if not buy:
        raise LookupError(f"There is no live media buy {media_buy_id} in this store")
    return owner["principal"], buy


def creative_key(buy: Buy, creative_id: str) -> str:
    return f"{buy.account_id}/{creative_id}"
