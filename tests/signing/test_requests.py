"""Signed requests through a whole app."""

import json
import ssl

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from adcp_http import HttpTransportOptions, create_app
from adcp_http.settings import ConfigError
from adcp_http.signing import sign_request
from tests.signing.agent import build
from tests.support import rpc, samples
from tests.support.certificates import self_signed
from tests.support.nginx import Nginx
from tests.support.signing import new_buyer
from tests.support.worker import Worker, free_port

ACME_KEY, ACME = new_buyer("acme", principal="acme", scopes=["buy"])
SOLO_KEY, SOLO = new_buyer("solo", "ecdsa-p256-sha256")
STRICT_KEY, STRICT = new_buyer("strict", principal="strict", signed_only=True)
TOKENS = {name: f"token-of-{name}" for name in ("acme", "solo", "strict")}
HOOK = {"url": "https://buyer.test/hook", "operation_id": "op"}
LEGACY = {"authentication": {"schemes": ["Bearer"], "credentials": "c" * 32}}
REQUIRED = "request_signature_required"


def agent():
    return build("memory://")


def options(**changes):
    settings = {
        "signing_buyers": [ACME, SOLO, STRICT],
        "signing_required_for": ["get_products"],
        "signing_warn_for": ["create_media_buy"],
        "signing_methods_required_for": ["tasks/cancel", "CancelTask"],
        "auth_tokens": TOKENS,
        "stateless": True,
    }
    return HttpTransportOptions(**settings | changes)


def products(**changes):
    return rpc.tool_call("get_products", samples.products_request(**changes))


def buy(**changes):
    return rpc.tool_call("create_media_buy", samples.buy_request(**changes))


def request_for(message, key=None, token=None, url="http://localhost/mcp", **how):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    headers = {"Content-Type": "application/json", "Accept": rpc.BOTH}
    if token:
        headers["Authorization"] = f"Bearer {TOKENS[token]}"
    if key:
        headers = sign_request("POST", url, headers, body, key, **how)
    return httpx2.Request("POST", url, headers=headers, content=body)


def poster(app):
    async def post(*args, **kwargs):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
            return await client.send(request_for(*args, **kwargs))

    return post


@pytest.fixture(scope="module")
async def post():
    server = agent()
    yield poster(create_app(server, options()))
    await server.close()


def content(response):
    assert response.status_code == 200, response.text
    return rpc.messages_in(response)[-1]["result"]["structuredContent"]


def caller(response):
    return content(response)["ext"]["caller"]


def challenge(response):
    assert response.status_code == 401, response.text
    header = response.headers["www-authenticate"]
    return header.removeprefix('Signature error="').removesuffix('"')


async def test_a_signature_alone_authenticates_the_keys_owner(post):
    expected = {"principal": "acme", "scopes": ["buy"], "signing_key": "acme-1"}
    assert caller(await post(products(), ACME_KEY)) == expected
    assert caller(await post(products(), ACME_KEY, "acme")) == expected
    assert caller(await post(products(), SOLO_KEY))["principal"] == "signer:solo"


async def test_a_key_and_a_token_are_one_caller_only_where_configured(post):
    message = buy()
    first = content(await post(message, ACME_KEY))["media_buy_id"]
    assert content(await post(message, token="acme"))["media_buy_id"] == first
    by_key = content(await post(message, SOLO_KEY))["media_buy_id"]
    assert content(await post(message, token="solo"))["media_buy_id"] not in (first, by_key)

    for key, token in ((SOLO_KEY, "solo"), (ACME_KEY, "solo")):
        response = await post(buy(), key, token)
        assert (response.status_code, "different callers" in response.text) == (401, True)


async def test_a_token_stands_in_for_a_signature_unless_its_buyer_must_sign(post):
    assert challenge(await post(products())) == REQUIRED
    assert caller(await post(products(), token="acme"))["principal"] == "acme"
    assert challenge(await post(products(), token="strict")) == REQUIRED
    assert caller(await post(products(), STRICT_KEY, "strict"))["principal"] == "strict"


async def test_switching_authentication_off_does_not_waive_signatures():
    server = agent()
    post = poster(create_app(server, options(auth="none", auth_tokens={})))
    assert challenge(await post(products())) == REQUIRED
    assert caller(await post(products(), SOLO_KEY))["principal"] == "signer:solo"
    await server.close()


def over_a2a(method, *parts):
    return rpc.request(method, {"message": {"messageId": "m", "role": "user", "parts": parts}})


