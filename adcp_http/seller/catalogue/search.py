"""One search of the catalogue: which products it finds, and in what order."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from adcp_http import Json
from adcp_http.seller.catalogue import briefs, matching
from adcp_http.seller.catalogue.index import Index, Results, Term, Tier
from adcp_http.seller.catalogue.inventory import ListFilter
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.currencies import is_sign_of

_LAST = 1000
"""More than any score."""


class Search(Struct):
    filters: Json
    criteria: Json
    """What both tools have beside their filters, such as `targeting_overlay`."""
    brief: str = ""
    only: list[str] | None = None
    omit: Sequence[str] = ()
    preferred_delivery_types: Sequence[str] = ()
    lists: ListFilter | None = None

    def run(self, on_sale: CatalogueView) -> Results:
        """The products that pass the filters and criteria, and match the brief if any does."""
        sources = [(on_sale.catalogue.index, [*self.omit, *on_sale.extra])]
        if on_sale.extra:
            extra = Index((each, matching.terms_of(each)) for each in on_sale.extra.values())
            sources.append((extra, list(self.omit)))
        brief = briefs.read(self.brief)
        # A word scores once anywhere in a product, and again if it is one of its topics.
        terms = [(name, word) for word in brief.wanted for name in ("word", "topic")]
        ranked: list[Tier] = []
        for index, hidden in sources:
            members = matching.passing(index, self.filters, self.criteria)
            if self.filters:
                members &= _priced_to_suit(index, on_sale, self.filters)
            if hidden:
                members &= ~index.having_any(_ids(hidden))
            if self.lists:
                admitted = filter(self.lists.admits, index.values("reach"))
                members &= index.having_any(("reach", reach) for reach in admitted)
            if self.only is not None:
                members &= index.having_any(_ids(self.only))
            for words in brief.unwanted:
                members &= ~_about(index, words)
            ranked += index.rank(members, terms)
        if self.only is None:
            ranked = [tier for tier in ranked if tier.score] or ranked
        if brief.budget:
            within = {index: _affordable(index, on_sale, brief.budget) for index, _ in sources}
            ranked = _split(ranked, within, bonus=_LAST)
        for kind in self.preferred_delivery_types[:1]:  # There are only two.
            sets = {index: index.having_any([("delivery_type", kind)]) for index, _ in sources}
            ranked = _split(ranked, sets, bonus=0.5)
        return Results(ranked)


def _split(ranked: list[Tier], favoured: dict[Index, int], *, bonus: float) -> list[Tier]:
    return [
        Tier(tier.score + more, tier.index, tier.members & part)
        for tier in ranked
        for more, part in ((bonus, favoured[tier.index]), (0, ~favoured[tier.index]))
    ]


def _about(index: Index, words: list[str]) -> int:
    """The products that "video" or "pre-roll video" names, but not "gambling news"."""
    members = index.everything
    telling = [word for word in words if word not in matching.EMPTY_WORDS]
    for word in telling:
        members &= index.having_any([("word", word)])
    return members & index.having_any(("topic", word) for word in telling)


def _affordable(index: Index, on_sale: CatalogueView, budget: briefs.Budget) -> int:
    """A product that has no price in the budget's currency cannot be judged, and so passes."""
    within = judged = 0
    for currency in {currency for _, currency in index.values("price")}:
        if budget.sign is None or is_sign_of(budget.sign, currency):
            limit = {"budget_range": {"currency": currency, "max": budget.amount}}
            within |= _priced_to_suit(index, on_sale, limit)
            judged |= _priced_to_suit(index, on_sale, {"pricing_currencies": [currency]})
    return within | ~judged


def _priced_to_suit(index: Index, on_sale: CatalogueView, filters: Json) -> int:
    members = matching.with_a_passing_price(index, filters)
    if "budget_range" not in filters or not on_sale.rates:
        return members
    # The index has list prices, and a buyer's own fee may be on the other side of its budget.
    own = filter(None, map(on_sale.get, on_sale.rates))
    passing = (each for each in own if matching.passing_prices(each, filters))
    others = members & ~index.having_any(_ids(on_sale.rates))
    return others | index.having_any(_ids(each["product_id"] for each in passing))


def _ids(product_ids: Iterable[str]) -> list[Term]:
    return [("product_id", id) for id in product_ids]
