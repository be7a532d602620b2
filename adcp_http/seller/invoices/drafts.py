"""Drafts: what would be issued for a month, what is left out of it, and what stands in the way."""

import re
from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from adcp_http import AccountBook, Documents, Json, round_money, to_decimal
from adcp_http.seller import terms
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.delivery.orders import Books, Order, unsettled_orders
from adcp_http.seller.fingerprints import fingerprint
from adcp_http.seller.invoices import ledger
from adcp_http.seller.invoices.charges import Charges, LeftOut
from adcp_http.seller.invoices.ledger import Balance, Invoice, Line, Party
from adcp_http.seller.terms import BuyerTerms


class Draft(Struct, frozen=True):
    id: str
    """Stands for exactly this content."""
    invoice: Invoice
    """It has no lines if all is left out."""
    left_out: list[LeftOut]
    obstacles: list[str]
    """What must be put right before it can be issued."""


class _Addressee(Struct, frozen=True):
    """What the lines of one invoice have in common."""

    buyer: str
    party: Party
    currency: str
    payment_terms: str


async def drafts(seller: Books, month: str, buyer: str | None = None) -> list[Draft]:
    """One for each billed party and currency, with earlier months' figures that came late.

    After them come credit notes, for invoices whose figures have since been corrected.
    """
    drafting = Drafting(await seller.catalogue.current(), seller.shared, month)
    async for order in unsettled_orders(seller, buyer, month):
        await drafting.add(order, seller.store_for(order.principal))
    return await drafting.drafts()


async def unbilled(seller: Books, buyer: str) -> list[str]:
    """A sentence on each thing that the buyer has yet to be billed for, or to pay."""
    today = await seller.catalogue.today()
    found = []
    for draft in await drafts(seller, f"{today:%Y-%m}", buyer):
        if (invoice := draft.invoice).net:
            verb = "invoiced" if invoice.kind == "invoice" else "credited"
            found.append(f"{abs(invoice.net):,} {invoice.currency} has not been {verb}")
        found += (f"{each.package_id}: {each.reason}" for each in draft.left_out if each.may_follow)
    unpaid = await ledger.balances(seller.shared, buyer=buyer, status="unpaid")
    return found + [f"Invoice {each.number} is not paid" for each in unpaid]


