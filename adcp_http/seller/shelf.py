"""What one call can see and buy: the catalogue, under any products that stand in for it."""

import hashlib
import json
from collections.abc import Iterable
from typing import Self

from adcp_http import Context, Json
from adcp_http.seller import filters
from adcp_http.seller.catalogue import Catalogue
from adcp_http.seller.search import Index, Results, Term

SEEDED_PRODUCTS = "seeded_products"
SEEDED_FORMATS = "seeded_formats"


class Shelf:
    def __init__(self, catalogue: Catalogue, extra: Iterable[Json] = ()) -> None:
        self.catalogue = catalogue
        self.extra = {product["product_id"]: product for product in extra}

    @classmethod
    async def of(cls, catalogue: Catalogue, ctx: Context) -> Self:
        """A sandbox account also has the products that the caller's tests have seeded."""
        if not ctx.sandbox:
            return cls(catalogue)
        seeded = [each async for each in ctx.store.each(SEEDED_PRODUCTS)]
        return cls(catalogue, (product for product in seeded if product["pricing_options"]))

    @property
    def version(self) -> str:
        if not self.extra:
            return self.catalogue.version
        contents = json.dumps([self.catalogue.version, self.extra])
        return hashlib.sha256(contents.encode()).hexdigest()[:24]

    @property
    def formats(self) -> list[Json]:
        """The catalogue's formats, and any others that the extra products name."""
        refs = {
            ref["id"]: ref for each in self.extra.values() for ref in each.get("format_ids", ())
        }
        others = (ref for id, ref in refs.items() if id not in self.catalogue.format_options)
        return self.catalogue.formats + [{"format_id": ref, "name": ref["id"]} for ref in others]

    @property
    def format_options(self) -> list[Json]:
        extra = (option for each in self.extra.values() for option in options_of(each))
        return [*self.catalogue.format_options.values(), *extra]

    def get(self, product_id: str) -> Json | None:
        return self.extra.get(product_id) or self.catalogue.products.get(product_id)

    def search(
        self,
        wanted: Json,
        brief: str = "",
        *,
        overlay: Json,
        only: list[str] | None = None,
        omit: Iterable[str] = (),
    ) -> Results:
        """The products that pass the filters and targeting, and match the brief if any does."""
        sources = [(self.catalogue.index, _ids([*omit, *self.extra]))]
        if self.extra:
            extra = Index((each, filters.terms_of(each)) for each in self.extra.values())
            sources.append((extra, _ids(omit)))
        tiers = []
        for index, hidden in sources:
            members = filters.passing(index, wanted, overlay) & ~index.having_any(hidden)
            if only is not None:
                members &= index.having_any(_ids(only))
            tiers += index.rank(members, filters.terms_for(brief))
        matching = [tier for tier in tiers if tier.score]
        return Results(matching if matching and only is None else tiers)


def options_of(product: Json) -> list[Json]:
    """The product's format options, and one that takes anything for each bare format id."""
    options: list[Json] = product.get("format_options", [])
    covered = [ref for option in options for ref in option.get("v1_format_ref", ())]
    return options + [
        {
            "format_option_id": ref["id"],
            "format_kind": "custom",
            "params": {},
            "v1_format_ref": [ref],
        }
        for ref in product.get("format_ids", ())
        if ref not in covered
    ]


def _ids(product_ids: Iterable[str]) -> list[Term]:
    return [("product_id", id) for id in product_ids]