SKILL = {"skill": "get_products", "input": samples.products_request()}
PLAIN = json.dumps(products()).encode()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/mcp/", PLAIN),
        ("/%6Dcp?x=1", PLAIN),
        ("/sse/message?sessionId=1", PLAIN),
        ("/mcp/message?sessionId=1", PLAIN),
        ("/mcp", PLAIN.replace(b"get_products", rb"get\u005fproducts").replace(b"s/c", rb"s\/c")),
        ("/mcp", PLAIN.replace(b'"name"', b'"name": "get_adcp_capabilities", "name"')),
        ("/mcp", [rpc.request("ping"), 7, products()]),
        ("/mcp", rpc.notification("tools/call", {"name": "get_products"})),
        ("/mcp", rpc.request("tasks/cancel", {"taskId": "1"})),
        ("/a2a", rpc.request("CancelTask", {"id": "1"})),
        ("/a2a", over_a2a("message/send", {"kind": "data", "data": SKILL})),
        ("/a2a", over_a2a("SendMessage", {"text": "hello"}, {"data": SKILL})),
        ("/a2a", over_a2a("SendStreamingMessage", {"data": {"skill": "x"}}, {"data": SKILL})),
    ],
)
async def test_no_phrasing_dodges_a_required_signature(post, path, message):
    assert challenge(await post(message, url=f"http://localhost{path}")) == REQUIRED


@pytest.mark.parametrize(
    "body",
    [
        b"\xef\xbb\xbf" + PLAIN,
        PLAIN.decode().encode("utf-16"),
        PLAIN + b"x",
        PLAIN.replace(b'"name"', b'"name": "get_products", "name": "x", "other"'),
        PLAIN.replace(b"get_products", b"Get_Products "),
        PLAIN.replace(b'"get_products"', b'["get_products"]'),
        b"[" * 99_999,
    ],
    ids=range(7),
)
async def test_a_body_in_which_no_operation_is_found_runs_none(post, body):
    assert 400 <= (await post(body)).status_code < 500


async def test_an_operation_and_a_method_never_match_each_others_lists(post):
    for message in (rpc.tool_call("tasks/cancel"), rpc.request("get_products")):
        assert "www-authenticate" not in (await post(message, token="strict")).headers


async def test_a_bad_signature_is_not_ignored_beside_a_good_token(post):
    for message in (products(), rpc.request("tools/list"), [buy(), rpc.request("ping")]):
        response = await post(message, ACME_KEY, "acme", created=1)
        assert challenge(response) == "request_signature_window_invalid"
        assert response.json()["error"]["data"]["adcp_error"]["code"].startswith("AUTH_")


async def test_an_operation_on_trial_goes_on_under_its_token_and_is_logged(post, caplog):
    message = buy()
    booked = content(await post(message, token="solo"))["media_buy_id"]
    assert "create_media_buy came unsigned from 'solo'" in caplog.text
    assert content(await post(message, ACME_KEY, "solo", created=1))["media_buy_id"] == booked
    assert "request_signature_window_invalid" in caplog.text

    assert challenge(await post(buy(), ACME_KEY, created=1)) == "request_signature_window_invalid"
    malformed = await post(buy(), ACME_KEY, "acme", nonce="short")
    assert challenge(malformed) == "request_signature_header_malformed"


@pytest.mark.parametrize(
    "message",
    [
        buy(push_notification_config=HOOK | LEGACY),
        json.dumps(buy(push_notification_config=HOOK | LEGACY))
        .replace("authentication", r"\u0061uthentication")
        .encode(),
        rpc.tool_call("sync_accounts", {"accounts": [{"notification_configs": [HOOK | LEGACY]}]}),
        rpc.request("message/send", {"configuration": {"pushNotificationConfig": HOOK | LEGACY}}),
        rpc.request("CreateTaskPushNotificationConfig", HOOK | LEGACY),
        buy(push_notification_config=json.dumps(HOOK | LEGACY)),
        buy(push_notification_config=json.dumps(HOOK | LEGACY).replace("auth", r"\u0061uth")),
        rpc.tool_call("get_products", json.dumps({"push_notification_config": HOOK | LEGACY})),
    ],
    ids=range(8),
)
async def test_webhook_credentials_are_taken_only_from_a_well_signed_request(post, message):
    assert challenge(await post(message, token="acme")) == REQUIRED
    assert (await post(message, ACME_KEY, "acme", created=1)).status_code == 401
    assert (await post(message, ACME_KEY, "acme")).status_code != 401


async def test_a_webhook_without_credentials_needs_no_signature(post):
    assert "media_buy_id" in content(await post(buy(push_notification_config=HOOK), token="acme"))


@pytest.mark.parametrize(
    ("release", "methods"),
    [("3.0", None), ("3.1", ["tasks/cancel"]), ("3.2", ["CancelTask", "tasks/cancel"])],
)
async def test_capabilities_show_the_rules_in_each_releases_terms(post, release, methods):
    message = rpc.tool_call("get_adcp_capabilities", {"adcp_version": release})
    declared = content(await post(message))["request_signing"]
    assert declared["covers_content_digest"] == "required"
    assert declared["required_for"] == ["get_products"]
    assert declared["warn_for"] == ["create_media_buy"]
    assert {"get_products", "create_media_buy"} <= {*declared["supported_for"]}
    assert declared.get("protocol_methods_required_for") == methods