class Drafting:
    def __init__(self, catalogue: Catalogue, shared: Documents, month: str) -> None:
        if not re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])", month):
            raise ValueError(f"Write the month as 2027-01, not {month}")
        if month > f"{catalogue.today:%Y-%m}":
            raise ValueError(f"{month} has not begun")
        self._catalogue, self._shared, self._month = catalogue, shared, month
        self._lines: dict[_Addressee, list[Line]] = defaultdict(list)
        self._left_out: dict[_Addressee, list[LeftOut]] = defaultdict(list)
        self._credits: dict[str, list[Line]] = defaultdict(list)
        self._accounts: dict[tuple[str, str | None], tuple[Json, BuyerTerms]] = {}

    async def add(self, order: Order, store: Documents) -> None:
        for delivery in order.packages:
            id = delivery.package.product_id or ""
            name = product.name if (product := self._catalogue.entries.get(id)) else id
            charges = Charges(order, delivery, self._month, name)
            if not ((left_out := charges.left_out) or charges.lines):
                continue
            addressee = await self._addressee(order, store)
            self._left_out[addressee] += left_out
            for corrects, line in charges.lines:
                (self._credits[corrects] if corrects else self._lines[addressee]).append(line)

    async def drafts(self) -> list[Draft]:
        """In an order in which issuing one does not change those after it."""
        found = []
        for addressee, left_out in self._left_out.items():
            if left_out or self._lines[addressee]:
                invoice = self._invoice(addressee)
                found.append(_draft(invoice, left_out, _obstacles(invoice)))
        for number, lines in sorted(self._credits.items()):
            original = await ledger.invoice(self._shared, number)
            balance = await ledger.balance(self._shared, number)
            # Even if all was waived: the note, for nothing, is what puts the books right.
            lines = _less_what_was_waived(lines, balance)
            note = credit_note(original, balance, lines, "The figures have been corrected")
            found.append(_draft(note, [], []))
        return found

    async def _addressee(self, order: Order, store: Documents) -> _Addressee:
        buy, buyer = order.buy, order.principal
        if (key := (buyer, buy.account_id)) not in self._accounts:
            stored = await AccountBook.get(store, buy.account_id) if buy.account_id else None
            self._accounts[key] = stored or {}, await terms.read(self._shared, buyer)
        account, agreed = self._accounts[key]
        party = _party(agreed.billed_party(buyer, account, buy.given), agreed)
        usual = agreed.granted(self._catalogue.publisher).payment_terms_of(account)
        return _Addressee(buyer, party, buy.currency, buy.payment_terms or usual)

    def _invoice(self, addressee: _Addressee) -> Invoice:
        publisher, currency = self._catalogue.publisher, addressee.currency
        lines, percent = self._lines[addressee], to_decimal(publisher.tax_percent)
        net = round_money(sum(line.amount for line in lines), currency)
        tax = round_money(net * percent / 100, currency)
        return Invoice(
            kind="invoice",
            month=self._month,
            buyer=addressee.buyer,
            seller=Party(publisher.name, publisher.address, publisher.tax_id, publisher.email),
            billed_to=addressee.party,
            currency=currency,
            lines=lines,
            net=net,
            tax_name=publisher.tax_name,
            tax_percent=percent,
            tax=tax,
            total=net + tax,
            payment_terms=addressee.payment_terms,
            payment_instructions=publisher.payment_instructions,
            locale=publisher.locale,
        )


def credit_note(original: Invoice, balance: Balance, lines: list[Line], reason: str) -> Invoice:
    """At the invoice's rate of tax. Its notes together never give back more than it charged."""
    net = round_money(sum(line.amount for line in lines), original.currency)
    tax_kept = round_money((balance.net_left + net) * original.tax_percent / 100, original.currency)
    tax = tax_kept - balance.tax_left
    return replace(
        original,
        kind="credit_note",
        number=None,
        issued_on=None,
        due_on=None,
        lines=lines,
        net=net,
        tax=tax,
        total=net + tax,
        payment_instructions=None,
        corrects=original.number,
        reason=reason,
    )


def _less_what_was_waived(credits: list[Line], balance: Balance) -> list[Line]:
    if (excess := -sum(line.amount for line in credits) - balance.net_left) <= 0:
        return credits
    return [*credits, Line(description="Credited before", amount=excess)]


def _draft(invoice: Invoice, left_out: list[LeftOut], obstacles: list[str]) -> Draft:
    id = fingerprint(invoice)[:12]
    return Draft(id, invoice, left_out, obstacles)


def _party(entity: Json, agreed: BuyerTerms) -> Party:
    """From AdCP's business entity."""
    address = agreed.billing_address
    if place := entity.get("address"):
        town = " ".join(filter(None, map(place.get, ("city", "region", "postal_code"))))
        address = "\n".join([place["street"], town, place["country"]])
    contacts = (each for each in entity.get("contacts", ()) if each["role"] == "billing")
    email = next((each["email"] for each in contacts if "email" in each), None)
    return Party(entity["legal_name"], address, entity.get("vat_id", entity.get("tax_id")), email)


def _obstacles(invoice: Invoice) -> list[str]:
    needed = {
        "Give your address in the catalogue, as publisher.address": invoice.seller.address,
        "Say how to pay in the catalogue, as publisher.payment_instructions": (
            invoice.payment_instructions
        ),
        f"There is no address for {invoice.billed_to.name}: set a billing address in the terms of "
        f"buyer {invoice.buyer}, or have it send a billing_entity": invoice.billed_to.address,
    }
    return [fix for fix, value in needed.items() if not value]
