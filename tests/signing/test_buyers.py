"""Keys from configuration, and from a buyer's own JWKS and revocation list."""

import asyncio
import json
import time
from datetime import UTC, datetime

import httpx2
import jwt
import pytest

from adcp_http.outbound.client import OutboundClient
from adcp_http.settings import ConfigError
from adcp_http.signing import generate_key, public_jwk, sign_request
from adcp_http.signing.buyers import Buyers
from adcp_http.signing.options import SigningOptions
from adcp_http.signing.verifier import Verifier
from adcp_http.store import open_store
from tests.support.clock import Clock
from tests.support.signing import message_of, new_buyer, outcome

KEY, ACME = new_buyer("acme")
NEW_KEY = generate_key("acme-2")
JWKS, LIST = "https://acme.test/jwks", "https://acme.test/revoked"


class Web(httpx2.AsyncBaseTransport):
    """Stands in for DNS and for the buyers' sites."""

    def __init__(self):
        self.pages, self.fetches, self.address = {}, 0, "93.184.215.14"
        self.store = open_store("memory://")
        self.open = asyncio.Event()
        self.open.set()

    def know(self, *buyers):
        options = SigningOptions(signing_buyers=buyers)
        client = OutboundClient(options, resolve=self.resolve, transport=self)
        self.verifier = Verifier(options, self.store, "3.2", Buyers(options, client))

    def publish(self, *keys, at=JWKS):
        self.pages[at] = json.dumps({"keys": [public_jwk(key) for key in keys]})

    async def resolve(self, name):
        return [self.address]

    async def handle_async_request(self, request):
        self.fetches += 1
        await self.open.wait()
        page = self.pages.get(
            f"https://{request.headers['host']}{request.extensions['target'].decode()}"
        )
        return httpx2.Response(
            200 if page else 503, stream=httpx2.ByteStream((page or "").encode())
        )

    def call(self, key=KEY):
        url = "https://seller.test/mcp"
        headers = sign_request("POST", url, {}, b"{}", key)
        return outcome(self.verifier, message_of("POST", url, headers, b"{}"))


@pytest.fixture
async def web():
    web = Web()
    web.publish(KEY)
    web.know({"name": "acme", "jwks_uri": JWKS})
    yield web
    await web.store.close()


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


async def test_many_first_calls_share_one_fetch(web):
    assert await asyncio.gather(*[web.call() for _ in range(10)]) == ["signer:acme"] * 10
    assert await web.call() == "signer:acme"
    assert web.fetches == 1


async def test_an_unknown_key_causes_one_refetch_in_thirty_seconds(web, clock):
    await web.call()
    assert [await web.call(NEW_KEY) for _ in "123"] == ["key_unknown"] * 3
    assert web.fetches == 2
    web.publish(KEY, NEW_KEY)
    clock.advance(30)
    assert await web.call(NEW_KEY) == "signer:acme"


async def test_a_key_that_was_withdrawn_stops_working(web, clock):
    await web.call()
    web.publish(NEW_KEY)
    clock.advance(300)
    assert await web.call() == "key_unknown"


async def test_keys_outlast_an_outage_for_half_an_hour(web, clock):
    await web.call()
    web.pages.clear()
    clock.advance(1000)
    assert await web.call() == "signer:acme"
    clock.advance(800)
    assert await web.call() == "jwks_unavailable"
    web.publish(KEY)
    clock.advance(30)
    assert await web.call() == "signer:acme"


async def test_a_slow_refresh_holds_up_only_the_call_that_began_it(web, clock):
    await web.call()
    web.open.clear()
    clock.advance(300)
    first = asyncio.create_task(web.call())
    await asyncio.sleep(0)
    assert await web.call() == "signer:acme"
    assert not first.done()
    web.open.set()
    assert await first == "signer:acme"


@pytest.mark.parametrize("page", ["<html>", "[]", '{"keys": 1}', "[" * 99_999, "0" * 300_000])
async def test_a_page_that_is_no_jwks_counts_as_an_outage(web, page):
    web.pages[JWKS] = page
    assert await web.call() == "jwks_unavailable"


@pytest.mark.parametrize("damage", [{"x": 1}, {"x": "AA"}, {"crv": []}, {"d": KEY["d"]}])
async def test_one_bad_key_does_not_spoil_the_set(web, damage):
    keys = [None, {}, public_jwk(KEY) | damage, public_jwk(NEW_KEY)]
    web.pages[JWKS] = json.dumps({"keys": keys})
    assert await web.call() == "key_purpose_invalid"
    assert await web.call(NEW_KEY) == "signer:acme"


async def test_a_jwks_at_a_private_address_is_not_fetched(web):
    web.address = "10.0.0.1"
    assert (await web.call(), web.fetches) == ("jwks_untrusted", 0)


async def test_a_buyer_cannot_claim_anothers_calls_by_copying_its_public_key(web):
    copier = {"name": "copier", "jwks_uri": "https://copier.test/jwks"}
    web.publish(KEY, at=copier["jwks_uri"])
    web.know(copier, {"name": "acme", "jwks_uri": JWKS})
    assert await web.call() == "key_unknown"
    web.know(copier, ACME)
    assert await web.call() == "signer:acme"


