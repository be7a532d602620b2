import asyncio
import json
import re
import time

import http_sfv
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adcp_http.settings import ConfigError
from adcp_http.signing import Key, generate_key, public_jwk, read_private_key, sign_request
from adcp_http.signing.message import WEBHOOK_TAG, SignatureError, parse_signature
from adcp_http.signing.options import SigningOptions
from adcp_http.signing.verifier import Verifier
from adcp_http.store import open_store
from tests.support.clock import Clock
from tests.support.signing import message_of, new_buyer, outcome

URL, BODY = "https://seller.test/mcp", b'{"budget":500}'
KEY, ACME = new_buyer("acme")


@pytest.fixture
async def store():
    store = open_store("memory://")
    yield store
    await store.close()


@pytest.fixture
def verifier(store):
    def build(release="3.2", buyers=(ACME,), **options):
        return Verifier(SigningOptions(signing_buyers=buyers, **options), store, release)

    return build


def signed(body=BODY, key=KEY, **how):
    return message_of("POST", URL, sign_request("POST", URL, {}, body, key, **how), body)


def edited(message, name, old, new):
    value, count = re.subn(old, new, message.fields[name].decode("latin-1"), count=1)
    assert count
    return message._replace(fields=message.fields | {name: value.encode("latin-1")})


@pytest.mark.parametrize("algorithm", ["ed25519", "ecdsa-p256-sha256"])
@pytest.mark.parametrize("release", ["3.1", "3.2"])
@pytest.mark.slow
async def test_the_official_package_and_this_one_accept_each_others_signatures(
    verifier, algorithm, release
):
    from adcp import signing as official

    key, buyer = new_buyer("acme", algorithm)
    request = {"method": "POST", "url": URL, "body": BODY}
    headers = {"Content-Type": "application/json"}
    headers |= official.sign_request(
        **request,
        headers=headers,
        private_key=official.private_key_from_jwk(key, d_field="d"),
        key_id=key["kid"],
        alg=algorithm,
        cover_content_digest=True,
        signing_profile_version=release,
    ).as_dict()
    message = message_of(**request, headers=headers)
    assert await outcome(verifier(release, [buyer]), message) == "signer:acme"

    options = official.VerifyOptions(
        now=time.time(),
        capability=official.VerifierCapability(covers_content_digest="required"),
        operation="create_media_buy",
        jwks_resolver=official.StaticJwksResolver(buyer),
        signing_profile_version=release,
    )
    ours = sign_request(**request, headers={}, key=key, release=release)
    signer = official.verify_request_signature(**request, headers=ours, options=options)
    assert signer.key_id == key["kid"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"method": "PUT"}, "invalid"),
        ({"url": "https://other.test/mcp"}, "invalid"),
        ({"url": "http://seller.test/mcp"}, "invalid"),
        ({"url": f"{URL}?x=1"}, "invalid"),
        ({"url": "https://seller.test../mcp"}, "request_target_uri_malformed"),
        ({"url": "HTTPS://Seller.test.:443/a/../%6Dcp"}, "signer:acme"),
        ({"body": b'{"budget":900}'}, "digest_mismatch"),
        ({"body": b""}, "digest_mismatch"),
    ],
)
async def test_a_signature_holds_for_its_own_request_only(verifier, change, expected):
    assert await outcome(verifier(), signed()._replace(**change)) == expected


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        (b"signature", "sig1", "sig2", "header_malformed"),
        (b"signature", "==:", ":", "header_malformed"),
        (b"signature", ":.*:", "::", "invalid"),
        (b"signature", "^", "other=:AAAA:, flag, ", "signer:acme"),
        (b"signature-input", "^", 'other=("a";x=1 b);y, ', "signer:acme"),
        (b"signature-input", '" "', '"   "', "signer:acme"),
        (b"signature-input", "$", ",", "header_malformed"),
        (b"signature-input", "$", ';tag="adcp/request-signing/v1"', "header_malformed"),
        (b"signature-input", "$", ";extra=1", "invalid"),
        (b"signature-input", r"\(", '("@method" ', "header_malformed"),
        (b"signature-input", r"\(", '("x-absent" ', "invalid"),
        (b"signature-input", "created=", "created=x", "header_malformed"),
        (b"signature-input", 'nonce="[^"]', 'nonce="', "header_malformed"),
        (b"signature-input", '";keyid', '==";keyid', "header_malformed"),
        (b"signature-input", ';alg="ed25519"', "", "params_incomplete"),
        (b"signature-input", "ed25519", "hmac-sha256", "alg_not_allowed"),
        (b"signature-input", "ed25519", "ecdsa-p256-sha256", "key_purpose_invalid"),
        (b"signature-input", "acme-1", "acme-2", "key_unknown"),
        (b"signature-input", ' "content-type"', "", "components_incomplete"),
        (b"content-type", "$", ", text/plain", "header_malformed"),
        (b"content-type", "$", '; x="a,b"', "invalid"),
    ],
)
async def test_each_fault_in_the_headers_has_its_code(verifier, name, old, new, expected):
    assert await outcome(verifier(), edited(signed(), name, old, new)) == expected


