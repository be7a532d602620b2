import httpx2
import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3.types import AgentCard
from starlette.applications import Starlette
from starlette.routing import Mount

from adcp_http import HttpTransportOptions, create_app
from tests.support.a2a import PROFILE, A2a, serving, state_of

CARD = "/.well-known/agent-card.json"


async def test_every_place_that_clients_look_has_the_same_card_without_a_token(http):
    names = CARD, "/.well-known/agent.json"
    paths = [base + name for base in ("", "/a2a", "/mcp") for name in names]
    first, *others = [(await http.get(path)).json() for path in paths]
    assert others == [first] * 5
    assert (first["name"], first["version"]) == ("acme-sales", "1.2.3")


async def test_a_message_succeeds_in_each_version_that_the_card_declares(http):
    card = (await http.get(CARD)).json()
    versions = [interface["protocolVersion"] for interface in card["supportedInterfaces"]]
    assert [*versions, card["protocolVersion"]] == ["1.0", "0.3", "0.3.0"]
    for version in [*versions, card["protocolVersion"]]:
        task = await A2a(http, version).send("get_adcp_capabilities", {})
        assert state_of(task) == "completed"


async def test_the_official_models_of_both_versions_read_the_card(http):
    card = (await http.get(CARD)).json()
    old = AgentCard.model_validate(card)
    new = parse_agent_card(card)
    assert old.url == new.supported_interfaces[0].url == "http://localhost/a2a"
    assert old.security_schemes["bearer"].root.scheme == "bearer"
    assert new.security_schemes["bearer"].http_auth_security_scheme.scheme == "bearer"
    assert [extension.uri for extension in new.capabilities.extensions] == [PROFILE]


async def test_the_skills_are_the_tools_registered_by_now(http, server):
    async def skills():
        return {skill["id"] for skill in (await http.get(CARD)).json()["skills"]}

    before = await skills()

    @server.tool
    async def list_creatives(request): ...

    assert {"get_adcp_capabilities", "get_products", "get_task_status"} <= before
    assert await skills() - before == {"list_creatives"}


@pytest.mark.parametrize(
    ("trust_proxy", "url"),
    [("loopback", "https://seller.localhost/a2a"), (False, "http://localhost/a2a")],
)
async def test_the_card_has_the_address_that_a_trusted_proxy_forwards(server, trust_proxy, url):
    forwarded = {"Proto": "https", "Host": "seller.localhost"}
    headers = {f"X-Forwarded-{name}": value for name, value in forwarded.items()}
    async with serving(server, trust_proxy=trust_proxy) as http:
        card = (await http.get(CARD, headers=headers)).json()
    assert {card["url"], *(each["url"] for each in card["supportedInterfaces"])} == {url}


async def test_the_card_of_a_mounted_app_has_its_prefix(server):
    app = create_app(server, HttpTransportOptions(auth="none", store_url="memory://"))
    host = httpx2.ASGITransport(Starlette(routes=[Mount("/ads", app)]))
    async with httpx2.AsyncClient(transport=host) as http:
        card = (await http.get(f"http://localhost/ads{CARD}")).json()
    await app.close()
    assert card["url"] == "http://localhost/ads/a2a"


async def test_an_open_agent_asks_for_no_token(server):
    async with serving(server, auth="none", auth_tokens={}, a2a_description="Our ads") as http:
        card = (await http.get(CARD)).json()
    assert card["description"] == "Our ads"
    assert not card.keys() & {"security", "securitySchemes", "securityRequirements"}


async def test_a2a_can_be_turned_off(server):
    async with serving(server, a2a_enabled=False) as http:
        replies = [await http.get(CARD), await A2a(http).post("get", {"id": "x"})]
    assert [reply.status_code for reply in replies] == [404, 404]
