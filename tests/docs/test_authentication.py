import re
from pathlib import Path

import pytest

from adcp_http.applications import build_stack
from adcp_http.middleware.options import SecurityOptions
from adcp_http.store import open_store
from tests.support.docs import examples
from tests.support.issuer import Issuer
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import products_request
from tests.support.stack import call, describe, render_refusal

PAGE = "docs/authentication.md"
TOKENS, SCOPES, OAUTH, JOINED, ENTRA, COGNITO = examples(PAGE, "toml")


def configured_stack():
    return build_stack(
        describe, SecurityOptions(), store=open_store("memory://"), render_refusal=render_refusal
    )


@pytest.mark.parametrize("source", ["environment", "file"])
async def test_each_way_to_send_a_static_token(source, monkeypatch):
    if source == "file":
        Path("config.toml").write_text(TOKENS)
    else:
        monkeypatch.setenv(*examples(PAGE, "ini")[0].strip().split("="))
    for line in examples(PAGE, "http")[0].splitlines():
        name, value = line.split(": ")
        assert (await call(configured_stack(), headers={name.lower(): value}))[
            "principal"
        ] == "acme"


def test_a_token_is_given_scopes():
    Path("config.toml").write_text(TOKENS + SCOPES)
    assert SecurityOptions().auth_token_scopes == {"globex": ("read", "report")}


@pytest.mark.parametrize("joined", [False, True])
async def test_oauth(joined):
    with Issuer() as issuer:
        settings = OAUTH.replace("https://login.example.com", issuer.url)
        Path("config.toml").write_text(settings + (JOINED if joined else ""))
        token = issuer.token(aud="https://ads.example.com/mcp", scope="adcp")
        reply = await call(configured_stack(), headers={"authorization": f"Bearer {token}"})
    assert reply["principal"] == ("acme" if joined else f"jwt:{issuer.url}#buyer-1")


@pytest.mark.parametrize(
    ("settings", "claims"),
    [
        (ENTRA, {"aud": "APP-ID", "azp": "buyer", "scp": "adcp"}),
        (ENTRA, {"aud": "APP-ID", "azp": "buyer", "roles": ["adcp"]}),
        (COGNITO, {"client_id": "CLIENT-ID", "token_use": "access"}),
    ],
)
async def test_providers(settings, claims):
    with Issuer() as issuer:
        Path("config.toml").write_text(re.sub('https://[^"]+', issuer.url, settings))
        token = issuer.token(**claims)
        reply = await call(configured_stack(), headers={"authorization": f"Bearer {token}"})
    assert reply["principal"] == f"jwt:{issuer.url}#buyer-1"


async def test_the_callback():
    example = {}
    exec(examples(PAGE, "python")[0], example)
    async with Rpc(app=example["app"]) as rpc:
        found = await rpc.call(
            "get_products", products_request(), headers={"x-api-key": "demo-key"}
        )
        refused = await rpc.post(
            tool_call("get_products", products_request()), headers={"x-api-key": "no"}
        )
    await example["server"].close()
    assert (found["ext"], refused.status_code) == ({"for": "partner:initech"}, 401)
