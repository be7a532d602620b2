"""`sync_creatives`: takes creatives into the library, and assigns them to packages."""

from collections.abc import Collection

from adcp_http import AdcpError, Context, Json
from adcp_http.seller import refusals
from adcp_http.seller.allowance import read_all
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.creatives import assignments, library
from adcp_http.seller.creatives.assignments import Batch
from adcp_http.seller.creatives.policy import Breach
from adcp_http.seller.creatives.review import Intake
from adcp_http.seller.media_buys import actions, buys, waiting
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.refusals import refuse_unsupported
from adcp_http.seller.visibility import is_visible, sandbox_mark

_FIELD = "assignments"
_ROTATION = ("rotation_mode", "group_id", "sequence_position")
_ROUTING = ("operation", "package_id", "replaces_creative_id")


class Syncing:
    def __init__(self, catalogue: LiveCatalogue, trusted: Collection[str]) -> None:
        self._catalogue, self._trusted = catalogue, trusted

    async def sync_creatives(self, request: Json, ctx: Context) -> Json:
        # `patch` was AdCP 2's, and a buyer who sends it expects the other fields to be kept.
        refuse_unsupported(request, filter(request.get, ("delete_missing", "patch", "account_id")))
        is_strict = request.get("validation_mode", "strict") == "strict"
        is_strict |= "assignment_operations" in request
        steps = [*request.get("assignments", ()), *request.get("assignment_operations", ())]
        refusals.require_few_assignments(steps, "assignments")
        batch = Batch.of_request(ctx, "creatives")
        await batch.read_ahead(ctx, [*request.get("creatives", ()), *steps])
        named = {step["package_id"] for step in steps}
        found = await read_all(batch.buy, map(buys.buy_id_of, sorted(named)))
        visible = (buy for buy in found.values() if buy and is_visible(buy, ctx))
        packages = [each for buy in visible for each in buy.packages if each.package_id in named]
        results = await self._take_in(request, ctx, batch, packages, is_strict=is_strict)
        await batch.store_creatives()

        plan = _Plan(ctx, batch)
        for step in steps:
            result = results.setdefault(step["creative_id"], {"action": "unchanged"})
            try:
                await plan.add(step)
            except AdcpError as error:
                if is_strict:
                    raise
                result.setdefault("assignment_errors", {})[step["package_id"]] = error.message
            else:
                if step.get("operation") != "unassign":
                    result.setdefault("assigned_to", []).append(step["package_id"])
        await plan.carry_out()
        await batch.save_buys()

        if request.get("dry_run"):
            ctx.discard_writes()
        return {
            "creatives": [{"creative_id": id, **result} for id, result in results.items()],
            "dry_run": request.get("dry_run", False),
            **sandbox_mark(ctx),
        }

    async def _take_in(
        self, request: Json, ctx: Context, batch: Batch, packages: list[Package], *, is_strict: bool
    ) -> dict[str, Json]:
        results: dict[str, Json] = {}
        if "creatives" not in request:
            return results
        on_sale = await CatalogueView.of(self._catalogue, ctx)
        intake = await Intake.open(ctx, batch, on_sale, self._trusted, packages)
        errors: list[AdcpError] = []
        chosen = set(request["creative_ids"]) if "creative_ids" in request else None
        for number, given in enumerate(request["creatives"]):
            id, field = given["creative_id"], f"creatives[{number}]"
            if id in results:
                message = f"Creative {id[:100]} is given twice"
                raise AdcpError("INVALID_REQUEST", message, field=field)
            if chosen is None or id in chosen:
                try:
                    action, creative = await intake.submit(given, field)
                    results[id] = {"action": action, "status": creative.status}
                except AdcpError as error:
                    if is_strict and not isinstance(error, Breach):
                        raise
                    errors.append(error)
                    results[id] = {"action": "failed", "errors": [error.to_json()]}
        # AdCP reports a breach of policy by creative. Strictly, that is so only if it is all that
        # the request came to, and nothing is stored.
        assigns = "assignments" in request or "assignment_operations" in request
        if is_strict and errors and (assigns or len(errors) < len(results)):
            raise errors[0]
        return results


