"""Money as decimals, and the one place where it is rounded."""

from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

# Wide enough for any number that a buyer can send, which `quantize` would otherwise refuse.
_EXACT = Context(prec=5000, rounding=ROUND_HALF_UP)


def to_decimal(amount: Decimal | float | str) -> Decimal:
    """The number as it was written: 0.1 is a tenth, and not the nearest float."""
    return amount if type(amount) is Decimal else Decimal(str(amount))


def round_money(amount: Decimal | float | str, currency: str) -> Decimal:
    """To the currency's minor unit, such as cents or whole yen. A half goes away from zero."""
    return to_decimal(amount).quantize(_minor_unit(currency), context=_EXACT)


@lru_cache(256)
def _minor_unit(currency: str) -> Decimal:
    from babel.numbers import get_currency_precision

    return Decimal(1).scaleb(-get_currency_precision(currency))
