"""A buyer's governance agent is asked before money is committed."""

import asyncio
import json
import time
import uuid

import pytest

from adcp_http import AdcpError, DocumentChanged, HttpTransportOptions
from adcp_http.seller import Seller, agreements
from adcp_http.seller.media_buys import orders
from adcp_http.signing.keys import generate_key, public_jwk
from adcp_http.store.cipher import new_key
from tests.seller.buyer import DISPLAY, GUARANTEED, OTHER_ACCOUNT, Buyer, banner, in_days
from tests.support.governance import BRAND_PATH, BUYER_URL, CREDENTIALS, SELLER_URL, moment
from tests.support.samples import ACCOUNT

DENIED, UNAVAILABLE = "GOVERNANCE_DENIED", "GOVERNANCE_UNAVAILABLE"


class Governed(Buyer):
    async def register(self, agent):
        self.agent = agent
        return await self.call("sync_governance", account=None, **agent.registration(self.account))

    def signed(self, tool, amount, request, **claims):
        envelope = {"adcp_version": self.release, "account": self.account}
        request = envelope | {"idempotency_key": str(uuid.uuid4())} | request
        return request | {"governance_context": self.agent.intent(tool, request, amount, **claims)}

    async def purchase(self, package=DISPLAY, **claims):
        order = self.signed("create_media_buy", package["budget"], self.order(package), **claims)
        return await self.send("create_media_buy", **order)

    async def change(self, buy, amount, tool="update_media_buy", **changes):
        request = {"media_buy_id": buy["media_buy_id"], **changes}
        return await self.send(tool, **self.signed(tool, amount, request))

    async def has_nothing(self):
        statuses = ["pending_creatives", "pending_start", "active"]
        return not await self.listed(status_filter=statuses) and not await self.seller.tasks.list()


@pytest.fixture
async def governed(seller, governance_agent):
    buyer = Governed(seller)
    await buyer.register(governance_agent)
    return buyer


def code(reply):
    return reply.get("adcp_error", {}).get("code")


def budget(buy, amount):
    return [{"package_id": buy["packages"][0]["package_id"], "budget": amount}]


async def test_an_approved_buy_is_booked_and_its_tokens_are_kept(seller, governed):
    buy = await governed.purchase(DISPLAY | {"targeting_overlay": {"geo_countries": ["US"]}})
    [check] = governed.agent.checks
    assert (check["phase"], check["caller"]) == ("purchase", SELLER_URL)
    assert check["execution_commitment"] == {"amount": 1000, "currency": "USD"}
    assert check["planned_delivery"]["geo"] == {"countries": ["US"]}
    assert (
        buy["planned_delivery"]["channels"] == check["planned_delivery"]["channels"] == ["display"]
    )
    [record] = await seller.store_for("ann").list("governance_records")
    assert record["media_buy_id"] == buy["media_buy_id"]
    assert [each["claims"]["phase"] for each in record["tokens"]] == ["intent", "purchase"]


@pytest.mark.parametrize("release", ["3.0", "3.1"])
async def test_an_earlier_release_names_the_plan(governed, release):
    governed.release, token = release, governed.agent.token(sub="plan-1")
    other = await governed.send(
        "create_media_buy", **governed.order(governance_context=token, plan_id="plan-2")
    )
    assert code(other) == "PERMISSION_DENIED"
    assert (await governed.buy(governance_context=token))["governance_context"] == token
    assert [check["plan_id"] for check in governed.agent.checks] == ["plan-1"]
    again = await governed.send("create_media_buy", **governed.order(governance_context=token))
    assert again["adcp_error"]["details"] == {"reason": "governance_token_replayed"}


