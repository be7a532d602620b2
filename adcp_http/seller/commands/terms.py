"""Commands for what is agreed with each buyer."""

from argparse import Namespace

from msgspec import to_builtins

from adcp_http import Json
from adcp_http.seller import agreements
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue.file import PAYMENT_TERMS
from adcp_http.seller.commands.arguments import AddParser
from adcp_http.seller.terms import TERMS


def add_commands(add: AddParser) -> None:
    terms = add(
        "terms",
        help="show or set a buyer's payment terms, credit limit and rates",
        epilog="The value `standard` goes back to what the catalogue has.",
    )
    terms.add_argument("buyer")
    terms.add_argument("--payment-terms", choices=[*PAYMENT_TERMS, "standard"])
    terms.add_argument("--credit-limit", metavar="AMOUNT")
    terms.add_argument("--currency", type=str.upper, help="of the limit, if not the catalogue's")
    rate = ("PRODUCT", "PRICING_OPTION", "PRICE")
    terms.add_argument("--rate", nargs=3, metavar=rate, action="append", default=[])
    terms.add_argument("--creatives", choices=["trust", "review"])
    terms.add_argument("--billing-name", metavar="TEXT")
    terms.add_argument("--billing-address", metavar="TEXT")
    terms.add_argument("--domain", help="where its brand.json names its governance agents")
    terms.add_argument("--agent-url", metavar="URL", help="that of its buying agent")
    terms.add_argument("--new", action="store_true", help="for a buyer that is not known here yet")
    terms.set_defaults(run=_terms)


async def _terms(seller: Seller, given: Namespace) -> list[Json]:
    is_known = await seller.buyers.is_known(given.buyer)
    if not (is_known or given.new or await seller.shared.get(TERMS, given.buyer) is not None):
        raise LookupError(
            f"No buyer is known as {given.buyer!r}: see `adcp-http buyers list` for the spelling, "
            "or add --new for one that is still to come"
        )
    changes: Json = {
        name: _set(text) for name in agreements.TEXT_FIELDS if (text := getattr(given, name))
    }
    if given.credit_limit:
        currency = given.currency or (await seller.catalogue.current()).publisher.currency
        changes["credit_limits"] = {currency: _set(given.credit_limit)}
    elif given.currency:
        raise ValueError("--currency is that of --credit-limit: give both")
    for product_id, option_id, price in given.rate:
        changes.setdefault("rates", {}).setdefault(product_id, {})[option_id] = _set(price)
    if given.creatives:
        changes["trusts_creatives"] = given.creatives == "trust"
    if changes:
        await agreements.agree(seller, given.buyer, **changes)
    return [to_builtins(await agreements.standing(seller, given.buyer))]


def _set(text: str) -> str | None:
    return None if text == "standard" else text