class _Plan:
    """Gathers a request's steps, so that each package is changed once, however many it gets."""

    def __init__(self, ctx: Context, batch: Batch) -> None:
        self._ctx, self._batch = ctx, batch
        self._buys: dict[str, Buy] = {}
        self._packages: dict[str, Package | AdcpError] = {}
        self._wanted: dict[str, dict[str, Json]] = {}
        """For each package, its assignments by creative."""

    async def add(self, step: Json) -> None:
        """Changes nothing if it raises."""
        ctx, id, package_id = self._ctx, step["creative_id"], step["package_id"]
        refuse_unsupported(step, assignments.PLACEMENTS, f"{_FIELD}.")
        if package_id not in self._packages:
            try:
                self._packages[package_id] = await self._open(package_id)
            except AdcpError as error:
                self._packages[package_id] = error
        if isinstance(package := self._packages[package_id], AdcpError):
            raise package.with_traceback(None)
        if await self._batch.creative(library.key_of(ctx, id)) is None:
            raise AdcpError("CREATIVE_NOT_FOUND", "There is no such creative", field=_FIELD)

        wanted, operation = self._wanted[package_id], step.get("operation")
        if operation == "unassign":
            wanted.pop(id, None)
            return
        if operation == "replace" and step["replaces_creative_id"] not in wanted:
            message = "That creative is not in the package"
            raise AdcpError("CREATIVE_NOT_FOUND", message, field=_FIELD)
        assignment = {name: value for name, value in step.items() if name not in _ROUTING}
        # A sync cannot set the package's rotation, so it keeps what the buy has set.
        before = wanted.get(step.get("replaces_creative_id") or id)
        model, kept = (
            (before, _ROTATION) if before else (next(iter(wanted.values()), {}), _ROTATION[:1])
        )
        assignment = {name: model[name] for name in kept if name in model} | assignment
        assignments.check_rotation([assignment], _FIELD)
        await self._batch.approve(ctx, package, assignment, _FIELD)
        if operation == "replace":
            del wanted[step["replaces_creative_id"]]
        wanted[id] = assignment

    async def carry_out(self) -> None:
        for buy in self._buys.values():
            size, count = refusals.size_of(buy), assignments.count_in(buy)
            for package in buy.packages:
                if (by_id := self._wanted.get(package.package_id)) is None:
                    continue
                if (wanted := list(by_id.values())) != (package.creative_assignments or []):
                    await self._batch.replace(self._ctx, buy, package, wanted, _FIELD)
                    await self._end_overtaken(buy, package)
            assignments.require_few_in(buy, _FIELD, before=count)
            if refusals.size_of(buy) > max(size, refusals.BUY_BYTES):
                refusals.require_at_most(
                    refusals.BUY_BYTES, buy.to_json(), "A media buy", field=_FIELD
                )

    async def _end_overtaken(self, buy: Buy, package: Package) -> None:
        """A change that waits would put the package's creatives back as it names them."""
        as_update = {"packages": [{"package_id": package.package_id, "creatives": []}]}
        for earlier in await waiting.of_buy(self._ctx.shared, buy):
            if why := waiting.overtaking(as_update, buy, earlier):
                earlier.end_now(why)
                await waiting.save(self._ctx.shared, earlier)

    async def _open(self, package_id: str) -> Package:
        buy = await self._batch.buy(buys.buy_id_of(package_id))
        if buy is None or not is_visible(buy, self._ctx):
            raise buys.no_such_package(_FIELD)
        package = buy.package(package_id, _FIELD)
        buy.require_changeable({})
        if package.canceled:
            raise AdcpError("INVALID_STATE", "The package has been canceled", field=_FIELD)
        actions.require(buy, [package], "update_creative_assignments")
        before = package.creative_assignments or ()
        self._wanted[package_id] = {each["creative_id"]: each for each in before}
        self._buys[buy.media_buy_id] = buy
        return package
