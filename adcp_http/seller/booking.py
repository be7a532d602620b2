"""The tools that book and change media buys. They join the catalogue, creatives and delivery."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from adcp_http import (
    AccountBook,
    AdcpError,
    Context,
    Documents,
    Governance,
    InventoryLists,
    Json,
    ProposalBook,
)
from adcp_http.seller import clock, refusals
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.commitments import Commitments
from adcp_http.seller.creatives import assignments
from adcp_http.seller.creatives.inline import Inline, entries
from adcp_http.seller.delivery import spend, webhooks
from adcp_http.seller.delivery.reports import Delivery
from adcp_http.seller.media_buys import buys, oversight, placing, replies, waiting
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.media_buys.changes import Changes, packages_field
from adcp_http.seller.media_buys.waiting import Waiting

QUOTES = "quotes"
"""Shared: where the first release kept a waiting request's products, now its task's state."""

Reply = Callable[[Buy, list[Package]], Json]
"""Builds the reply, given the buy and the packages that the request touched."""


class Agreed(NamedTuple):
    """A proposal that is being accepted."""

    proposal: Json
    on_sale: CatalogueView
    """Its products, at the prices that were held."""
    is_approved: bool
    """Whether the publisher has said yes in advance."""
    runs_on: list[Json] | None
    """What its lists left of each product when it was held. A yes covers no other places."""

    def apply_to(self, changes: Changes) -> None:
        buy = changes.buy
        accepted = {"proposal_status": "accepted", "accepted_at": clock.now()}
        buy.proposal = self.proposal | accepted | {"media_buy_id": buy.media_buy_id}
        del buy.proposal["expires_at"]
        is_moved = self.runs_on not in (None, list(map(placing.runs_on, changes.added)))
        changes.promises_more &= is_moved or not self.is_approved


class Booking:
    """Each tool also carries out its own task on approval, when `ctx` has a `task_id`."""

    def __init__(
        self,
        catalogue: LiveCatalogue,
        accounts: AccountBook,
        delivery: Delivery,
        commitments: Commitments,
        trusted_buyers: Collection[str],
        governance: Governance,
        lists: InventoryLists,
    ) -> None:
        self._lists = lists
        self._governance = governance
        self._commitments = commitments
        self._trusted = trusted_buyers
        self._catalogue = catalogue
        self._accounts = accounts
        self._delivery = delivery

    async def create_media_buy(self, request: Json, ctx: Context) -> Json:
        reply = partial(replies.create_media_buy, ctx)
        return await self.create(request, ctx, await self.on_sale(ctx), reply, "create_media_buy")

    async def update_media_buy(self, request: Json, ctx: Context) -> Json:
        reply = partial(replies.update_media_buy, request, ctx)
        return await self.update(request, ctx, reply, "update_media_buy")

    async def buy_products(self, request: Json, ctx: Context) -> Json:
        on_sale = await self.on_sale(ctx)
        for name in () if ctx.task_id else ("feed_version", "pricing_version"):
            if request.get(name, on_sale.version) != on_sale.version:
                message = f"That is not the current {name}: call list_products with this account"
                raise AdcpError("PRODUCT_EXPIRED", message, field=name)
        order = as_order(request)
        return await self.create(order, ctx, on_sale, replies.accept_proposal, "buy_products")

    async def control_media_buy(self, request: Json, ctx: Context) -> Json:
        ids = [each["package_id"] for each in request.get("packages", ())]
        if len(set(ids)) < len(ids):
            raise AdcpError("VALIDATION_ERROR", "Name each package once", field="packages")
        reply = partial(replies.control_media_buy, request)
        return await self.update(request, ctx, reply, "control_media_buy")

    async def release(self, request: Json, ctx: Context) -> None:
        """A request that waited has been rejected, by whatever means."""
        assert ctx.task_id
        await self.stop_waiting(ctx.shared, _principal(ctx), ctx.task_id)

    async def on_sale(self, ctx: Context) -> CatalogueView:
        """For an approval, the products as they were when the request came."""
        if not ctx.task_id:
            return await CatalogueView.of(self._catalogue, ctx)
        products = await quoted(ctx.shared, ctx.task_id, ctx.task_state)
        return CatalogueView(await self._catalogue.current(), products)

    async def create(
        self,
        order: Json,
        ctx: Context,
        on_sale: CatalogueView,
        reply: Reply,
        tool: str,
        proposal: Agreed | None = None,
    ) -> Json:
        """Books the order's packages at the prices of `on_sale`, or has the order wait."""
        waited = await _approved(ctx)
        buy = Buy.new(order, ctx.account_id, sandbox=ctx.sandbox)
        changes = Changes(buy, on_sale, ctx.adcp_version, waited=bool(ctx.task_id))
        changes.create(order)
        await _require_standing(ctx, changes)
        await placing.apply(self._lists, ctx, on_sale, changes.added, order, packages_field(order))
        if proposal:
            proposal.apply_to(changes)
        webhooks.check(order, buy, on_sale, ctx)
        naming = entries(changes.added, order, packages_field(order))
        await (creatives := Inline(ctx, naming, on_sale, self._trusted)).attach_to(buy)
        _check_size(buy, order)
        if (ctx.account or {}).get("currency", buy.currency) != buy.currency:
            message = f"These prices are in {buy.currency}: use an account in that currency"
            raise AdcpError("INVALID_REQUEST", message, field="account.currency")
        agreed = waited.order.get("payment_terms") if waited and waited.order else None
        buy.payment_terms = agreed or await self._accounts.payment_terms(ctx)

        if _must_wait(changes, ctx):
            return await self._submit(order, ctx, tool, None, changes, creatives)
        planned = await oversight.check(self._governance, ctx, None, buy, on_sale)
        await self._commitments.read_ahead(ctx.shared, _principal(ctx), buy)
        await self._accounts.keep(ctx)
        await webhooks.subscribe(order, buy, on_sale, ctx)
        if tool == "buy_products":
            buy.proposal = replies.direct_proposal(order, buy)
        await self._save(ctx, None, buy, "created")
        is_shown = planned and tool == "create_media_buy"
        return reply(buy, changes.added) | ({"planned_delivery": planned} if is_shown else {})

    async def update(
        self, request: Json, ctx: Context, reply: Reply, tool: str, proposal: Agreed | None = None
    ) -> Json:
        await _approved(ctx)
        buy = await buys.require(ctx, request["media_buy_id"])
        # A request that waited was checked against the revision of its day.
        buy.require_changeable({} if ctx.task_id else request)
        before, on_sale = buy.copy(), proposal.on_sale if proposal else await self.on_sale(ctx)
        changes = Changes(buy, on_sale, ctx.adcp_version, waited=bool(ctx.task_id))
        changes.update(request)
        await _require_standing(ctx, changes)
        if proposal:
            proposal.apply_to(changes)
        ended = buy.packages if buy.has_ended else [p for p in changes.touched if p.canceled]
        await assignments.release(ctx.store, buy, ended)
        if not buy.has_ended:
            await placing.apply(self._lists, ctx, on_sale, changes.touched, request, "packages")
            await placing.apply(self._lists, ctx, on_sale, changes.added, request, "new_packages")
            webhooks.check(request, buy, on_sale, ctx)
            naming = entries(changes.touched, request, "packages")
            naming += entries(changes.added, request, "new_packages")
            await (creatives := Inline(ctx, naming, on_sale, self._trusted)).attach_to(buy)
            _check_size(buy, request)
            await self._delivery.require_budgets_cover_spend(ctx, buy, changes.reduced)
            if _must_wait(changes, ctx):
                return await self._submit(request, ctx, tool, before, changes, creatives)
            await oversight.check(self._governance, ctx, before, buy, on_sale)
            await webhooks.subscribe(request, buy, on_sale, ctx)
            await spend.forget_final_costs(ctx.store, before, buy)

        if not ctx.task_id:
            buy.waiting = await self._end_overtaken(request, ctx, before)
        await self._save(ctx, before, buy, "canceled" if buy.has_ended else "updated")
        affected = {each.package_id: each for each in changes.touched + changes.added}
        return reply(buy, list(affected.values()))

    async def _submit(
        self,
        request: Json,
        ctx: Context,
        tool: str,
        before: Buy | None,
        changes: Changes,
        creatives: Inline,
    ) -> Json:
        ctx.discard_writes()
        await self._accounts.keep(ctx)
        lapses_at = waiting.lapses_at(before, changes.buy)
        if lapses_at <= clock.now():
            raise AdcpError("INVALID_REQUEST", "end_time must be in the future", field="end_time")
        await oversight.check(self._governance, ctx, before, changes.buy, changes.on_sale)
        message = f"This needs the publisher's approval, and lapses without it at {lapses_at}"
        products = [changes.on_sale.get(each.product_id or "") for each in changes.added]
        task: Json = await ctx.submit(message, state=products)
        if before:
            before.waiting = await self._end_overtaken(request, ctx, before)
            count, most = len(before.waiting) + 1, waiting.MOST_PER_BUY
            refusals.require_few(
                most, count, "changes waiting for approval", field="media_buy_id", of="A media buy"
            )
        record = Waiting(
            task_id=task["task_id"],
            principal=_principal(ctx),
            tool=tool,
            release=ctx.adcp_version,
            since=clock.now(),
            lapses_at=lapses_at,
        )
        if before and changes.buy.proposal and changes.buy.proposal != before.proposal:
            record.proposal_id = changes.buy.proposal["proposal_id"]
        await note_waiting(ctx.store, ctx.shared, record, request, before, changes.buy)
        await self._commitments.begin_waiting(
            ctx.shared, record.principal, record.task_id, before, changes.buy, lapses_at
        )
        await creatives.keep_while_waiting(record.task_id)
        return task

    async def stop_waiting(self, shared: Documents, principal: str, task_id: str) -> None:
        await _forget(shared, task_id)
        await self._commitments.stop_waiting(shared, principal, task_id)

    async def _end_overtaken(self, request: Json, ctx: Context, buy: Buy) -> list[str]:
        """Gives the tasks that go on waiting."""
        left = []
        for earlier in await waiting.of_buy(ctx.shared, buy):
            if why := waiting.overtaking(request, buy, earlier):
                await ctx.reject_task(earlier.task_id, why)
                await self.stop_waiting(ctx.shared, earlier.principal, earlier.task_id)
                accepted = {"proposal_id": earlier.proposal_id}
                await ProposalBook.rejected(accepted, ctx, task_id=earlier.task_id)
            else:
                left.append(earlier.task_id)
        return left

    async def _save(self, ctx: Context, before: Buy | None, buy: Buy, action: str) -> None:
        principal = _principal(ctx)
        await self._commitments.change(ctx.shared, principal, before, buy, ctx.task_id)
        if ctx.task_id:
            await _forget(ctx.shared, ctx.task_id)
            buy.waiting = [each for each in buy.waiting if each != ctx.task_id]
        if before and buy.end_time < before.end_time:
            await waiting.lapse_by_end_of(ctx.shared, buy)
        await buys.save_change(ctx.store, ctx.shared, buy, action, principal=principal)


