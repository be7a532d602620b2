"""Stored buyers, as workers let them in."""

import asyncio
import time
from base64 import b64encode
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from adcp_http import AdcpServer, AuthInfo, ConfigError, HttpTransportOptions, create_app
from adcp_http.middleware import rate_limit
from adcp_http.middleware.buyers import limits, roster
from adcp_http.signing import sign_request
from adcp_http.store import StoreUnavailable, scan_all
from tests.support import samples
from tests.support.issuer import Issuer
from tests.support.rpc import Rpc, request, tool_call
from tests.support.signing import new_buyer

pytestmark = pytest.mark.usefixtures("at_once")


@pytest.fixture(autouse=True)
def patient_counts(monkeypatch):
    monkeypatch.setattr(rate_limit, "PATIENCE_SECONDS", 60)


def agent(store="memory://"):
    server = AdcpServer("acme", "1", store=store)

    @server.tool(scopes=["read"])
    async def get_products(request, ctx):
        return samples.products_reply(ext={"for": ctx.auth_info.principal})

    return server


class Workers:
    """Two apps on one store, which take requests in turn."""

    def __init__(self, server, authenticate=None, **options):
        self.server, self.buyers = server, server.buyers
        options = HttpTransportOptions(**{"auth_tokens": {"fixed": "secret"}} | options)
        self.apps = [create_app(server, options, authenticate=authenticate) for _ in range(2)]
        self.clients = [Rpc(app=app) for app in self.apps]

    async def ask(self, token=None, *, key=None, message=None, **headers):
        self.clients.reverse()
        rpc = self.clients[0]
        headers |= {"authorization": f"Bearer {token}"} if token else {}
        message = message or tool_call("get_products", samples.products_request())
        sent = rpc.build("POST", message, headers=headers)
        if key:
            kind = {"content-type": "application/json"}
            sent.headers.update(sign_request("POST", str(sent.url), kind, sent.content, key))
        return await rpc.http.send(sent)

    async def outcomes(self, *arguments, times=2, **keywords):
        """Each is the principal, an AdCP error's code or an HTTP status."""
        return [outcome(await self.ask(*arguments, **keywords)) for _ in range(times)]


def outcome(response):
    if response.status_code != 200:
        return response.status_code
    reply = response.json()["result"]["structuredContent"]
    return reply["adcp_error"]["code"] if "adcp_error" in reply else reply["ext"]["for"]


@asynccontextmanager
async def running(store="memory://", **options):
    workers = Workers(agent(store), **options)
    try:
        yield workers
    finally:
        for app in workers.apps:
            await app.close()


async def test_a_buyers_life_on_every_store(store_url):
    async with running(store_url) as workers:
        buyers = workers.buyers
        first = (await buyers.add("nike")).token
        assert (await buyers.get("nike")).last_seen_at is None
        assert await workers.outcomes(first) == ["nike", "nike"]
        await buyers.change("nike", scopes="buy")
        assert await workers.outcomes(first) == ["SCOPE_INSUFFICIENT"] * 2
        await buyers.change("nike", scopes=["buy, read"])
        await buyers.suspend("nike")
        assert await workers.outcomes(first) == [403, 403]
        assert (await buyers.resume("nike")).scopes == ("buy", "read")

        second = (await buyers.rotate("nike")).token
        assert await workers.outcomes(first) == await workers.outcomes(second) == ["nike"] * 2
        third = (await buyers.rotate("nike", overlap_seconds=0)).token
        assert await workers.outcomes(first) == await workers.outcomes(second) == [401, 401]
        assert await workers.outcomes(third) == ["nike", "nike"]
        stored = repr([row async for row in scan_all(workers.server.store, "")])
        assert not any(token[5:] in stored for token in (first, second, third))

        assert (await buyers.revoke("nike")).last_seen_at is not None
        assert await workers.outcomes(third) == [401, 401]
        again = (await buyers.add("nike")).token
        assert await workers.outcomes(third) + await workers.outcomes(again) == [
            401,
            401,
            "nike",
            "nike",
        ]
        assert await workers.outcomes("secret") == ["fixed", "fixed"]
        done = [each.action for each in await workers.server.actions.list(target="nike")]
        assert sorted(set(done)) == [
            f"buyers.{verb}" for verb in ("add", "change", "resume", "revoke", "rotate", "suspend")
        ]


async def test_an_overlap_ends_though_nothing_changes_in_the_store(monkeypatch):
    monkeypatch.setattr(roster, "FRESH_SECONDS", 600)
    async with running() as workers:
        old = (await workers.buyers.add("nike")).token
        new = (await workers.buyers.rotate("nike", overlap_seconds=3600)).token
        assert await workers.outcomes(old, times=4) == ["nike"] * 4
        monkeypatch.setattr("adcp_http.caller.time", lambda: time.time() + 3601)
        assert await workers.outcomes(old) + await workers.outcomes(new) == [
            401,
            401,
            "nike",
            "nike",
        ]


