"""The publisher's side of a buyer's terms: seeing them, and agreeing new ones."""

from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from adcp_http import round_money
from adcp_http.seller import terms
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue.file import PAYMENT_TERMS
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.currencies import is_currency
from adcp_http.seller.terms import BuyerTerms

TEXT_FIELDS = ("payment_terms", "billing_name", "billing_address", "domain", "agent_url")
"""The terms that a form or a command gives as they are typed."""

_LARGEST = 10**12


class CreditUsed(msgspec.Struct):
    currency: str
    limit: Decimal | None
    owed: Decimal
    """What is ordered and not yet paid for, before tax."""


class Standing(msgspec.Struct):
    buyer: str
    agreed: BuyerTerms
    payment_terms: str
    """Those of an account that has chosen none."""
    credit: list[CreditUsed]


async def standing(seller: Seller, buyer: str) -> Standing:
    agreed = await terms.read(seller.shared, buyer)
    granted = agreed.granted((await seller.catalogue.current()).publisher)
    owed, limits = await seller.credit.owed(buyer), granted.credit_limits
    credit = [
        CreditUsed(
            code,
            limits.get(code, Decimal(0)) if limits else None,
            round_money(owed.get(code, 0), code),
        )
        for code in {**limits, **owed}
    ]
    return Standing(buyer, agreed, granted.payment_terms[0], credit)


async def agree(
    seller: Seller, buyer: str, *, was: BuyerTerms | None = None, **changes: Any
) -> BuyerTerms:
    """Changes these fields of `BuyerTerms`, if the terms are still what `was` has.

    In `credit_limits` and `rates`, what is not named stays, and None removes one.
    """
    catalogue = await seller.catalogue.current()
    if changes.get("payment_terms") not in (None, *PAYMENT_TERMS):
        raise ValueError(f"The payment terms must be one of {', '.join(PAYMENT_TERMS)}")
    async with seller.transaction() as work:
        await work.shared.hold(terms.TERMS, buyer)
        before = await terms.read(work.shared, buyer)
        if was not in (None, before):
            raise ValueError(f"Someone has changed the terms of {buyer}: look at them again")
        merged = {
            "credit_limits": _limits(before, changes.get("credit_limits", {})),
            "rates": _rates(before, changes.get("rates", {}), catalogue),
        }
        after = msgspec.structs.replace(before, **changes | merged)
        after.identity()  # Refuses half of one, or one that is badly written.
        await terms.save(work.shared, buyer, after)
    if after != before:
        await seller.catalogue.refresh()
        await seller.actions.record("terms.change", buyer, **msgspec.to_builtins(after))
    return after


def _limits(before: BuyerTerms, given: dict[str, Any]) -> dict[str, str]:
    for currency in given.keys() - before.credit_limits.keys():
        if not is_currency(currency):
            raise ValueError(f"{currency} is not a currency's code, such as USD or EUR")
    return _merged(before.credit_limits, given)


def _rates(
    before: BuyerTerms, given: dict[str, dict[str, Any]], catalogue: Catalogue
) -> dict[str, dict[str, str]]:
    rates = dict(before.rates)
    for product_id, prices in given.items():
        for option_id, price in prices.items():
            if price is not None:  # A rate can be removed after its product has been.
                _require_price(catalogue, product_id, option_id)
        rates[product_id] = _merged(rates.get(product_id, {}), prices)
    return {product_id: prices for product_id, prices in rates.items() if prices}


def _require_price(catalogue: Catalogue, product_id: str, option_id: str) -> None:
    options = [each.pricing_option_id for each in catalogue.entry(product_id).pricing_options]
    if option_id not in options:
        raise LookupError(f"The pricing options of {product_id} are: {', '.join(options)}")


def _merged(amounts: dict[str, str], given: dict[str, Any]) -> dict[str, str]:
    return {name: _amount(each) for name, each in (amounts | given).items() if each is not None}


def _amount(given: Any) -> str:
    try:
        if 0 <= (amount := Decimal(str(given))) <= _LARGEST:
            return f"{amount:f}"
    except InvalidOperation:
        pass
    raise ValueError(f"{given} is not an amount: write it as 5000 or 4.50")
