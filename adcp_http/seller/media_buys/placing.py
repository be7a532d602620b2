"""Where a package may run, by the property and collection lists in its targeting."""

from adcp_http import AdcpError, Context, InventoryLists, Json
from adcp_http.seller.catalogue.inventory import LISTS, Reach, fetch, left_by_all
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.media_buys.buys import Package


async def apply(
    lists: InventoryLists,
    ctx: Context,
    on_sale: CatalogueView,
    packages: list[Package],
    request: Json,
    listed_in: str,
) -> None:
    """The packages have taken on the targeting of the request's, which are in the same order."""
    inventory = on_sale.catalogue.inventory
    for number, (package, asked) in enumerate(
        zip(packages, request.get(listed_in, ()), strict=False)
    ):
        if package.canceled or "targeting_overlay" not in asked:
            continue
        field, overlay = (
            f"{listed_in}[{number}].targeting_overlay.",
            package.given["targeting_overlay"],
        )
        left = {name: ids for name, ids in (package.listed or {}).items() if name in overlay}
        if fetched := await fetch(lists, ctx, asked["targeting_overlay"], field):
            if (product := on_sale.get(package.product_id or "")) is None:
                message = "The product is no longer on sale, so no list can be matched against it"
                raise AdcpError("PRODUCT_UNAVAILABLE", message, field=field + min(fetched))
            reach = Reach.of(product)
            left |= {name: inventory.left_by(reach, name, fetched[name]) for name in fetched}
            if problem := inventory.problem(reach, left):
                name, why = problem
                message = f"{package.product_id} cannot be sold with this {name}. {why}"
                raise AdcpError("INVALID_REQUEST", message, field=field + name)
        package.listed = left or None


def runs_on(package: Package) -> Json:
    """The ids of the only `properties` and `collections` that it may run on, where lists say."""
    kinds = {"properties": "property", "collections": "collection"}
    left = {name: left_by_all(package.listed or {}, kind) for name, kind in kinds.items()}
    return {name: sorted(ids) for name, ids in left.items() if ids}


def without_tokens(overlay: Json) -> Json:
    """A list's token is used once, and not kept with the buy."""
    return overlay | {
        name: {key: value for key, value in overlay[name].items() if key != "auth_token"}
        for name in LISTS
        if isinstance(overlay.get(name), dict)
    }
