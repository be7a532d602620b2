"""Currencies' codes, and the signs that people write for them in a spreadsheet or a brief."""

import unicodedata
from functools import lru_cache
from string import ascii_uppercase


def is_currency(code: str) -> bool:
    import pycountry

    return code.isupper() and pycountry.currencies.get(alpha_3=code) is not None


@lru_cache(256)
def is_sign_of(sign: str, currency: str) -> bool:
    """CAD, CA$ and a bare $ all stand for the Canadian dollar."""
    from babel import Locale, UnknownLocaleError
    from babel.numbers import get_currency_symbol

    try:
        home = Locale.parse(f"und_{currency[:2]}")
    except (UnknownLocaleError, ValueError):
        home = Locale("en")
    symbols = {_plain(get_currency_symbol(currency, where)) for where in (home, "en", "en_001")}
    bare = {each.lstrip(ascii_uppercase) for each in symbols}
    with_country = {currency[:letters] + each for each in bare if each for letters in (1, 2)}
    return _plain(sign) in {currency, *symbols, *bare, *with_country}


def _plain(sign: str) -> str:
    return unicodedata.normalize("NFKC", sign).rstrip(".")
