"""An invoice as CSV, and as a page that stands alone and prints."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from adcp_http.seller import spreadsheets
from adcp_http.seller.invoices.ledger import Invoice

if TYPE_CHECKING:
    from jinja2 import Template

_HEADINGS = (
    "number", "kind", "issued_on", "due_on", "payment_terms", "corrects", "seller",
    "seller_address", "seller_tax_id", "buyer", "billed_to", "billed_to_address",
    "billed_to_tax_id", "currency", "line", "description", "month", "campaign", "po_number",
    "package_id", "pricing_model", "rate", "quantity", "unit", "amount", "note",
)  # fmt: skip


def as_csv(invoices: Iterable[Invoice]) -> str:
    """A row for each line and one for the tax, so that `amount` adds up to each total."""
    return spreadsheets.write([_HEADINGS, *(row for each in invoices for row in _rows(each))])


def as_page(invoice: Invoice) -> str:
    """It loads nothing and runs nothing. Serve it with `content_security_policy()`."""
    from babel.dates import format_date
    from babel.numbers import format_currency, format_decimal

    locale = invoice.locale

    def money(amount: Decimal, *, exact: bool = False) -> str:
        return format_currency(
            amount, invoice.currency, locale=locale, decimal_quantization=not exact
        )

    def month(text: str) -> str:
        return format_date(date.fromisoformat(f"{text}-01"), "LLL y", locale=locale)

    return _template().render(
        invoice=invoice,
        style=_style(),
        money=money,
        month=month,
        day=partial(format_date, format="long", locale=locale),
        number=partial(format_decimal, locale=locale, decimal_quantization=False),
    )


def content_security_policy() -> str:
    digest = base64.b64encode(hashlib.sha256(_style().encode()).digest()).decode()
    return (
        f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )


def _rows(invoice: Invoice) -> Iterator[list[object]]:
    seller, party = invoice.seller, invoice.billed_to
    head: list[object] = [
        invoice.number, invoice.kind, invoice.issued_on, invoice.due_on, invoice.payment_terms,
        invoice.corrects, seller.name, seller.address, seller.tax_id, invoice.buyer, party.name,
        party.address, party.tax_id, invoice.currency,
    ]  # fmt: skip
    for line in invoice.lines:
        yield [
            *head, "item", line.description, line.month, line.campaign, line.po_number,
            line.package_id, line.pricing_model, line.rate, line.quantity, line.unit, line.amount,
            line.note,
        ]  # fmt: skip
    tax = f"{invoice.tax_name} {invoice.tax_percent.normalize():f}%"
    remark = invoice.reason or invoice.payment_instructions
    yield [*head, "tax", tax, *[None] * 8, invoice.tax, remark]


@cache
def _style() -> str:
    return Path(__file__).with_name("invoice.css").read_text("utf-8")


@cache
def _template() -> "Template":
    from jinja2 import Environment, StrictUndefined

    pages = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return pages.from_string(Path(__file__).with_name("invoice.html").read_text("utf-8"))
