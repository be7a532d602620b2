"""The publisher's side of orders: deciding requests, listing what is to run, and stopping it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from adcp_http import AdcpError, DocumentChanged, Json, Page, Task, each_item
from adcp_http.seller import clock
from adcp_http.seller.agent import Seller
from adcp_http.seller.creatives import assignments, library, verdicts
from adcp_http.seller.delivery.feedback import FEEDBACK
from adcp_http.seller.media_buys import buys, directory, waiting
from adcp_http.seller.media_buys.buys import Buy, Pause
from adcp_http.seller.media_buys.directory import owned
from adcp_http.seller.media_buys.summaries import Parties, describe, differences

OPEN = buys.OPEN
STATUSES = (*OPEN, "completed", "canceled")
LONGEST_REASON = 500

_MOST_TRIES = 8
_READ_AT_ONCE = 25
_DONE = {"pause": "paused", "resume": "resumed", "cancel": "canceled"}


async def pending(
    seller: Seller, *, buyer: str | None = None, limit: int = 50, cursor: str | None = None
) -> Page[Json]:
    """The requests that wait for approval, oldest first."""
    await seller.lapsing.end_lapsed()
    known: Parties = {}
    return await seller.shared.search(
        waiting.WAITING,
        buys.scope_of(buyer),
        sort="since",
        show=lambda stored: _describe_request(seller, waiting.as_waiting(stored), known),
        limit=limit,
        cursor=cursor,
    )


async def request(seller: Seller, task_id: str) -> Json:
    """One of `pending`. If it has ended, the `LookupError` says why."""
    return await _describe_request(seller, await _still_waiting(seller, task_id), {})


async def approve(seller: Seller, task_id: str, *, revision: int | None = None) -> Json:
    """Carries a request out, at the prices that stood when it came.

    `revision` is that of the buy, as it was shown beside a change.
    """
    record = await _still_waiting(seller, task_id)
    if revision is None or record.media_buy_id is None:
        return await seller.tasks.approve(task_id)
    async with seller.turn(record.principal, media_buy_id=record.media_buy_id):
        _require_revision((await owned(seller, record.media_buy_id))[1], revision)
        return await seller.tasks.approve(task_id)


async def reject(seller: Seller, task_id: str, reason: str) -> None:
    await _still_waiting(seller, task_id)
    await seller.tasks.reject(task_id, AdcpError("TERMS_REJECTED", checked_reason(reason)))


async def search(
    seller: Seller,
    *,
    statuses: Sequence[str] = (),
    buyer: str | None = None,
    newest_first: bool = True,
    limit: int = 50,
    cursor: str | None = None,
) -> Page[Json]:
    """A page of all buyers' live buys, or of those with one of these statuses."""
    if unknown := set(statuses).difference(STATUSES):
        raise ValueError(f"There is no status {min(unknown)}: give one of {', '.join(STATUSES)}")

    known: Parties = {}

    async def show(entry: Json) -> Json | None:
        buy = await buys.read(seller.store_for(entry["principal"]), entry["media_buy_id"])
        return await describe(seller, entry["principal"], buy, known) if buy else None

    await directory.catch_up(seller)
    page = await seller.shared.search(
        buys.OWNERS,
        buys.scope_of(buyer),
        sort="created_at",
        descending=newest_first,
        where={"status": statuses} if statuses else None,
        show=show,
        limit=limit,
        cursor=cursor,
    )
    return Page(list(filter(None, page)), page.cursor, page.total_count)


async def order(seller: Seller, media_buy_id: str) -> Json:
    """One buy with all that is needed to run it, its history, and the tasks that wait on it."""
    principal, buy = await owned(seller, media_buy_id)
    return await _in_full(seller, await describe(seller, principal, buy)) | {
        "history": buy.to_json()["history"],
        "waiting": [each.task_id for each in await waiting.of_buy(seller.shared, buy)],
    }


async def named(seller: Seller, media_buy_ids: Iterable[str]) -> list[Json]:
    """As `search` gives them. An id that no live buy has is left out."""
    found = []
    for id in media_buy_ids:
        with suppress(LookupError):
            found.append(await describe(seller, *await owned(seller, id)))
    return found


async def orders(
    seller: Seller, statuses: Sequence[str] = OPEN, *, buyer: str | None = None
) -> AsyncIterator[Json]:
    """Each live buy with one of these statuses, oldest first, with its creatives and feedback."""
    find = partial(search, seller, statuses=statuses, buyer=buyer, newest_first=False)

    async def in_full(cursor: str | None) -> Page[Json]:
        page = await find(limit=_READ_AT_ONCE, cursor=cursor)
        return Page(await asyncio.gather(*(_in_full(seller, each) for each in page)), page.cursor)

    async for each in each_item(in_full):
        yield each


async def pause(
    seller: Seller, media_buy_id: str, reason: str, *, revision: int | None = None
) -> Json:
    """Stops delivery until the publisher resumes it."""

    def change(buy: Buy) -> None:
        buy.publisher_pause = Pause(clock.now(), reason)

    return await _act(seller, media_buy_id, revision, "pause", checked_reason(reason), change)


