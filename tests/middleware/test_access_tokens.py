import asyncio
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given
from hypothesis import strategies as st
from jwt.utils import base64url_encode
from starlette.applications import Starlette
from starlette.routing import Mount

from adcp_http.middleware.auth import access_tokens, issuer_keys
from tests.support.issuer import Issuer
from tests.support.stack import BEARER, call, make_stack
from tests.support.worker import free_port

AUDIENCE = "https://seller.localhost/mcp"
METADATA = "/.well-known/oauth-protected-resource"


@pytest.fixture
def issuer(monkeypatch):
    monkeypatch.setattr(issuer_keys, "PAUSE_SECONDS", 0)
    with Issuer() as running:
        yield running


def edge_for(issuer, **settings):
    return make_stack(jwt_issuer=issuer.url, jwt_audience=AUDIENCE, **settings)


def send(stack, token):
    return call(stack, "/private", {"authorization": f"Bearer {token}"})


def unsigned(header, claims):
    return ".".join(
        base64url_encode(json.dumps(part).encode()).decode() for part in (header, claims, 0)
    )


async def test_the_principal_is_issuer_and_subject_and_keys_are_fetched_once(issuer):
    stack = edge_for(issuer)
    tokens = [issuer.token(aud=["x", AUDIENCE], sub=sub, client_id="same") for sub in ("acme", "b")]
    replies = await asyncio.gather(*(send(stack, token) for token in tokens * 5))
    assert {reply["principal"] for reply in replies} == {
        f"jwt:{issuer.url}#{s}" for s in ("acme", "b")
    }
    assert (await call(stack, headers=BEARER))["principal"] == "acme"
    assert issuer.requests.count("/keys") == 1


async def test_configuration_can_join_a_subject_to_a_token(issuer):
    stack = edge_for(issuer, jwt_principals={"buyer-1": "acme"})
    assert (await send(stack, issuer.token(aud=AUDIENCE)))["principal"] == "acme"


async def test_each_default_algorithm(issuer):
    stack, rsa_key = edge_for(issuer), rsa.generate_private_key(65537, 2048)
    for key, algorithm, status in [
        (rsa_key, "RS256", 200),
        (rsa_key, "PS256", 200),
        (ed25519.Ed25519PrivateKey.generate(), "EdDSA", 200),
        (rsa_key, "RS512", 401),
    ]:
        issuer.add_key(key, algorithm)
        assert (await send(stack, issuer.token(aud=AUDIENCE))).status == status, algorithm


@pytest.mark.parametrize(
    ("claims", "problem"),
    [
        ({"exp": 1}, "expired"),
        ({"exp": None}, "no exp"),
        ({"exp": "soon"}, "malformed"),
        ({"exp": float("inf")}, "malformed"),
        ({"nbf": 2**40}, "not valid yet"),
        ({"aud": "https://other.invalid"}, "another audience"),
        ({"aud": None}, "no aud"),
        ({"iss": "https://other.invalid"}, "not from"),
        ({"sub": None}, "no sub"),
        ({"sub": ""}, "sub claim"),
        ({"sub": "a\nb"}, "sub claim"),
        ({"sub": 7}, "malformed"),
    ],
)
async def test_bad_claims(issuer, claims, problem):
    reply = await send(edge_for(issuer), issuer.token(**{"aud": AUDIENCE} | claims))
    assert (reply.status, reply["reason"]) == (401, "auth_invalid")
    assert problem in reply["message"]


async def test_forged_signatures(issuer):
    stack, claims, header = edge_for(issuer), issuer.claims(aud=AUDIENCE), {"kid": issuer.key_id}
    stranger = ec.generate_private_key(ec.SECP256R1())
    for token in (
        jwt.encode(claims, None, "none", header),
        jwt.encode(claims, "k" * 32, "HS256", header),
        jwt.encode(claims, stranger, "ES256", header),
        jwt.encode(claims, stranger, "ES256"),
        jwt.encode(claims, stranger, "ES256", {"jku": f"{issuer.url}/chosen", "kid": "x"}),
        unsigned({"alg": "RS256", **header}, claims),
    ):
        assert (await send(stack, token)).status == 401
    assert "/chosen" not in issuer.requests


any_json = st.recursive(st.none() | st.integers() | st.text(), st.lists, max_leaves=3)


@pytest.fixture(scope="module")
def lasting():
    with Issuer() as issuer:
        yield issuer, edge_for(issuer)


