"""Ends the requests that have waited too long, and takes in those of the first release."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from adcp_http import (
    AdcpError,
    AdcpServer,
    Context,
    DocumentChanged,
    Documents,
    Json,
    ProposalBook,
    Task,
    rerunnable,
)
from adcp_http.seller import clock
from adcp_http.seller.booking import QUOTES, Booking, as_order, note_waiting, quoted
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.commitments import Commitments
from adcp_http.seller.media_buys import buys, waiting
from adcp_http.seller.media_buys.buys import Buy
from adcp_http.seller.media_buys.changes import Changes
from adcp_http.seller.media_buys.waiting import Waiting
from adcp_http.seller.proposals.accepting import order_for

Handler = Callable[[Json, Context], Awaitable[Any]]

_LOOKED = "upkeep", "earlier_tasks"
_LOOK_AGAIN_SECONDS = 86_400
"""During an upgrade, a worker of the first release may still be taking requests."""
_AT_ONE_GO = 100


class Lapsing:
    def __init__(
        self,
        server: AdcpServer,
        catalogue: LiveCatalogue,
        booking: Booking,
        commitments: Commitments,
    ) -> None:
        self._server = server
        self._catalogue = catalogue
        self._booking = booking
        self._commitments = commitments

    def approval(self, tool: Handler) -> Handler:
        """The tool as it carries out its task, which may be one that has not been taken in yet."""

        @rerunnable
        async def carry_out(request: Json, ctx: Context) -> Any:
            if ctx.task_state is None and (task := await self._server.tasks.get(ctx.task_id or "")):
                await self.take_in(task)
            return await tool(request, ctx)

        return carry_out

    async def end_lapsed(self) -> None:
        server = self._server
        if not await server.shared.get(*_LOOKED):
            for task in await server.tasks.list():
                await self.take_in(task)
            await server.shared.put(*_LOOKED, clock.now(), ttl=_LOOK_AGAIN_SECONDS)
        while due := await waiting.lapsed(server.shared, _AT_ONE_GO):
            for record in due:
                await self.end(record)

    async def end(self, record: Waiting) -> None:
        try:
            await self._server.tasks.reject(record.task_id, record.lapse)
        except LookupError:  # It has ended by other means, such as a script's own reply.
            async with self._server.transaction() as work:
                await self._booking.stop_waiting(work.shared, record.principal, record.task_id)

    async def draft(self, store: Documents, shared: Documents, task: Task, release: str) -> Buy:
        """The buy as a request would leave it today, but for its creatives."""
        on_sale = CatalogueView(
            await self._catalogue.current(), await quoted(shared, task.id, task.state)
        )
        request = as_order(task.request) if task.tool == "buy_products" else task.request
        if proposal := await ProposalBook.get(store, str(request.get("proposal_id"))):
            request = order_for(request, proposal) if proposal.task_id == task.id else request
        if "media_buy_id" not in request or task.tool == "create_media_buy":
            buy = Buy.new(request, task.account_id, sandbox=False)
            Changes(buy, on_sale, release, waited=True).create(request)
            return buy
        if (found := await buys.read(store, request["media_buy_id"])) is None:
            raise buys.no_such_buy("media_buy_id")
        found.require_changeable({})
        Changes(found, on_sale, release, waited=True).update(request)
        return found

    async def take_in(self, task: Task) -> None:
        """Gives a task of the first release the record that later ones have from the start."""
        if task.sandbox or task.state is not None:
            return
        while True:
            with suppress(DocumentChanged):
                async with self._server.transaction() as work:
                    # An approval or a rejection deletes the quotes, and so stops this commit.
                    is_open = await work.shared.get(QUOTES, task.id) is not None
                    if is_open and not await waiting.read(work.shared, task.id):
                        await self._note(work.store_for(task.principal), work.shared, task)
                return

    async def _note(self, store: Documents, shared: Documents, task: Task) -> None:
        record = Waiting(
            task_id=task.id,
            principal=task.principal,
            tool=task.tool,
            release=str(task.request.get("adcp_version", "3.1"))[:3],
            since=clock.in_utc(task.created_at, "created_at"),
            lapses_at=clock.now(),
        )
        before = None
        try:
            after = await self.draft(store, shared, task, record.release)
            if before := await buys.read(store, after.media_buy_id):
                waiting.require_unchanged_since(before, record.since)
        except AdcpError as error:
            record.end_now(error)
            await waiting.save(shared, record)
            return
        record.lapses_at = waiting.lapses_at(before, after)
        await note_waiting(store, shared, record, task.request, before, after)
        with suppress(AdcpError):  # What cannot be held now is refused on approval.
            await self._commitments.begin_waiting(
                shared, task.principal, task.id, before, after, record.lapses_at
            )
