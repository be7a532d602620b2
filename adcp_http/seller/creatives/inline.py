"""The creatives and assignments that come inside the packages of a media buy."""

from collections.abc import Collection

from adcp_http import AdcpError, Context, Json
from adcp_http.seller import refusals
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.creatives import assignments
from adcp_http.seller.creatives.assignments import Batch
from adcp_http.seller.creatives.review import Intake
from adcp_http.seller.media_buys.buys import Buy, Package

Entry = tuple[Package, Json, str]
"""A package, what the request asks of it, and the field where it does."""

_TAKEN_IN = "creatives_taken_in"
"""The tasks whose creatives went into the library when they began to wait."""
_LONGER_THAN_A_TASK = 2 * 365 * 86_400


def entries(listed: list[Package], request: Json, listed_in: str) -> list[Entry]:
    """Those of the request's packages that stay open and name creatives."""
    return [
        (listed[number], asked, f"{listed_in}[{number}]")
        for number, asked in enumerate(request.get(listed_in, ()))
        if ("creatives" in asked or "creative_assignments" in asked) and not listed[number].canceled
    ]


class Inline:
    """Those of one request."""

    def __init__(
        self, ctx: Context, entries: list[Entry], on_sale: CatalogueView, trusted: Collection[str]
    ) -> None:
        self._ctx, self._entries, self._on_sale, self._trusted = ctx, entries, on_sale, trusted
        self._creatives = [
            (creative, f"{field}.creatives[{number}]")
            for _, asked, field in entries
            for number, creative in enumerate(asked.get("creatives", ()))
        ]

    async def attach_to(self, buy: Buy) -> None:
        if not self._entries:
            return
        ctx, inline = self._ctx, self._creatives
        assigned = [
            a for _, asked, _ in self._entries for a in asked.get("creative_assignments", ())
        ]
        limit = refusals.MOST_INLINE_CREATIVES
        refusals.require_few(limit, len(inline), "creatives", field="packages")
        refusals.require_few_assignments(assigned, "packages")

        batch = Batch.of_request(ctx, "packages", in_hand=buy)
        await batch.read_ahead(ctx, [creative for creative, _ in inline] + assigned)
        # An approval that comes late must not undo what the buyer has synced meanwhile.
        if inline and ctx.task_id and await ctx.store.get(_TAKEN_IN, ctx.task_id):
            await ctx.store.delete(_TAKEN_IN, ctx.task_id)
        elif inline:
            await self._take_in(batch)
        count = assignments.count_in(buy)
        for package, asked, field in self._entries:
            wanted = list(asked.get("creative_assignments", ()))
            for creative in asked.get("creatives", ()):
                wanted.append({k: creative[k] for k in ("creative_id", "weight") if k in creative})
            await batch.replace(ctx, buy, package, wanted, field)
        assignments.require_few_in(buy, "packages", before=count)
        await batch.save_buys()

    async def keep_while_waiting(self, task_id: str) -> None:
        """Puts the creatives of a request that waits in the library, to be reviewed meanwhile."""
        if self._creatives:
            ctx, batch = self._ctx, Batch.of_request(self._ctx, "packages")
            await batch.read_ahead(ctx, (creative for creative, _ in self._creatives))
            await self._take_in(batch)
            await batch.save_buys()
            await ctx.store.put(_TAKEN_IN, task_id, True, ttl=_LONGER_THAN_A_TASK)

    async def _take_in(self, batch: Batch) -> None:
        packages = [package for package, _, _ in self._entries]
        intake = await Intake.open(self._ctx, batch, self._on_sale, self._trusted, packages)
        seen = set()
        for given, field in self._creatives:
            action, creative = await intake.submit(given, field)
            if creative.key in seen and action != "unchanged":
                message = "This creative_id is given twice, for different creatives"
                raise AdcpError("INVALID_REQUEST", message, field=f"{field}.creative_id")
            seen.add(creative.key)
        await batch.store_creatives()
