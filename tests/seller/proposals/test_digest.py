import base64
import hashlib

import pytest

from adcp_http import AdcpError, terms_digest


@pytest.mark.parametrize(
    ("terms", "canonical"),
    [
        ({"b": 1000.0, "a": [5, 12.5, True]}, '{"a":[5,12.5,true],"b":1000}'),
        ({"rate": 1e-7, "cap": 10**21}, '{"cap":1e+21,"rate":1e-7}'),
        ({"\uff21": 1, "\U0001f600": 2}, '{"\U0001f600":2,"\uff21":1}'),
    ],
)
def test_a_buyer_that_follows_rfc_8785_gets_the_same_digest(terms, canonical):
    digest = base64.urlsafe_b64encode(hashlib.sha256(canonical.encode()).digest())
    assert terms_digest(terms) == f"sha256:{digest.decode().rstrip('=')}"


def test_a_number_that_no_double_holds_is_refused():
    with pytest.raises(AdcpError, match="too large"):
        terms_digest({"cap": 10**400})
