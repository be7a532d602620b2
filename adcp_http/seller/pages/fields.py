"""What an operator typed in a form, as a value. An empty field is None."""

from collections.abc import Callable
from datetime import date
from decimal import Decimal
from typing import TypeVar

from adcp_http.console import Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.spreadsheets import DecimalMark

Value = TypeVar("Value")

DECIMAL_MARKS: dict[str, DecimalMark] = {".": ".", ",": ","}


def count(visit: Visit[Seller], name: str) -> int | None:
    return _read(visit.field(name), int, "a whole number, such as 25000")


def amount(visit: Visit[Seller], name: str) -> Decimal | None:
    return _read(visit.field(name), _finite, "an amount, such as 5000 or 4.50")


def day(visit: Visit[Seller], name: str) -> date:
    found = _read(visit.field(name, required=True), date.fromisoformat, "a day, such as 2030-01-31")
    assert found is not None
    return found


def _finite(text: str) -> Decimal:
    if not (number := Decimal(text)).is_finite():
        raise ValueError(text)
    return number


def _read(text: str, convert: Callable[[str], Value], wanted: str) -> Value | None:
    try:
        return convert(text) if text else None
    except (ValueError, ArithmeticError):
        raise ValueError(f"{text} is not {wanted}") from None