async def test_a_misspelt_operation_stops_start_up():
    with pytest.raises(ConfigError, match="did you mean create_media_buy"):
        create_app(agent(), options(signing_required_for="create_mediabuy"))


async def test_a_method_that_needs_a_signature_needs_it_in_both_versions_of_a2a():
    with pytest.raises(ConfigError, match="also calls CancelTask"):
        create_app(agent(), options(signing_methods_required_for="tasks/cancel"))


async def test_public_documents_ignore_a_strangers_signature(post):
    response = await post(b"", ACME_KEY, url="http://localhost/.well-known/jwks.json", tag="bot")
    assert response.status_code == 405


@pytest.mark.parametrize(
    ("method", "part"), [("SendMessage", {}), ("message/send", {"kind": "data"})]
)
async def test_a_signature_authenticates_over_a2a(post, method, part):
    message = over_a2a(method, part | {"data": SKILL})
    response = await post(message, SOLO_KEY, url="http://localhost/a2a")
    assert '"principal":"signer:solo"' in response.text


async def test_the_signed_url_includes_the_prefix_of_a_mount():
    server = agent()
    post = poster(Starlette(routes=[Mount("/ads é", create_app(server, options()))]))
    url = "http://localhost/ads%20%C3%A9/mcp?b=%2f&a=1"
    assert caller(await post(products(), ACME_KEY, url=url))["principal"] == "acme"
    await server.close()


def worker(folder, *flags, **variables):
    return Worker(
        folder,
        flags=flags,
        MCP_SERVER="tests.signing.agent:server",
        MCP_SIGNING_BUYERS=json.dumps([ACME]),
        **{"MCP_STATELESS": "true"} | variables,
    )


@pytest.mark.slow
def test_a_request_replayed_to_a_second_worker_is_refused(tmp_path):
    with worker(tmp_path) as one, worker(tmp_path) as other, httpx2.Client() as client:

        def send(request, to):
            return client.post(f"{to.url}/mcp", headers=request.headers, content=request.content)

        request, fresh = (request_for(products(), ACME_KEY) for _ in "12")
        assert caller(send(request, one))["principal"] == "acme"
        assert challenge(send(request, other)) == "request_signature_replayed"
        assert caller(send(fresh, other))["principal"] == "acme"
        one.kill()
        one.start()
        assert challenge(send(request, one)) == "request_signature_replayed"


def test_a_request_verifies_through_nginx_with_tls_only_if_the_proxy_is_trusted(tmp_path):
    pem, port = self_signed("localhost", tmp_path / "pem"), free_port()
    with (
        worker(tmp_path, "--root-path", "/ads", MCP_TRUST_PROXY="loopback") as trusting,
        worker(tmp_path) as wary,
    ):
        site = f"""server {{
            listen 127.0.0.1:{port} ssl;
            ssl_certificate {pem};
            ssl_certificate_key {pem};
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-For $remote_addr;
            proxy_set_header X-Forwarded-Proto $scheme;
            location /ads/ {{ proxy_pass {trusting.url}/; }}
            location / {{ proxy_pass {wary.url}; }}
        }}"""
        tls = ssl.create_default_context(cafile=pem)
        with Nginx(tmp_path, http=site, port=port), httpx2.Client(verify=tls) as client:

            def send(path):
                url = f"https://localhost:{port}{path}"
                return client.send(request_for(products(), ACME_KEY, url=url))

            assert caller(send("/ads/mcp?x=%2f"))["principal"] == "acme"
            assert challenge(send("/mcp")) == "request_signature_invalid"


@pytest.mark.slow
@pytest.mark.parametrize(("protocol", "path"), [("mcp", "/mcp"), ("a2a", "")])
async def test_the_official_client_signs_what_capabilities_ask_for(tmp_path, protocol, path):
    from adcp import ADCPClient, AgentConfig, GetProductsRequest
    from adcp.signing import SigningConfig, private_key_from_jwk

    signing = SigningConfig(private_key_from_jwk(ACME_KEY, d_field="d"), ACME_KEY["kid"])
    with worker(tmp_path, MCP_STATELESS="false") as seller:
        config = AgentConfig(id="seller", agent_uri=seller.url + path, protocol=protocol)
        async with ADCPClient(config, signing=signing) as client:
            for _ in "12":
                result = await client.get_products(GetProductsRequest(**samples.products_request()))
                assert result.data.ext.caller["principal"] == "acme"
