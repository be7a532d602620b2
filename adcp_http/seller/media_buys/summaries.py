"""Orders as the publisher sees them: who is billed, at what price, and what a request changes."""

from collections.abc import Iterator
from typing import Any

from adcp_http import Json
from adcp_http.seller import terms
from adcp_http.seller.agent import Seller
from adcp_http.seller.media_buys import fees, placing, views
from adcp_http.seller.media_buys.buys import Buy, Package

_INTERNAL = ("due", "history", "waiting", "packages", "reporting_webhook", "proposal")
_NO_CHANGE = (
    "packages", "package_id", "updated_at", "governance_context", "runs", "past_fees", "terms",
    "highest_daily_budget", "listed", "budget_cap_timezone",
)  # fmt: skip

Parties = dict[tuple[str, str | None], tuple[Json, terms.BuyerTerms]]
"""The accounts and terms that one page has read, by buyer and account id."""


async def describe(seller: Seller, principal: str, buy: Buy, known: Parties | None = None) -> Json:
    known = {} if known is None else known
    if (key := (principal, buy.account_id)) not in known:
        stored = await seller.accounts.get(seller.store_for(principal), buy.account_id or "")
        known[key] = stored or {}, await terms.read(seller.shared, principal)
    account, agreed = known[key]
    granted = agreed.granted(seller.catalogue.latest.publisher)
    return {
        "media_buy_id": buy.media_buy_id,
        "buyer": principal,
        "operator": account.get("operator"),
        "billed_to": agreed.billed_party(principal, account, buy.given)["legal_name"],
        "payment_terms": buy.payment_terms or granted.payment_terms_of(account),
        "total_budget": buy.total_budget,
        **{name: value for name, value in buy.to_json().items() if name not in _INTERNAL},
        **views.shown_as_given(buy),
        "packages": [_package(each, buy) for each in buy.packages],
    }


def differences(before: Json, after: Json) -> list[Json]:
    """Each field that differs between two descriptions of a buy. A new package has no `before`."""
    found = list(_differing(before, after, None))
    known = {each["package_id"]: each for each in before["packages"]}
    for package in after["packages"]:
        id = package["package_id"]
        if id in known:
            found += _differing(known[id], package, id)
        else:
            found.append(_difference(id, "product_id", None, package["product_id"]))
    return found


def _package(package: Package, buy: Buy) -> Json:
    price, fee = package.terms.price, fees.fee(buy, package)
    return {
        "package_id": package.package_id,
        "product_id": package.product_id,
        "budget": package.budget,
        "price": price.get("fixed_price", package.bid_price),
        "pricing_model": price["pricing_model"],
        "currency": price["currency"],
        **({"time_unit": unit} if (unit := price.get("parameters", {}).get("time_unit")) else {}),
        **({} if fee is None else {"fee": float(fee)}),
        **views.package_view(package, buy),
        **package.to_json(),
        **placing.runs_on(package),
    }


def _differing(before: Json, after: Json, package_id: str | None) -> Iterator[Json]:
    for name in before | after:
        if name not in _NO_CHANGE and before.get(name) != after.get(name):
            yield _difference(package_id, name, before.get(name), after.get(name))


def _difference(package_id: str | None, field: str, before: Any, after: Any) -> Json:
    return {"package_id": package_id, "field": field, "before": before, "after": after}
