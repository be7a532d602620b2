"""The books: issued documents, what is owed on each, and what each buy has been billed."""

from collections.abc import AsyncIterator, Iterable
from datetime import date
from decimal import Decimal
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from adcp_http import Documents, Page
from adcp_http.seller.price_units import price_unit

Status = Literal["unpaid", "paid", "credited", "credit_note"]
Stored = TypeVar("Stored")

_INVOICES = "invoices"
_BALANCES = "invoice_balances"
_NUMBERS = ("settings", "invoice_numbers")
_BILLED = "billed"
_PREFIXES = {"invoice": "INV", "credit_note": "CN"}


class Party(Struct, frozen=True):
    name: str
    address: str | None = None
    tax_id: str | None = None
    email: str | None = None


class Line(Struct, frozen=True, kw_only=True):
    description: str
    amount: Decimal
    month: str | None = None
    """In which it ran."""
    media_buy_id: str | None = None
    package_id: str | None = None
    campaign: str | None = None
    po_number: str | None = None
    pricing_model: str | None = None
    rate: Decimal | None = None
    """None for an auction."""
    time_unit: str | None = None
    quantity: int | None = None
    unit: str | None = None
    note: str | None = None

    @property
    def rate_unit(self) -> str:
        return price_unit(self.pricing_model or "", self.time_unit)


class Invoice(Struct, frozen=True, kw_only=True):
    """All that is printed, so that no later edit shows in it. A credit note's sums are negative."""

    kind: Literal["invoice", "credit_note"]
    number: str | None = None
    issued_on: date | None = None
    due_on: date | None = None
    """A draft has none of these three."""
    month: str
    buyer: str
    seller: Party
    billed_to: Party
    currency: str
    lines: list[Line]
    net: Decimal
    tax_name: str
    tax_percent: Decimal
    tax: Decimal
    total: Decimal
    payment_terms: str
    payment_instructions: str | None
    locale: str
    corrects: str | None = None
    """The number of the invoice that a credit note is for."""
    reason: str | None = None


class Balance(Struct, kw_only=True):
    """How an issued document stands now."""

    number: str
    buyer: str
    billed_to: str
    month: str
    issued_on: date
    due_on: date | None
    currency: str
    total: Decimal
    status: Status
    corrects: str | None = None
    paid_on: date | None = None
    credit_notes: list[str] = []
    net_left: Decimal
    tax_left: Decimal
    """After its credit notes."""
    waived: Decimal = Decimal(0)
    """What was credited although it ran, before tax."""
    credit_freed: Decimal = Decimal(0)
    position: int
    """Among all invoices and credit notes."""

    @property
    def owed(self) -> Decimal:
        return self.net_left + self.tax_left if self.status == "unpaid" else abs(self.total * 0)

    def is_overdue(self, today: date) -> bool:
        return self.status == "unpaid" and self.due_on is not None and self.due_on < today


class Billed(Struct):
    """What one invoice still charges for one package and month."""

    invoice: str
    package_id: str
    month: str
    amount: Decimal
    quantity: int


class Numbers(Struct):
    """The last of each series. Whoever holds it is the only one who changes the books."""

    invoice: int = 0
    credit_note: int = 0

    def take(self, kind: Literal["invoice", "credit_note"]) -> str:
        setattr(self, kind, getattr(self, kind) + 1)
        return f"{_PREFIXES[kind]}-{getattr(self, kind):06}"


async def hold_numbers(shared: Documents) -> Numbers:
    return msgspec.convert(await shared.hold(*_NUMBERS) or {}, Numbers)


async def add(shared: Documents, invoice: Invoice, numbers: Numbers) -> Balance:
    """The number is taken in the commit that stores the document, so none is ever skipped."""
    assert invoice.number and invoice.issued_on
    await shared.put(*_NUMBERS, msgspec.to_builtins(numbers))
    stored = msgspec.to_builtins(invoice)
    await shared.put(_INVOICES, invoice.number, stored, index={"buyer": invoice.buyer})
    balance = Balance(
        number=invoice.number,
        buyer=invoice.buyer,
        billed_to=invoice.billed_to.name,
        month=invoice.month,
        issued_on=invoice.issued_on,
        due_on=invoice.due_on,
        currency=invoice.currency,
        total=invoice.total,
        status="unpaid" if invoice.kind == "invoice" else "credit_note",
        corrects=invoice.corrects,
        net_left=invoice.net,
        tax_left=invoice.tax,
        position=numbers.invoice + numbers.credit_note,
    )
    await save_balance(shared, balance)
    return balance


async def save_balance(shared: Documents, balance: Balance) -> None:
    await shared.put(
        _BALANCES,
        balance.number,
        msgspec.to_builtins(balance),
        listing={
            "scopes": ["all", f"buyer {balance.buyer}"],
            "facets": {"status": balance.status},
            "sort": {"position": f"{balance.position:012}"},
        },
    )


async def invoice(shared: Documents, number: str) -> Invoice:
    return await _read(shared, _INVOICES, number, Invoice)


async def balance(shared: Documents, number: str) -> Balance:
    return await _read(shared, _BALANCES, number, Balance)


async def balances(
    shared: Documents,
    *,
    buyer: str | None = None,
    status: Status | None = None,
    newest_first: bool = True,
    limit: int = 50,
    cursor: str | None = None,
) -> Page[Balance]:
    """Invoices and credit notes, in the order of their issue."""
    page = await shared.search(
        _BALANCES,
        f"buyer {buyer}" if buyer else "all",
        sort="position",
        descending=newest_first,
        where={"status": status} if status else None,
        limit=limit,
        cursor=cursor,
    )
    return Page(msgspec.convert(page.items, list[Balance]), page.cursor, page.total_count)


async def each_invoice(shared: Documents, buyer: str | None = None) -> AsyncIterator[Invoice]:
    async for stored in shared.each(_INVOICES, where={"buyer": buyer} if buyer else None):
        yield msgspec.convert(stored, Invoice)


async def billed(store: Documents, media_buy_id: str) -> list[Billed]:
    """Oldest first, from the buyer's documents."""
    return (await billed_for_each(store, [media_buy_id]))[0]


async def billed_for_each(store: Documents, media_buy_ids: Iterable[str]) -> list[list[Billed]]:
    stored = await store.get_many(_BILLED, media_buy_ids)
    return [msgspec.convert(each, list[Billed]) if each else [] for each in stored]


async def save_billed(store: Documents, media_buy_id: str, entries: list[Billed]) -> None:
    await store.put(_BILLED, media_buy_id, msgspec.to_builtins(entries))


async def _read(shared: Documents, collection: str, number: str, kind: type[Stored]) -> Stored:
    if (stored := await shared.get(collection, number.strip().upper())) is None:
        raise LookupError(f"There is no invoice or credit note {number}")
    return msgspec.convert(stored, kind)