async def test_a_known_buyer_costs_the_store_nothing_until_the_roster_is_old(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(roster, "monotonic", lambda: now[0])
    monkeypatch.setattr(roster, "FRESH_SECONDS", 0.6)
    monkeypatch.setattr(roster, "USABLE_SECONDS", 1.6)
    async with running() as workers:
        token = (await workers.buyers.add("nike")).token
        await workers.outcomes(token)
        late = (await workers.buyers.add("puma")).token
        assert await workers.outcomes(late) == ["puma", "puma"]
        await workers.buyers.revoke("nike")
        with monkeypatch.context() as patch:
            patch.setattr(workers.server.store, "get", None)
            assert await workers.outcomes(token) == ["nike", "nike"]
        now[0] = 1.7  # as for an instance that was frozen meanwhile
        assert await workers.outcomes(token) == [401, 401]


async def test_in_an_outage_a_worker_goes_by_what_it_knew(monkeypatch):
    async def fail(*_):
        raise StoreUnavailable("down")

    async with running() as workers:
        known, barred, new = [(await workers.buyers.add(name)).token for name in "abc"]
        await workers.buyers.suspend("b")
        await workers.outcomes(known), await workers.outcomes(barred)
        monkeypatch.setattr(workers.server.store, "get", fail)
        found = [await workers.outcomes(each) for each in (known, barred, new, "guess", "secret")]
        assert found == [[each] * 2 for each in ("a", 403, 503, 401, "fixed")]


async def test_a_token_goes_in_any_of_the_usual_headers():
    async with running() as workers:
        token = (await workers.buyers.add("nike")).token
        for name, wanted in ("nike", "nike"), ("puma", 401), ("", "nike"):
            basic = "Basic " + b64encode(f"{name}:{token}".encode()).decode()
            assert await workers.outcomes(authorization=basic) == [wanted] * 2
        assert await workers.outcomes(**{"x-adcp-auth": token}) == ["nike"] * 2


@pytest.mark.parametrize("serverless", [False, True])
async def test_a_limit_holds_over_all_workers_and_renews(serverless, redis_url, monkeypatch):
    async with running(redis_url, serverless=serverless) as workers:
        token = (await workers.buyers.add("nike", limit="7/hour")).token
        replies = await asyncio.gather(*(workers.ask(token) for _ in range(12)))
        assert sorted(reply.status_code for reply in replies) == [200] * 7 + [429] * 5
        refused = await workers.ask(token)
        assert refused.headers.get_list("ratelimit-policy") == ["7;w=3600"]
        assert refused.headers["ratelimit-remaining"] == "0"
        assert 3000 < int(refused.headers["retry-after"]) <= 3600

        token = (await workers.buyers.rotate("nike")).token
        assert await workers.outcomes(token) == [429, 429]
        for module in limits, rate_limit:
            monkeypatch.setattr(module, "time", lambda: time.time() + 3601)
        assert await workers.outcomes(token) == ["nike", "nike"]


async def test_a_batch_counts_as_its_calls():
    async with running(stateless=True) as workers:
        token = (await workers.buyers.add("nike", limit="6/hour")).token
        rpc = workers.clients[0]
        rpc.shook_hands = True
        headers = {"authorization": f"Bearer {token}", "mcp-protocol-version": "2025-03-26"}
        batch = [request("ping") for _ in range(4)]
        first, second = [await rpc.post(batch, headers=headers) for _ in range(2)]
        assert (first.status_code, first.headers["ratelimit-remaining"]) == (200, "2")
        assert second.status_code == 429


@pytest.mark.parametrize("kind", ["token", "jwt", "signature"])
async def test_a_buyer_with_a_limit_neither_uses_nor_suffers_that_of_its_address(kind):
    key, signer = new_buyer("nike", scopes=["other"])
    with Issuer() as issuer:
        oauth = {"jwt_issuer": issuer.url, "jwt_audience": "agent"}
        async with running(rate_limit_max="4/hour", signing_buyers=[signer], **oauth) as workers:
            name = {"token": "nike", "jwt": f"jwt:{issuer.url}#buyer-1"}.get(kind, "signer:nike")
            added = await workers.buyers.add(name, scopes="read", limit="10/hour")
            assert (added.token is None) == (kind != "token")
            token = issuer.token(aud="agent") if kind == "jwt" else added.token
            login = {"key": key} if kind == "signature" else {"token": token}
            plain = (await workers.buyers.add("puma")).token

            assert await workers.outcomes(**login, times=6) == [name] * 6
            shared = await workers.outcomes(plain, times=8)
            assert shared[:4] == ["puma"] * 4 and shared[-2:] == [429, 429]
            for other in "secret", "guess", f"adcp_{'0' * 48}", issuer.token(aud="other"), None:
                assert await workers.outcomes(other) == [429, 429]
            assert await workers.outcomes(**login, times=6) == [name] * 4 + [429] * 2


async def test_other_credentials_keep_their_scopes_and_can_be_shut_out():
    async def authenticate(http):
        return AuthInfo("partner:x", http.headers["scopes"])

    async with running(authenticate=authenticate) as workers:
        assert await workers.outcomes(scopes="read") == ["partner:x"] * 2
        await workers.buyers.add("partner:x", limit="100/hour")
        assert await workers.outcomes(scopes="buy") == ["SCOPE_INSUFFICIENT"] * 2
        await workers.buyers.suspend("partner:x")
        assert await workers.outcomes(scopes="read") == [403, 403]
        await workers.buyers.revoke("partner:x")
        assert await workers.outcomes(scopes="read") == [401, 401]


async def test_a_request_with_a_token_and_a_signature_counts_once():
    key, signer = new_buyer("nike", principal="nike", scopes=["read"])
    async with running(signing_buyers=[signer]) as workers:
        token = (await workers.buyers.add("nike", limit="4/hour", scopes="buy")).token
        assert await workers.outcomes(token, key=key, times=5) == ["SCOPE_INSUFFICIENT"] * 4 + [429]


async def test_a_name_cannot_be_in_the_store_and_in_the_settings():
    server = agent()
    token = (await server.buyers.add("fixed")).token
    workers = Workers(server)
    assert await workers.outcomes(token) + await workers.outcomes("secret") == [
        401,
        401,
        "fixed",
        "fixed",
    ]
    with pytest.raises(ConfigError, match="fixed is both"):
        await workers.apps[0].stack.auth.check_store()
    await server.buyers.revoke("fixed")
    async with workers.apps[0].lifespan():
        assert await workers.outcomes("secret") == ["fixed", "fixed"]
        with pytest.raises(ValueError, match="cannot be both"):
            await server.buyers.add("fixed")


async def test_stored_buyers_satisfy_a_shared_store_and_make_no_token(redis_url):
    workers = Workers(agent(redis_url), auth_tokens={})
    with pytest.raises(ConfigError, match=r"MCP_AUTH_TOKENS.*buyers add.*MCP_AUTH=none"):
        async with workers.apps[0].lifespan():
            pass
    token = (await workers.buyers.add("nike")).token
    async with workers.apps[0].lifespan():
        assert await workers.outcomes(token) + await workers.outcomes() == [
            "nike",
            "nike",
            401,
            401,
        ]
        await workers.buyers.revoke("nike")
    async with workers.apps[1].lifespan():
        assert not Path(".adcp").exists()


async def test_the_generated_token_outlasts_buyers_coming_and_going():
    server = agent()
    token = (await server.buyers.add("nike")).token
    workers = Workers(server, auth_tokens={})
    generated = workers.apps[0].stack.token_file.read_text().strip()
    assert await workers.outcomes(token) == ["nike"] * 2
    await server.buyers.revoke("nike")
    assert await workers.outcomes(generated) == ["default"] * 2
    await server.close()


@pytest.mark.parametrize(
    ("name", "given", "problem"),
    [
        ("nike", {}, "a buyer already"),
        ("", {}, "1 to 128"),
        ("a/b", {}, "1 to 128"),
        ("local", {}, "kept for"),
        ("default", {}, "generated token"),
        ("signer:", {}, "such as signer:acme"),
        ("jwt:" + "x" * 900, {}, "too long"),
        ("puma", {"scopes": []}, "empty"),
        ("puma", {"scopes": " , "}, "empty"),
        ("puma", {"scopes": ['"buy"']}, "no quotes"),
        *(
            ("puma", {"limit": text}, "Bad limit")
            for text in ("", "20", "0/hour", "1/second;2/day", "1/9 years")
        ),
    ],
)
async def test_what_cannot_be_added(name, given, problem):
    server = agent()
    await server.buyers.add("nike")
    with pytest.raises(ValueError, match=problem):
        await server.buyers.add(name, **given)
    assert (await server.buyers.list()).ids == ["nike"]
    await server.close()


async def test_only_a_current_buyer_can_be_changed():
    server = agent()
    buyers = server.buyers
    await buyers.add("gone"), await buyers.revoke("gone"), await buyers.add("signer:x")
    for change in buyers.change, buyers.rotate, buyers.suspend, buyers.resume:
        with pytest.raises(LookupError, match="No buyer"):
            await change("nobody")
        with pytest.raises(ValueError, match="add it again"):
            await change("gone")
    with pytest.raises(ValueError, match="has no token"):
        await buyers.rotate("signer:x")
    await server.close()


async def test_the_list_is_paged_and_two_cannot_add_one_name():
    server = agent()
    names = ["a", "a b", "b", "signer:é", "é"]
    added = await asyncio.gather(*map(server.buyers.add, names * 2), return_exceptions=True)
    assert sum(isinstance(each, ValueError) for each in added) == len(names)
    pages = [await server.buyers.list(limit=2)]
    while pages[-1].cursor:
        pages.append(await server.buyers.list(limit=2, cursor=pages[-1].cursor))
    assert [len(page) for page in pages] == [2, 2, 1]
    assert sorted(buyer.name for page in pages for buyer in page) == names
    await server.close()