@pytest.mark.parametrize(
    ("verdict", "expected", "detail"),
    [
        ("denied", DENIED, "findings"),
        ("conditions", DENIED, "conditions"),
        (503, UNAVAILABLE, None),
    ],
)
async def test_anything_but_approval_buys_nothing(governed, verdict, expected, detail):
    governed.agent.verdict = verdict
    order = governed.signed("create_media_buy", 1000, governed.order())
    error = (await governed.send("create_media_buy", **order))["adcp_error"]
    assert error["code"] == expected
    assert not detail or error["details"][detail]
    assert await governed.has_nothing()
    governed.agent.verdict = "approved"
    assert await governed.call("create_media_buy", **order)


async def test_a_time_out_buys_nothing(seller, governance_agent):
    seller.bind(HttpTransportOptions(outbound_loopback_only=True, outbound_timeout_seconds=0.3))
    await (buyer := Governed(seller)).register(governance_agent)
    governance_agent.verdict = "silent"
    assert [code(await buyer.purchase()) for _ in range(2)] == [UNAVAILABLE] * 2
    assert await buyer.has_nothing()


async def test_a_context_that_is_not_for_this_request_buys_nothing(governed):
    agent, now = governed.agent, int(time.time())
    agent.revocations = {"revoked_jtis": ["withdrawn"]}
    for reason, claims in [
        ("token_invalid", {"key": generate_key("gov-1")}),
        ("key_unknown", {"key": generate_key("gov-2")}),
        ("token_invalid", {"exp": None}),
        ("token_invalid", {"authorized_task": None}),
        ("token_expired", {"exp": now - 100}),
        ("token_not_yet_valid", {"nbf": now + 1000}),
        ("token_revoked", {"jti": "withdrawn"}),
        ("issuer_not_authorized", {"iss": agent.origin + "/another-tenant"}),
        ("token_not_applicable", {"aud": SELLER_URL + "/"}),
        ("token_not_applicable", {"phase": "purchase"}),
        ("token_not_applicable", {"authorized_task": "buy_products"}),
        ("token_not_applicable", {"authorized_payload_hash": "other"}),
        ("token_not_applicable", {"authorized_task": None, "authorized_payload_hash": None}),
        ("token_not_applicable", {"authorized_commitment": None}),
        ("token_not_applicable", {"authorized_commitment": {"amount": 999.99, "currency": "USD"}}),
        ("token_not_applicable", {"authorized_commitment": {"amount": 1000, "currency": "EUR"}}),
    ]:
        error = (await governed.purchase(**claims))["adcp_error"]
        assert error["code"] == "PERMISSION_DENIED"
        assert error["details"] == {"reason": f"governance_{reason}"}, claims
    for context in None, "opaque", "e30.e30.", "a.b.c":
        order = governed.order(governance_context=context)
        assert code(await governed.send("create_media_buy", **order)) == "PERMISSION_DENIED"
    assert not agent.checks
    assert await governed.has_nothing()


async def test_an_approval_for_something_else_buys_nothing(governed):
    for claims in [
        {"sub": "another"},
        {"phase": "intent"},
        {"key": generate_key("gov-1")},
        {"authorized_commitment": {"amount": 1, "currency": "USD"}},
    ]:
        governed.agent.approval_claims = claims
        assert code(await governed.purchase()) == "PERMISSION_DENIED"
    assert await governed.has_nothing()


async def test_nothing_is_bought_without_a_current_revocation_list(governed):
    old = {"updated": moment(-7200), "next_update": moment(-7000)}
    for revocations in None, old, {"issuer": "https://other.example"}:
        governed.agent.revocations = revocations
        assert code(await governed.purchase()) == UNAVAILABLE


async def test_a_replay_and_a_rerun_do_not_ask_again(seller, governed, monkeypatch):
    change, conflicts = seller.commitments.change, [DocumentChanged("stock")]

    async def in_conflict_once(*args):
        if conflicts:
            raise conflicts.pop()
        await change(*args)

    monkeypatch.setattr(seller.commitments, "change", in_conflict_once)
    order = governed.signed("create_media_buy", 1000, governed.order())
    replies = [await governed.call("create_media_buy", **order) for _ in range(2)]
    assert replies[0]["media_buy_id"] == replies[1]["media_buy_id"]
    assert (conflicts, len(governed.agent.checks)) == ([], 1)


