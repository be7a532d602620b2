"""`sync_creatives`: takes creatives into the library, and assigns them to packages."""

from adcp_http import AdcpError, Context, Json
from adcp_http.seller.catalogue.products import (
    Catalogue,
    CatalogueView,
)
from adcp_http.seller.creatives import assignments, library, review
from adcp_http.seller.media_buys import actions, buys
from adcp_http.seller.refusals import refuse_unsupported
from adcp_http.seller.visibility import sandbox_mark

_ROUTING = ("operation", "package_id", "replaces_creative_id")


class Syncing:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    async def sync_creatives(self, request: Json, ctx: Context) -> Json:
        if request.get("delete_missing"):
            refuse_unsupported(request, ["delete_missing"])
        options = (await CatalogueView.of(self._catalogue, ctx)).format_options
        all_or_nothing = (
            request.get("validation_mode") == "strict" or "assignment_operations" in request
        )
        results: dict[str, Json] = {}
        for given in request.get("creatives", ()):
            id = given["creative_id"]
            if id in results:
                message = f"Creative {id[:100]} is given twice"
                raise AdcpError("INVALID_REQUEST", message, field="creatives")
            if id in request.get("creative_ids", [id]):
                try:
                    action, creative = await review.submit(ctx, given, options)
                    results[id] = {"action": action, "status": creative.status}
                except AdcpError as error:
                    if all_or_nothing:
                        raise
                    results[id] = {"action": "failed", "errors": [error.to_json()]}

        for step in [*request.get("assignments", ()), *request.get("assignment_operations", ())]:
            result = results.setdefault(step["creative_id"], {"action": "unchanged"})
            try:
                await _assign(step, ctx)
            except AdcpError as error:
                if all_or_nothing:
                    raise
                result.setdefault("assignment_errors", {})[step["package_id"]] = error.message
            else:
                if step.get("operation") != "unassign":
                    result.setdefault("assigned_to", []).append(step["package_id"])

        if request.get("dry_run"):
            ctx.discard_writes()
        return {
            "creatives": [{"creative_id": id, **result} for id, result in results.items()],
            "dry_run": request.get("dry_run", False),
            **sandbox_mark(ctx),
        }


async def _assign(step: Json, ctx: Context) -> None:
    id, field = step["creative_id"], "assignments"
    buy = await buys.find(ctx, buys.buy_id_of(step["package_id"]))
    if buy is None:
        raise buys.no_such_package(field)
    package = buy.package(step["package_id"], field)
    buy.require_changeable({})
    if package.canceled:
        raise AdcpError("INVALID_STATE", "The package has been canceled", field=field)
    actions.require(buy, [package], "update_creative_assignments")
    if await library.read(ctx.store, library.key_of(ctx, id)) is None:
        raise AdcpError("CREATIVE_NOT_FOUND", "There is no such creative", field=field)

    before = package.creative_assignments or []
    wanted = {each["creative_id"]: each for each in before}
    if step.get("operation") == "replace" and not wanted.pop(step["replaces_creative_id"], None):
        raise AdcpError("CREATIVE_NOT_FOUND", "That creative is not in the package", field=field)
    if step.get("operation") == "unassign":
        wanted.pop(id, None)
    else:
        wanted[id] = {name: value for name, value in step.items() if name not in _ROUTING}
    if list(wanted.values()) != before:
        await assignments.replace(ctx, package, list(wanted.values()), field)
        await buys.save_change(ctx.store, buy, "updated_creatives")