def as_order(request: Json) -> Json:
    """A request to `buy_products`, with the names that `create_media_buy` has."""
    order = {"brand": request["account"].get("brand")} | request
    if "purchase_order_ref" in request:
        order["po_number"] = request["purchase_order_ref"]
    return order


async def quoted(shared: Documents, task_id: str, state: list[Json] | None) -> list[Json]:
    return state if state is not None else await shared.get(QUOTES, task_id) or []


async def note_waiting(
    store: Documents,
    shared: Documents,
    record: Waiting,
    request: Json,
    before: Buy | None,
    after: Buy,
) -> None:
    if before:
        record.media_buy_id = before.media_buy_id
        record.subjects = waiting.subjects_of(request, before)
        before.waiting = [*before.waiting, record.task_id]
        await buys.save(store, before)
    else:
        record.order = after.to_json()
    await waiting.save(shared, record)


async def _forget(shared: Documents, task_id: str) -> None:
    await shared.delete(waiting.WAITING, task_id)
    await shared.delete(QUOTES, task_id)


async def _approved(ctx: Context) -> Waiting | None:
    """The record of the request that is being carried out, if this is an approval."""
    record = await waiting.read(ctx.shared, ctx.task_id) if ctx.task_id else None
    if record and record.has_lapsed:
        raise record.lapse
    return record