@given(st.dictionaries(st.sampled_from(["alg", "crit", "b64", "typ"]), any_json), any_json)
async def test_any_unsigned_token_is_a_401(lasting, header, expiry):
    issuer, stack = lasting
    token = unsigned({"alg": "ES256", "kid": issuer.key_id} | header, issuer.claims(exp=expiry))
    assert (await send(stack, token)).status == 401


@pytest.mark.parametrize(
    ("claims", "status"),
    [({"scope": "a b c"}, 200), ({"scp": ["b", "a"]}, 200), ({"scope": "a"}, 403), ({}, 403)],
)
async def test_scopes(issuer, claims, status):
    reply = await send(
        edge_for(issuer, required_scopes="a,b"), issuer.token(aud=AUDIENCE, **claims)
    )
    assert reply.status == status
    if status == 403:
        assert 'error="insufficient_scope", scope="a b"' in reply.headers["www-authenticate"]


async def test_clients_are_told_other_scopes_than_tokens_carry(issuer):
    stack = edge_for(issuer, required_scopes="adcp", advertised_scopes="api://app/adcp")
    assert (await call(stack, METADATA, method="GET"))["scopes_supported"] == ["api://app/adcp"]
    for refused in (await call(stack, "/private"), await send(stack, issuer.token(aud=AUDIENCE))):
        assert 'scope="api://app/adcp"' in refused.headers["www-authenticate"]
    assert (await send(stack, issuer.token(aud=AUDIENCE, scp="adcp"))).status == 200


@pytest.mark.parametrize(
    ("name", "claims"),
    [
        ("roles", {"roles": ["adcp"]}),
        ("realm_access.roles", {"realm_access": {"roles": ["adcp"]}}),
        ("https://example.com/roles", {"https://example.com/roles": "other adcp"}),
    ],
)
async def test_scopes_in_another_claim_count_once_it_is_named(issuer, name, claims):
    token = issuer.token(aud=AUDIENCE, scp="other", **claims)
    assert (await send(edge_for(issuer, required_scopes="adcp"), token)).status == 403
    stack = edge_for(issuer, required_scopes="adcp other", jwt_scope_claims=["scp", name])
    assert (await send(stack, token)).status == 200


@pytest.mark.parametrize(
    ("claims", "status"),
    [
        ({"client_id": "ours", "token_use": "access"}, 200),
        ({"azp": "ours", "aud": AUDIENCE}, 200),
        ({"client_id": "other", "token_use": "access"}, 401),
        ({"client_id": "other", "aud": AUDIENCE}, 401),
        ({"client_id": "ours", "aud": "https://other.invalid"}, 401),
        ({"client_id": ["ours"]}, 401),
        ({"aud": AUDIENCE}, 401),
        ({}, 401),
    ],
)
async def test_tokens_of_a_named_client(issuer, claims, status):
    stack = edge_for(issuer, jwt_client_ids="ours")
    assert (await send(stack, issuer.token(**claims))).status == status


@pytest.mark.parametrize(
    ("claims", "is_access_token"),
    [
        ({"token_use": "id"}, False),
        ({"typ": "ID", "azp": AUDIENCE}, False),
        ({"typ": "Refresh", "scope": "adcp"}, False),
        ({"at_hash": "x", "azp": "other"}, False),
        ({"nonce": "x"}, False),
        ({"sid": "x"}, False),
        ({"preferred_username": "x", "roles": ["adcp"]}, False),
        ({"azp": AUDIENCE, "email_verified": True}, False),
        ({"events": {}}, False),
        ({"token_use": "access", "auth_time": 1}, True),
        ({"typ": "Bearer", "nonce": "x", "sid": "x"}, True),
        ({"scp": "adcp", "nonce": "x"}, True),
        ({"azp": "other", "email_verified": True}, True),
    ],
)
async def test_an_id_token_is_no_access_token(issuer, claims, is_access_token):
    reply = await send(edge_for(issuer), issuer.token(aud=AUDIENCE, **claims))
    assert reply.status == (200 if is_access_token else 401)
    assert is_access_token or "ID token" in reply["message"]


async def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(issuer):
    stack, old_key, old = edge_for(issuer), issuer.key_id, issuer.token(aud=AUDIENCE)
    assert (await send(stack, old)).status == 200
    issuer.add_key()
    del issuer.keys[old_key]
    assert (await send(stack, issuer.token(aud=AUDIENCE))).status == 200
    assert (await send(stack, old)).status == 401