async def test_a_webhooks_signature_is_not_a_requests(verifier):
    assert await outcome(verifier("3.1"), signed(tag=WEBHOOK_TAG)) == "tag_invalid"


@pytest.mark.parametrize(
    ("age", "valid"), [(-61, False), (-60, True), (0, True), (360, True), (361, False)]
)
async def test_the_window_allows_a_minute_of_skew(verifier, monkeypatch, age, valid):
    message = signed(created=1_800_000_000)
    Clock(monkeypatch, stopped_at=1_800_000_000 + age)
    assert await outcome(verifier(), message) == ("signer:acme" if valid else "window_invalid")


async def test_base64url_is_for_endpoints_before_3_2_and_alphabets_never_mix(verifier):
    assert await outcome(verifier("3.2"), signed(release="3.1")) == "header_malformed"
    assert await outcome(verifier("3.1"), signed(release="3.1")) == "signer:acme"
    assert await outcome(verifier("3.1"), signed(release="3.2")) == "signer:acme"
    mixed = edited(signed(release="3.1"), b"signature", ":..", ":+_")
    assert await outcome(verifier("3.1"), mixed) == "header_malformed"


@pytest.mark.parametrize(
    ("policy", "covered", "uncovered"),
    [
        ("required", "signer:acme", "components_incomplete"),
        ("either", "signer:acme", "signer:acme"),
        ("forbidden", "components_unexpected", "signer:acme"),
    ],
)
async def test_the_digest_policy_is_enforced(verifier, policy, covered, uncovered):
    legacy = verifier("3.1", signing_content_digest=policy)
    assert await outcome(legacy, signed()) == covered
    assert await outcome(legacy, signed(cover_body=False)) == uncovered


async def test_an_agent_that_serves_3_2_cannot_waive_the_digest(verifier):
    with pytest.raises(ConfigError, match="forbids"):
        verifier("3.2", signing_content_digest="either")


@pytest.mark.parametrize("body", [b'{"a":1,"a":2}', b'[{"x":{"a":1,"\\u0061":2}}]', b"[" * 99_999])
async def test_an_ambiguous_body_is_refused_and_its_nonce_is_spent(verifier, body):
    message = signed(body)
    assert await outcome(verifier(), message) == "request_body_malformed"
    assert await outcome(verifier(), message) == "replayed"


async def test_a_long_number_does_not_hide_a_repeated_name(verifier):
    body = b'{"n":%b,"n":1}' % (b"9" * 5000)
    assert await outcome(verifier(), signed(body)) == "request_body_malformed"


async def test_of_many_copies_sent_to_two_workers_one_is_accepted(store_url):
    stores = [open_store(store_url), open_store(store_url)]
    workers = [Verifier(SigningOptions(signing_buyers=[ACME]), store, "3.2") for store in stores]
    message = signed()
    results = await asyncio.gather(*[outcome(worker, message) for worker in workers * 5])
    for store in stores:
        await store.close()
    assert sorted(results) == ["replayed"] * 9 + ["signer:acme"]