@pytest.mark.parametrize("algorithm", ["ed25519", "ecdsa-p256-sha256"])
async def test_a_configured_key_does_not_hide_a_published_one_with_its_id(web, algorithm):
    own_key, globex = new_buyer("globex", algorithm, kid=KEY["kid"])
    web.publish(KEY)
    web.know(globex, {"name": "acme", "jwks_uri": JWKS})
    assert (await web.call(own_key), web.fetches) == ("signer:globex", 0)
    assert await web.call() == "signer:acme"
    assert await web.call(generate_key(KEY["kid"])) == "invalid"


def revocation_list(*kids, key=NEW_KEY, age=0, typ="adcp-gov-revocation+jws", **fields):
    def instant(seconds):
        return datetime.fromtimestamp(time.time() + seconds - age, UTC).isoformat()

    dates = {"updated": instant(0), "next_update": instant(100)}
    payload = {"issuer": "https://acme.test", "revoked_kids": kids} | dates | fields
    return jwt.encode(payload, jwt.PyJWK(key).key, "EdDSA", {"kid": key["kid"], "typ": typ})


@pytest.fixture
def listing(web):
    web.publish(KEY, NEW_KEY)
    web.know({"name": "acme", "jwks_uri": JWKS, "revocations_uri": LIST})
    return web


async def test_the_list_is_polled_when_it_says_and_a_revocation_is_for_good(listing, clock):
    listing.pages[LIST] = revocation_list()
    assert await listing.call() == "signer:acme"
    clock.advance(101)
    protected, payload, signature = revocation_list("acme-1").split(".")
    seal = {"protected": protected, "signature": signature}
    listing.pages[LIST] = json.dumps({"payload": payload, "signatures": [seal]})
    assert await listing.call() == "key_revoked"
    clock.advance(101)
    listing.pages[LIST] = revocation_list()
    assert await listing.call() == "key_revoked"
    assert await listing.call(NEW_KEY) == "signer:acme"


async def test_calls_stop_when_the_list_is_overdue_by_four_polls(listing, clock):
    listing.pages[LIST] = revocation_list()
    await listing.call()
    del listing.pages[LIST]
    clock.advance(400)
    assert await listing.call() == "signer:acme"
    clock.advance(101)
    assert await listing.call() == "revocation_stale"


@pytest.mark.parametrize(
    "flaw",
    [
        {"key": generate_key("acme-2")},
        {"issuer": "https://other.test"},
        {"typ": "JWT"},
        {"age": 3600},
        {"age": -3600},
        {"next_update": None},
    ],
)
async def test_a_list_that_cannot_be_trusted_counts_as_none(listing, flaw):
    listing.pages[LIST] = revocation_list(**flaw)
    assert await listing.call() == "revocation_stale"


async def test_a_jwks_file_is_found_beside_the_config_file(tmp_path):
    (folder := tmp_path / "etc").mkdir()
    (folder / "acme.json").write_text(json.dumps(ACME), encoding="utf-8-sig")
    (folder / "a.toml").write_text('[[signing.buyers]]\nname = " acme "\njwks_file = "acme.json"')
    [known] = await Buyers(SigningOptions(config_file=folder / "a.toml")).find("acme-1")
    assert (known.auth_info.principal, known.flaw) == ("signer:acme", None)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"BUYERS": [ACME | {"keys": [KEY]}]}, "private part"),
        ({"BUYERS": [ACME | {"keys": [{"kid": "a", "kty": "RSA"}]}]}, "Ed25519 or ES256"),
        ({"BUYERS": [ACME | {"key": KEY}]}, "buyer 1: key: unknown setting"),
        ({"BUYERS": [ACME | {"jwks_uri": JWKS}]}, "exactly one of"),
        ({"BUYERS": [ACME | {"principal": "local"}]}, "no credentials"),
        ({"BUYERS": [ACME | {"signed_only": True}]}, "needs principal"),
        ({"BUYERS": [ACME, ACME]}, "same name"),
        ({"BUYERS": ACME}, "must be a list"),
        ({"BUYERS": [{"name": "a", "jwks_uri": "http://acme.test/"}]}, "https://"),
        ({"BUYERS": [{"name": "a", "jwks_file": "absent.json"}]}, "Cannot read absent.json"),
        ({"REQUIRED_FOR": ["create_media_buy"]}, "no key is known"),
        ({"REVOKED_KEYS": ["acme-1"]}, "no key is known"),
        ({"BUYERS": [ACME], "REQUIRED_FOR": ["tasks/cancel"]}, "not an AdCP operation"),
        ({"BUYERS": [ACME], "METHODS_WARN_FOR": ["create_media_buy"]}, "not a JSON-RPC method"),
    ],
)
def test_a_set_up_that_cannot_work_says_why(monkeypatch, settings, problem):
    for name, value in settings.items():
        monkeypatch.setenv(f"MCP_SIGNING_{name}", json.dumps(value))
    with pytest.raises(ConfigError, match=problem) as error:
        Buyers(SigningOptions())
    assert KEY["d"] not in str(error.value)