async def test_one_context_makes_one_buy(governed):
    governed.release, token = "3.1", governed.agent.token()
    orders = [governed.order(governance_context=token) for _ in range(4)]
    replies = await asyncio.gather(*(governed.send("create_media_buy", **o) for o in orders))
    assert [code(each) for each in replies].count(None) == 1


@pytest.mark.parametrize("tool", ["update_media_buy", "control_media_buy"])
async def test_an_increase_is_checked_for_what_it_adds(governed, tool):
    buy = await governed.purchase()
    more = {"packages": budget(buy, 1500), "revision": 1}
    assert code(await governed.change(buy, 499, tool, **more)) == "PERMISSION_DENIED"
    assert code(await governed.change(buy, 500, tool, **more)) is None
    check = governed.agent.checks[-1]
    assert (check["phase"], check["execution_commitment"]["amount"]) == ("modification", 500)
    assert check["planned_delivery"]["media_buy_id"] == buy["media_buy_id"]
    assert check["planned_delivery"]["total_budget"] == 1500


@pytest.mark.parametrize(("creatives", "added"), [({}, 200), ({"creatives": [banner()]}, 1200)])
async def test_a_cancelled_package_pays_for_another_only_if_it_never_ran(
    governed, creatives, added
):
    buy = await governed.purchase(DISPLAY | creatives)
    swap = {
        "packages": [{"package_id": buy["packages"][0]["package_id"], "canceled": True}],
        "new_packages": [DISPLAY | {"budget": 1200}],
    }
    assert code(await governed.change(buy, added - 1, **swap)) == "PERMISSION_DENIED"
    assert code(await governed.change(buy, added, **swap)) is None
    assert governed.agent.checks[-1]["execution_commitment"]["amount"] == added


async def test_buy_products_is_checked(governed):
    version = (await governed.call("list_products"))["feed_version"]
    flight = {"start_time": "asap", "end_time": in_days(9)}
    request = {"feed_version": version, "purchases": [DISPLAY], **flight}
    assert code(await governed.send("buy_products", **request)) == "PERMISSION_DENIED"
    await governed.call("buy_products", **governed.signed("buy_products", 1000, request))
    assert len(governed.agent.checks) == 1


async def test_only_what_reduces_a_buy_goes_through_an_outage(governed):
    buy = await governed.purchase()
    governed.agent.verdict, package = 503, {"package_id": buy["packages"][0]["package_id"]}
    asked = len(governed.agent.requests)
    for changes in [
        {"paused": True, "governance_context": "long-expired"},
        {"packages": budget(buy, 900), "daily_budget_cap": 50},
        {"end_time": in_days(5)},
    ]:
        assert code(await governed.update(buy, **changes)) is None
    for changes in [
        {"paused": False},
        {"end_time": in_days(6)},
        {"daily_budget_cap": 51},
        {"paused": True, "packages": budget(buy, 901)},
        {"new_packages": [DISPLAY]},
        {"packages": [package | {"targeting_overlay": {"geo_countries": ["US"]}}]},
    ]:
        assert code(await governed.update(buy, **changes)) == "PERMISSION_DENIED", changes
    assert (await governed.update(buy, canceled=True))["media_buy_status"] == "canceled"
    assert len(governed.agent.requests) == asked


async def test_the_publishers_late_approval_asks_again(seller, governed, monkeypatch):
    task_id = (await governed.purchase(GUARANTEED))["task_id"]
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 3600)  # The intent has expired.
    for governed.agent.verdict, expected in ("denied", DENIED), (401, UNAVAILABLE):
        with pytest.raises(AdcpError, match=expected):
            await orders.approve(seller, task_id)
        assert not await governed.listed(status_filter="pending_creatives")
    governed.agent.verdict = "approved"
    await orders.approve(seller, task_id)
    [record] = await seller.store_for("ann").list("governance_records")
    assert [record["media_buy_id"]] == await governed.listed(status_filter="pending_creatives")
    sent = governed.agent.checks[-1]["governance_context"]
    assert sent == record["tokens"][1]["governance_context"]