async def _require_standing(ctx: Context, changes: Changes) -> None:
    """The framework saw the account's status when the request came, and only the tool's name."""
    account = ctx.account
    if ctx.task_id:
        account = await AccountBook.get(ctx.store, changes.buy.account_id or "")
    status = (account or {}).get("status")
    if status == "payment_required" and changes.added:
        message = "The account has a payment outstanding, so it can buy no new package"
        raise AdcpError("ACCOUNT_PAYMENT_REQUIRED", message)
    if status in ("suspended", "closed"):
        code = "ACCOUNT_SUSPENDED" if status == "suspended" else "PERMISSION_DENIED"
        raise AdcpError(code, f"The account is {status}, so nothing can be booked on it")


def _must_wait(changes: Changes, ctx: Context) -> bool:
    """Nobody is asked to approve a sandbox buy, which never runs."""
    return changes.promises_more and not ctx.task_id and not ctx.sandbox


def _principal(ctx: Context) -> str:
    assert ctx.auth_info
    return ctx.auth_info.principal


def _check_size(buy: Buy, request: Json) -> None:
    # A small request is let through, so that a buy which is over the limit can still be paused.
    if refusals.size_of(request) > refusals.SMALL_REQUEST_BYTES:
        refusals.require_at_most(refusals.BUY_BYTES, buy.to_json(), "A media buy", field="packages")
