"""The publisher's properties and collections, and what a buyer's lists leave of a product's."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, Self

from adcp_http import Context, InventoryList, InventoryLists, Json
from adcp_http.seller.catalogue.file import CatalogueFile

SITE = "site"
"""The id of the one property of a catalogue that lists none."""


class Use(NamedTuple):
    kind: Literal["property", "collection"]
    effect: Literal["include", "exclude"]


LISTS = {
    "property_list": Use("property", "include"),
    "property_list_exclude": Use("property", "exclude"),
    "collection_list": Use("collection", "include"),
    "collection_list_exclude": Use("collection", "exclude"),
}
"""By their names in a targeting overlay."""


class Reach(NamedTuple):
    """Where a product runs. Many products share one, so a search judges each once."""

    domain: str
    property_ids: tuple[str, ...] | None
    """None is all of the publisher's."""
    collection_ids: tuple[str, ...]
    divisible: frozenset[str]
    """The lists that may leave only a part of it."""

    @classmethod
    def of(cls, product: Json) -> Self:
        selector, divisible = product["publisher_properties"][0], {"property_list_exclude"}
        if product.get("property_targeting_allowed"):
            divisible.add("property_list")
        if product.get("collection_targeting_allowed"):
            divisible |= {"collection_list", "collection_list_exclude"}
        shows = product.get("collections", ())
        return cls(
            selector.get("publisher_domain", ""),
            tuple(selector["property_ids"]) if "property_ids" in selector else None,
            tuple(id for each in shows for id in each.get("collection_ids", ())),
            frozenset(divisible),
        )


class Inventory:
    """By id, in the shapes of `adagents.json`."""

    def __init__(self, file: CatalogueFile) -> None:
        self._domain = domain = file.publisher.domain
        self.properties = {
            each.id: _property(each.id, each.name, each.type, each.identifiers, domain)
            for each in file.properties
        } or {SITE: _site(file.publisher.name, domain)}
        self.collections: dict[str, Json] = {}
        for each in file.collections:
            shown: Json = {"collection_id": each.id, "name": each.name, "publisher_domain": domain}
            if each.identifiers:
                place = {"publisher_domain": domain, "identifiers": _typed(each.identifiers)}
                shown["distribution"] = [place]
            self.collections[each.id] = shown

    async def filter_for(
        self,
        lists: InventoryLists,
        ctx: Context,
        filters: Json,
        criteria: Json,
        filters_at: str = "",
        criteria_at: str = "",
    ) -> "ListFilter | None":
        """Fetches the lists that a search names, if it names any."""
        named, overlay = filters.get("property_list"), criteria.get("targeting_overlay")
        if not (named or overlay):
            return None
        picking = await fetch(lists, ctx, {"property_list": named}, filters_at)
        targeting = await fetch(lists, ctx, overlay or {}, f"{criteria_at}targeting_overlay.")
        return ListFilter(self, picking, targeting) if picking or targeting else None

    def within(self, reach: Reach, kind: str) -> dict[str, Json]:
        if reach.domain != self._domain:  # A test has seeded the product.
            return {SITE: _site(reach.domain, reach.domain)} if kind == "property" else {}
        known = self.properties if kind == "property" else self.collections
        ids = reach.property_ids if kind == "property" else reach.collection_ids
        return known if ids is None else {id: known[id] for id in ids if id in known}

    def left_by(self, reach: Reach, name: str, listed: InventoryList) -> list[str]:
        kind, effect = LISTS[name]
        items = self.within(reach, kind).items()
        return [id for id, item in items if (item in listed) == (effect == "include")]

    def problem(self, reach: Reach, left: Mapping[str, Collection[str]]) -> tuple[str, str] | None:
        """The list for which the product cannot be sold, and why. `left` is what each leaves."""
        for name, ids in left.items():
            kind, effect = LISTS[name]
            whole = self.within(reach, kind)
            if not whole and effect == "exclude":
                continue
            if not whole.keys() & left_by_all(left, kind):
                return name, f"That leaves no {kind} of this product"
            if name not in reach.divisible and whole.keys() - {*ids}:
                return name, f"This product is sold whole, and that leaves only {', '.join(ids)}"
        return None


def left_by_all(left: Mapping[str, Collection[str]], kind: str) -> set[str]:
    sets = [set(ids) for name, ids in left.items() if LISTS[name].kind == kind]
    return set.intersection(*sets) if sets else set()


class ListFilter:
    """The lists of one search. Its `filters` pick products, and its `targeting` is to be bought."""

    def __init__(
        self,
        inventory: Inventory,
        filters: dict[str, InventoryList],
        targeting: dict[str, InventoryList],
    ) -> None:
        self._inventory = inventory
        self._groups = filters, targeting

    def admits(self, reach: Reach) -> bool:
        inventory = self._inventory
        return not any(
            inventory.problem(reach, {n: inventory.left_by(reach, n, group[n]) for n in group})
            for group in self._groups
        )

    def receipts(self, product: Json) -> list[Json]:
        reach = Reach.of(product)
        return [
            listed.receipt(effect, self._inventory.within(reach, kind).values())
            for group in self._groups
            for name, listed in group.items()
            for kind, effect in [LISTS[name]]
        ]


async def fetch(
    lists: InventoryLists, ctx: Context, asked: Json, prefix: str
) -> dict[str, InventoryList]:
    return {
        name: await lists.get(ctx, use.kind, asked[name], prefix + name)
        for name, use in LISTS.items()
        if asked.get(name) is not None
    }


def _site(name: str, domain: str) -> Json:
    return _property(SITE, name, "website", {"domain": domain}, domain)


def _property(id: str, name: str, type: str, identifiers: Mapping[str, str], domain: str) -> Json:
    return {
        "property_id": id,
        "property_type": type,
        "name": name,
        "identifiers": _typed(identifiers),
        "publisher_domain": domain,
    }


def _typed(identifiers: Mapping[str, str]) -> list[Json]:
    return [{"type": type, "value": value} for type, value in identifiers.items()]