async def test_an_order_from_before_the_registration_is_not_approved(seller, governance_agent):
    buyer, token = Governed(seller, release="3.1"), governance_agent.token
    contexts = [None, "opaque", token(), token(iss="https://earlier.example/mcp")]
    tasks = [await buyer.buy(GUARANTEED, governance_context=each) for each in contexts]
    await buyer.register(governance_agent)
    for task in tasks:
        with pytest.raises(AdcpError, match=r"never saw this request\. Reject it"):
            await orders.approve(seller, task["task_id"])


async def test_other_accounts_and_callers_are_not_governed(seller, governed):
    for buyer in Buyer(seller, account=OTHER_ACCOUNT), Buyer(seller, "bob"):
        assert "planned_delivery" not in await buyer.buy()
        unverifiable = buyer.order(governance_context=governed.agent.token())
        assert code(await buyer.send("create_media_buy", **unverifiable)) == "PERMISSION_DENIED"
    assert not governed.agent.requests


async def test_the_credentials_are_never_shown(seller, governed, caplog):
    governed.agent.verdict = 401
    shown = [
        await governed.register(governed.agent),
        await governed.purchase(),
        accounts := await governed.call("list_accounts"),
        await seller.buyers.export("ann"),
    ]
    assert accounts["accounts"][0]["governance_agents"] == [{"url": governed.agent.url}]
    assert CREDENTIALS not in json.dumps(shown) + caplog.text


async def test_an_agent_that_cannot_be_called_is_not_registered(seller, governance_agent):
    buyer = Governed(seller, release="3.0")
    [entry] = governance_agent.registration(ACCOUNT)["accounts"]
    [agent] = entry["governance_agents"]
    login = agent["authentication"]
    wrong = [
        [agent, agent],
        [agent | {"url": "https://user:secret@localhost/mcp"}],
        [agent | {"authentication": login | {"schemes": ["HMAC-SHA256"]}}],
        [agent | {"authentication": login | {"credentials": CREDENTIALS + "\r\nX: y"}}],
    ]
    entries = [entry | {"governance_agents": each} for each in wrong]
    entries.append(entry | {"account": {"account_id": "acc_unknown"}})
    reply = await buyer.call("sync_governance", account=None, accounts=entries)
    assert [each["status"] for each in reply["accounts"]] == ["failed"] * 5
    assert await buyer.buy()


async def test_the_credentials_are_encrypted_at_rest(tmp_path, trusted_agent):
    seller = Seller(store=f"sqlite:///{tmp_path}/store.db")
    seller.bind(HttpTransportOptions(outbound_loopback_only=True, encryption_keys=[new_key()]))
    await (buyer := Governed(seller)).register(trusted_agent)
    assert code(await buyer.purchase()) is None
    await seller.close()
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("store.db*"))
    assert trusted_agent.url.encode() in stored
    assert CREDENTIALS.encode() not in stored


@pytest.fixture
async def known(seller, governed):
    await agreements.agree(seller, "ann", domain=governed.agent.domain, agent_url=BUYER_URL)
    return governed


def reason(reply):
    return reply["adcp_error"]["details"]["reason"].removeprefix("governance_")


async def test_enforcement_is_declared_only_to_a_buyer_that_gets_every_check(seller, known):
    for buyer, is_told in (known, True), (Buyer(seller, "bob"), False):
        declared = await buyer.call("get_adcp_capabilities", account=None)
        assert ("governance_enforcement" in declared["adcp"]) == is_told


async def test_a_context_must_have_been_asked_for_by_the_buyer_and_an_approval_by_us(known):
    assert reason(await known.purchase(caller="https://other.example")) == "token_not_applicable"
    assert not known.agent.checks
    known.agent.approval_claims = {"caller": "https://other-seller.example"}
    assert reason(await known.purchase()) == "token_not_applicable"
    assert await known.has_nothing()


