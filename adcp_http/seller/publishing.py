"""The publisher's side: approving requests, reviewing creatives and recording delivery."""

from collections.abc import AsyncIterator

from adcp_http import AdcpError, Json, Task
from adcp_http.seller import clock
from adcp_http.seller.agent import Seller
from adcp_http.seller.booking import QUOTES
from adcp_http.seller.creatives import library, review
from adcp_http.seller.creatives.assignments import uses_of
from adcp_http.seller.delivery import figures
from adcp_http.seller.delivery.figures import Figures, rows_of, total
from adcp_http.seller.delivery.reports import FEEDBACK
from adcp_http.seller.media_buys import buys, views
from adcp_http.seller.media_buys.buys import Buy, buy_id_of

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
            creatives = [await library.read(store, _creative_key(buy, id)) for id in ids]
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


async def review_creative(
    seller: Seller, media_buy_id: str, creative_id: str, status: str, reason: str | None
) -> None:
    """Approves or rejects a creative, in every buy of the account that this buy belongs to."""
    principal, buy = await _owned(seller, media_buy_id)
    key = _creative_key(buy, creative_id)
    buy_ids = map(buy_id_of, await uses_of(seller.store_for(principal), key))
    turn = seller.turn(principal, media_buy_id=buy_ids, creative_id=creative_id)
    async with turn, seller.transaction() as work:
        await review.decide(work.store_for(principal), key, status, reason)


async def record_delivery(seller: Seller, package_id: str, date: str, metrics: Json) -> Json:
    """Sets what a package delivered on one day. Spend follows from a fixed price if not given."""
    principal, buy = await _owned(seller, package_id.partition(".")[0])
    package = buy.package(package_id, "package_id")
    last = min(buy.end_time, clock.now())[:10]
    if not buy.start_time[:10] <= date <= last:
        raise ValueError(f"The buy has not run on {date}: it starts {buy.start_time}, until {last}")
    row = {"package_id": package_id, "date": date, **metrics}
    if row.setdefault("spend", figures.spend_at_fixed_price(package, row)) is None:
        raise ValueError("The price and these figures do not give the spend: state it")
    turn = seller.turn(principal, media_buy_id=buy.media_buy_id)
    async with turn, seller.transaction() as work:
        store = work.store_for(principal)
        await store.hold(buys.BUYS, buy.media_buy_id)
        await figures.record(store, buy, Figures.from_json(row))
        spent = total(rows_of(package, await figures.recorded(store, buy)))["spend"]
        if spent > package.budget and "spend" not in metrics:
            raise ValueError(
                f"These figures would bring the spend to {spent:,.2f}, over the budget of "
                f"{package.budget:,.2f}: check them, or state the spend"
            )
    return row


async def _waiting(seller: Seller, task_id: str) -> Task:
    task = await seller.tasks.get(task_id)
    if task is None or task.sandbox:
        raise LookupError(f"There is no task {task_id} in this store")
    return task


async def _owned(seller: Seller, media_buy_id: str) -> tuple[str, Buy]:
    owner = await seller.shared.get(buys.OWNERS, media_buy_id)
    buy = owner and await buys.read(seller.store_for(owner["principal"]), media_buy_id)
    if not buy:
        raise LookupError(f"There is no live media buy {media_buy_id} in this store")
    return owner["principal"], buy


def _creative_key(buy: Buy, creative_id: str) -> str:
    return f"{buy.account_id}/{creative_id}"