async def resume(seller: Seller, media_buy_id: str, *, revision: int | None = None) -> Json:
    """Lifts the publisher's pause. One of the buyer's own stays."""

    def change(buy: Buy) -> None:
        if buy.publisher_pause is None:
            whose = "was paused by its buyer, who alone can resume it"
            raise ValueError(f"{media_buy_id} {whose if buy.paused else 'is not paused'}")
        buy.publisher_pause = None

    return await _act(seller, media_buy_id, revision, "resume", None, change)


async def cancel(
    seller: Seller, media_buy_id: str, reason: str, *, revision: int | None = None
) -> Json:
    """Ends a buy for good, and with it the changes that wait."""

    def change(buy: Buy) -> None:
        buy.cancel("seller", reason)

    canceled = await _act(seller, media_buy_id, revision, "cancel", checked_reason(reason), change)
    await seller.lapsing.end_lapsed()
    return canceled


async def _act(
    seller: Seller,
    media_buy_id: str,
    revision: int | None,
    action: str,
    reason: str | None,
    change: Callable[[Buy], None],
) -> Json:
    principal, _ = await owned(seller, media_buy_id)

    async def attempt() -> Buy:
        async with seller.transaction() as work:
            store, shared = work.store_for(principal), work.shared
            if (buy := await buys.read(store, media_buy_id)) is None or buy.has_ended:
                state = buy.status if buy else "gone"
                raise ValueError(f"{media_buy_id} is {state}, and can no longer be changed")
            _require_revision(buy, revision)
            before = buy.copy()
            change(buy)
            if buy.has_ended:
                await assignments.release(store, buy, buy.packages)
                for record in await waiting.of_buy(shared, buy):
                    record.end_now(waiting.canceled_by("publisher"))
                    await waiting.save(shared, record)
            await seller.commitments.change(shared, principal, before, buy)
            await buys.save_change(store, shared, buy, _DONE[action], by="seller", why=reason)
        return buy

    async with seller.turn(principal, media_buy_id=media_buy_id):
        changed = None
        for _try in range(_MOST_TRIES - 1):  # Other buys share its stock and credit.
            with suppress(DocumentChanged):
                changed = await attempt()
                break
        changed = changed or await attempt()
    await seller.actions.record(f"orders.{action}", media_buy_id, buyer=principal, reason=reason)
    return await describe(seller, principal, changed)


async def _still_waiting(seller: Seller, task_id: str) -> waiting.Waiting:
    await seller.lapsing.take_in(await _task(seller, task_id))
    record = await waiting.read(seller.shared, task_id)
    if record and not record.has_lapsed:
        return record
    if record:
        await seller.lapsing.end(record)
    task = await _task(seller, task_id)
    why = f": {error['message']}" if (error := (task.result or {}).get("adcp_error")) else ""
    raise LookupError(f"Task {task_id} has already ended as {task.status}{why}")


async def _task(seller: Seller, task_id: str) -> Task:
    task = await seller.tasks.get(task_id)
    if task is None or task.sandbox:
        raise LookupError(f"There is no task {task_id} in this store")
    return task


async def _describe_request(seller: Seller, record: waiting.Waiting, known: Parties) -> Json:
    """The buy as it would be, and for a change the buy `before` and the `changes` between."""
    principal = record.principal
    shown: Json = {
        "task_id": record.task_id,
        "kind": "change" if record.media_buy_id else "order",
        "since": record.since,
        "lapses_at": record.lapses_at,
        "tool": record.tool,
        "buyer": principal,
    }
    if record.order:
        new = await describe(seller, principal, Buy.from_json(record.order), known)
        for package in new["packages"]:
            del package["package_id"]  # Like the buy's, it is given on approval.
        unknown = ("media_buy_id", "status", "revision", "confirmed_at", "updated_at")
        return shown | {name: value for name, value in new.items() if name not in unknown}
    try:
        store = seller.store_for(principal)
        _, buy = await owned(seller, record.media_buy_id or "")
        before = await describe(seller, principal, buy, known)
        shown |= before | {"before": before, "changes": []}
        task = await _task(seller, record.task_id)
        drafted = await seller.lapsing.draft(store, seller.shared, task, record.release)
    except (AdcpError, LookupError) as error:
        return shown | {"problem": str(error)}
    after = await describe(seller, principal, drafted, known)
    return shown | after | {"changes": differences(before, after)}


async def _in_full(seller: Seller, described: Json) -> Json:
    store, account_id = seller.store_for(described["buyer"]), described["account_id"]
    ids = sorted({id for package in described["packages"] for id in package["approvals"]})
    creatives = await library.read_many(store, (library.key_in(account_id, id) for id in ids))
    feedback = store.each(FEEDBACK, where={"media_buy_id": described["media_buy_id"]})
    return described | {
        "creatives": [verdicts.shown(each) for each in creatives.values() if each],
        "feedback": [each async for each in feedback],
    }


def _require_revision(buy: Buy, revision: int | None) -> None:
    if revision not in (None, buy.revision):
        raise ValueError(
            f"{buy.media_buy_id} has changed since it was shown, from revision {revision} to "
            f"{buy.revision}: look at it again"
        )


def checked_reason(reason: str) -> str:
    if not reason.strip() or len(reason) > LONGEST_REASON:
        raise ValueError(f"Give the buyer a reason, in {LONGEST_REASON} characters at most")
    return reason
