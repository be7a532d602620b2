import pytest

from adcp_http.seller.currencies import is_sign_of


@pytest.mark.parametrize(
    ("currency", "own", "others"),
    [
        ("USD", "USD $ US$", "S$ A$ €"),
        ("CAD", "CAD $ C$ CA$", "A$ US$"),
        ("JPY", "¥ \uffe5 JP¥", "CN¥"),
        ("DKK", "kr kr.", "SEK"),
        ("HUF", "Ft", "$"),
    ],
)
def test_a_currency_has_its_own_signs_and_no_others(currency, own, others):
    signs = [*own.split(), *others.split()]
    assert [sign for sign in signs if is_sign_of(sign, currency)] == own.split()