async def test_only_the_keys_holder_can_use_up_its_nonces(verifier):
    other_key, other = new_buyer("other")
    one, two = (verifier(buyers=[ACME, other], signing_max_nonces=2) for _ in "12")
    first = signed()
    forged = first._replace(method="PUT")
    assert [await outcome(one, forged) for _ in "123"] == ["invalid"] * 3
    assert [await outcome(one, m) for m in (first, first, signed())] == [
        *("signer:acme", "replayed", "signer:acme")
    ]
    assert await outcome(one, forged) == "rate_abuse"  # before any cryptography
    assert await outcome(two, signed()) == "rate_abuse"
    assert await outcome(one, signed(key=other_key)) == "signer:other"


async def test_a_revoked_key_or_one_for_another_purpose_is_refused(verifier):
    assert await outcome(verifier(signing_revoked_keys="acme-1"), signed()) == "key_revoked"
    for flaw in ({"adcp_use": "webhook-signing"}, {"use": "enc"}, {"key_ops": "verify"}):
        buyer = ACME | {"keys": [public_jwk(KEY) | flaw]}
        assert await outcome(verifier(buyers=[buyer]), signed()) == "key_purpose_invalid"


async def test_two_buyers_may_choose_the_same_key_id(verifier):
    other_key, other = new_buyer("other", kid=KEY["kid"])
    both, nonce = verifier(buyers=[ACME, other]), "n" * 22
    assert await outcome(both, signed(nonce=nonce)) == "signer:acme"
    assert await outcome(both, signed(nonce=nonce, key=other_key)) == "signer:other"
    assert await outcome(both, signed(key=generate_key(KEY["kid"]))) == "invalid"


@given(st.integers(0, 230), st.integers(0, 3), st.text('a1*"\\;=,() :?.-é', max_size=3))
def test_a_signature_input_is_read_as_a_general_parser_reads_it(start, cut, inserted):
    fields = signed(created=1_800_000_000, nonce="n" * 22).fields
    good = fields[b"signature-input"]
    text = good[:start] + inserted.encode() + good[start + cut :]
    try:
        ours = parse_signature(fields | {b"signature-input": text}, legacy=False)
    except SignatureError:
        return
    general = http_sfv.Dictionary()
    general.parse(text.strip())
    assert list(ours.components) == [item.value for item in general["sig1"]]
    for name in ("created", "expires", "nonce", "keyid", "alg", "tag"):
        assert getattr(ours, name) == general["sig1"].params[name]


@pytest.mark.parametrize("unit", ['"a" ', ";a=1", '"\\\\', "a,", " ", "(", "1"])
def test_a_long_or_repetitive_header_is_refused(unit):
    for length in (8000, 100_000):
        fields = {b"signature-input": b"sig1=(" + (unit * (length // len(unit))).encode() + b"!"}
        with pytest.raises(SignatureError, match="header_malformed"):
            parse_signature(fields, legacy=True)


@pytest.mark.parametrize("algorithm", ["ed25519", "ecdsa-p256-sha256"])
def test_a_private_key_is_read_from_a_jwk_or_a_pem(algorithm):
    import jwt
    from cryptography.hazmat.primitives import serialization as pem

    jwk = generate_key("k", algorithm)
    form = pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    text = jwt.PyJWK(jwk).key.private_bytes(*form).decode().replace("\n", "\r\n")
    for key in (read_private_key(text, "k"), read_private_key(json.dumps(jwk))):
        assert Key(public_jwk(jwk)).verifies(b"text", key.sign(b"text"))
    for bad, problem in ((text, "kid"), (json.dumps(public_jwk(jwk)), "public"), ("[]", "JWK")):
        with pytest.raises(ValueError, match=problem):
            read_private_key(bad)