async def test_only_an_agent_that_the_buyers_site_names_can_approve(known, monkeypatch):
    agent, began = known.agent, time.time()
    others = [agent.entry(url=f"{agent.origin}/other-tenant"), agent.entry(type="buying"), 7]
    agent.documents[BRAND_PATH] = {"agents": others}
    assert reason(await known.purchase()) == "issuer_not_authorized"
    agent.documents[BRAND_PATH] = {"house": {}, "brands": [{"agents": [agent.entry()]}]}
    assert reason(await known.purchase()) == "issuer_not_authorized"
    assert not agent.checks
    monkeypatch.setattr(time, "time", lambda: began + 45)
    assert code(await known.purchase()) is code(await known.purchase()) is None
    assert sum(each.url.endswith(BRAND_PATH) for each in agent.requests) == 2


async def test_a_waiting_order_is_not_booked_once_the_site_drops_the_agent(seller, known):
    task = await known.purchase(GUARANTEED)
    known.agent.documents[BRAND_PATH] = {"agents": []}
    seller.governance._brands = type(seller.governance._brands)()  # As on another worker.
    with pytest.raises(AdcpError, match="not a governance agent"):
        await orders.approve(seller, task["task_id"])


async def test_a_tenants_own_keys_are_used_and_not_those_of_its_origin(known):
    agent, of_origin = known.agent, known.agent.key
    agent.key = generate_key(of_origin["kid"])
    entry = agent.entry(jwks_uri=f"{agent.origin}/tenant/keys")
    agent.documents = {
        BRAND_PATH: {"authoritative_location": f"{agent.origin}/moved"},
        "/moved": {"house": {"agents": [entry]}},
        "/tenant/keys": {"keys": [public_jwk(agent.key, "governance-signing")]},
        "/.well-known/jwks.json": {"keys": [public_jwk(of_origin, "governance-signing")]},
    }
    assert reason(await known.purchase(key=of_origin)) == "token_invalid"
    assert code(await known.purchase()) is None


async def test_a_brand_json_that_cannot_be_read_buys_nothing(known):
    agent = known.agent
    for published in 404, ["no object"]:
        agent.documents[BRAND_PATH] = published
        error = (await known.purchase())["adcp_error"]
        assert error["code"] == UNAVAILABLE
        assert "brand.json" in error["message"]
    agent.documents[BRAND_PATH] = {"house": agent.domain}  # It points to itself.
    assert reason(await known.purchase()) == "issuer_not_authorized"
    assert await known.has_nothing()


@pytest.mark.parametrize(
    ("domain", "agent_url", "fix"),
    [
        ("buyer.example", None, "both"),
        ("https://buyer.example", BUYER_URL, "no https://"),
        ("ann@buyer.example", BUYER_URL, "no https://"),
        ("buyer.example", "buyer.example/mcp", "in full"),
    ],
)
async def test_a_badly_written_identity_is_refused(seller, domain, agent_url, fix):
    with pytest.raises(ValueError, match=fix):
        await agreements.agree(seller, "ann", domain=domain, agent_url=agent_url)


async def test_the_log_names_a_governed_buyer_that_has_no_identity(seller, known, caplog):
    caplog.clear()
    await known.register(known.agent)
    await Governed(seller, "bob").register(known.agent)
    assert [text.split()[0] for text in caplog.messages if "brand.json" in text] == ["bob"]


async def test_dropping_a_goal_is_checked_as_raising_it_is(governed):
    buy = await governed.purchase(DISPLAY | {"impressions": 1000})
    package = {"package_id": buy["packages"][0]["package_id"]}
    for goal, expected in (900, None), (901, "PERMISSION_DENIED"), (0, "PERMISSION_DENIED"):
        reply = await governed.update(buy, packages=[package | {"impressions": goal}])
        assert code(reply) == expected