@pytest.mark.slow
async def test_a_remembered_token_still_expires(issuer):
    stack, expiry = edge_for(issuer, jwt_leeway_seconds=0), int(time.time()) + 3
    token = issuer.token(aud=AUDIENCE, exp=expiry)
    assert (await send(stack, token)).status == 200 or time.time() >= expiry
    await asyncio.sleep(expiry - time.time() + 0.05)
    assert "expired" in (await send(stack, token))["message"]


async def test_only_so_many_tokens_are_remembered(issuer, monkeypatch):
    monkeypatch.setattr(access_tokens, "REMEMBERED_TOKENS", 2)
    stack, tokens = edge_for(issuer), [issuer.token(aud=AUDIENCE, sub=sub) for sub in "abc"]
    for token in tokens:
        await send(stack, token)
    checked, decode = [], jwt.decode
    monkeypatch.setattr(jwt, "decode", lambda t, *a, **k: checked.append(t) or decode(t, *a, **k))
    assert [(await send(stack, token)).status for token in reversed(tokens)] == [200] * 3
    assert checked == [tokens[0].encode()]


async def test_made_up_key_ids_share_a_fetch(issuer):
    stack = edge_for(issuer)
    tokens = [unsigned({"alg": "ES256", "kid": str(n)}, issuer.claims()) for n in range(50)]
    replies = await asyncio.gather(*(send(stack, token) for token in tokens))
    assert {reply.status for reply in replies} == {401}
    assert issuer.requests.count("/keys") == 1


async def test_with_the_key_source_down_the_answer_is_503(issuer, monkeypatch):
    stack, token = edge_for(issuer), issuer.token(aud=AUDIENCE)
    issuer.down = True
    reply = await send(stack, token)
    assert (reply.status, reply["reason"], reply.headers["retry-after"]) == (
        503,
        "unavailable",
        "5",
    )
    assert (await call(stack, "/private", BEARER)).status == 200
    issuer.down = False
    assert (await send(stack, token)).status == 200
    issuer.down = True
    assert (await send(stack, token)).status == 200, "the keys in hand are still fresh"
    monkeypatch.setattr(issuer_keys, "KEEP_SECONDS", 0)
    assert (await send(stack, token)).status == 503


async def test_a_key_source_that_refuses_or_talks_nonsense(issuer):
    for url in (f"http://127.0.0.1:{free_port()}/keys", issuer.url + issuer.metadata_path):
        reply = await send(edge_for(issuer, jwt_jwks_url=url), issuer.token(aud=AUDIENCE))
        assert reply.status == 503


async def test_keys_are_found_through_openid_metadata_too():
    with Issuer("/.well-known/openid-configuration") as issuer:
        assert (await send(edge_for(issuer), issuer.token(aud=AUDIENCE))).status == 200


async def test_metadata_that_names_another_issuer_is_not_used(issuer, caplog):
    stack = make_stack(jwt_issuer=issuer.url + "/", jwt_audience=AUDIENCE)
    assert (await send(stack, issuer.token(aud=AUDIENCE, iss=issuer.url + "/"))).status == 503
    assert "names the issuer" in caplog.text


@pytest.mark.parametrize("prefix", ["", "/agents/one"])
async def test_the_challenge_points_to_metadata_with_the_public_address(issuer, prefix):
    stack = edge_for(issuer, trust_proxy="loopback", required_scopes="buy")
    app = Starlette(routes=[Mount(prefix, stack)])
    proxy = {"x-forwarded-proto": "https", "x-forwarded-host": "seller.localhost"}
    base = f"https://seller.localhost{prefix}"
    challenge = (await call(app, f"{prefix}/private", proxy)).headers["www-authenticate"]
    assert challenge == (
        f'Bearer realm="{base}/mcp", scope="buy", resource_metadata="{base}{METADATA}/mcp"'
    )
    for suffix, resource in [("/mcp", "/mcp"), ("", "/mcp"), ("/a2a", "/a2a")]:
        reply = await call(app, prefix + METADATA + suffix, proxy, method="GET")
        assert json.loads(reply.body) == {
            "resource": base + resource,
            "authorization_servers": [issuer.url],
            "bearer_methods_supported": ["header"],
            "scopes_supported": ["buy"],
        }
    assert (await call(app, prefix + METADATA, proxy)).status == 405


async def test_the_challenge_can_point_elsewhere():
    reply = await call(make_stack(resource_metadata_url="https://a.localhost/doc"), "/private")
    assert reply.headers["www-authenticate"].endswith('resource_metadata="https://a.localhost/doc"')
