"""An agent behind a gateway that takes the start of the path off."""

import json

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount

from adcp_http.signing import sign_request
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import products_request
from tests.support.signing import new_buyer
from tests.support.stack import call
from tests.transports.mcp.agent import ALICE
from tests.transports.mcp.serving import app_of, legacy_stream, serving

METADATA = "/.well-known/oauth-protected-resource"
KEY, BUYER = new_buyer("acme")


@pytest.mark.parametrize(
    ("base", "mount", "received"),
    [("/sales", "", ""), ("/sales", "", "/sales"), ("/sales", "/eu", "/eu"), ("/mcp", "", "")],
)
async def test_every_address_has_the_base_path(base, mount, received):
    oauth = {"jwt_issuer": "http://127.0.0.1:1", "jwt_audience": "agent"}
    agent = app_of(base_path=base, signing_buyers=[BUYER], stateless=True, **oauth)
    agent.add_route("/mine", lambda r: PlainTextResponse(str(r.url_for("mine"))), name="mine")
    app = Starlette(routes=[Mount(mount, agent, name="agent")]) if mount else agent
    public = f"https://localhost{base}{mount}"

    def send(path, headers=(), body=b""):
        how = {"method": "POST" if body else "GET", "raw_path": f"{received}{path}".encode()}
        return call(app, received + path, headers, scheme="https", chunks=[body], **how)

    def post(message, signed_for=None):
        headers, body = {"content-type": "application/json"}, json.dumps(message).encode()
        if signed_for:
            headers = sign_request("POST", signed_for, headers, body, KEY)
        return send("/mcp", {name.lower(): value for name, value in headers.items()}, body)

    search = tool_call("get_products", products_request())
    assert f'"{public}{METADATA}/mcp"' in (await post(search)).headers["www-authenticate"]
    for path in ("/mcp", f"{base}{mount}/mcp"):
        assert (await send(METADATA + path))["resource"] == f"{public}/mcp"
    assert (await send("/.well-known/agent-card.json"))["url"] == f"{public}/a2a"
    assert (
        f'"{public}/.well-known/jwks.json"' in (await send("/.well-known/brand.json")).body.decode()
    )
    declared = (await post(tool_call("get_adcp_capabilities")))["result"]["structuredContent"]
    assert declared["identity"]["brand_json_url"] == f"{public}/.well-known/brand.json"
    assert (await post(search, f"{public}/mcp")).status == 200
    assert (await post(search, "https://localhost/mcp")).status == 401
    if not mount:
        mine = await send("/mine", {"authorization": f"Bearer {ALICE}"})
        assert mine.body.decode() == f"{public}/mine"
    await agent.close()


async def test_the_legacy_stream_announces_it():
    async with (
        serving(base_path="/sales", legacy_sse_enabled=True) as url,
        Rpc(url, token=ALICE) as rpc,
        legacy_stream(rpc, url) as stream,
    ):
        assert stream.endpoint.startswith("/sales/sse/message?")
