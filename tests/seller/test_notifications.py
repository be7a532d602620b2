"""Subscribers to accounts and capabilities, whose URLs are a receiver on loopback."""

import hashlib
import json
import shutil

import pytest

from adcp_http import HttpTransportOptions
from adcp_http.core.protocol import schemas
from adcp_http.seller import Seller, SellerOptions, accounts, agreements
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.creatives import verdicts
from tests.seller.buyer import Buyer, banner
from tests.support.receiver import Receiver
from tests.support.samples import ACCOUNT

ENTRY = ACCOUNT | {"billing": "operator"}
EVENTS = ["account.status_changed", "creative.status_changed"]
BEARER = {"schemes": ["Bearer"], "credentials": "secret" * 6}
JOB = "announce_capability_changes"


def echo(received):
    asked = json.loads(received.body)
    return 200, {}, json.dumps({"challenge": asked.get("challenge")}).encode()


@pytest.fixture
def receiver():
    with Receiver(answer=echo) as receiver:
        yield receiver


@pytest.fixture
async def seller(tmp_path):
    file = shutil.copy(EXAMPLE_CATALOGUE, tmp_path)
    shutil.copy(EXAMPLE_CATALOGUE.with_name("rate-card.csv"), tmp_path)
    seller = Seller(SellerOptions(catalogue=file), store="memory://")
    seller.bind(HttpTransportOptions(outbound_loopback_only=True, sandbox=True))
    yield seller
    await seller.close()


def subscriber(receiver, id="s", events=EVENTS, **more):
    return {"subscriber_id": id, "url": receiver.url, "event_types": events, **more}


async def subscribe(buyer, *subscribers, entry=ENTRY, **more):
    entry = entry | {"notification_configs": list(subscribers)}
    return (await buyer.call("sync_accounts", accounts=[entry], **more))["accounts"][0]


async def follow(buyer, *subscribers, **more):
    request = {"account": None, "notification_configs": list(subscribers), **more}
    return await buyer.call("sync_agent_notification_configs", **request)


async def heard(seller, receiver, schema=None):
    """What has arrived since the last time, each checked against its schema."""
    await seller.webhooks.drain()
    bodies = [json.loads(each.body) for each in receiver.requests]
    receiver.requests.clear()
    for body in bodies if schema else ():
        schemas.validator("3.2", schema).validate(body)
    return bodies


def failure(result):
    assert result["action"] == "failed"
    return result["errors"][0]["code"], result["errors"][0]["field"]


async def test_a_subscriber_proves_its_url_and_hears_of_the_accounts_status(
    seller, buyer, receiver
):
    account = await subscribe(buyer, subscriber(receiver, authentication=BEARER))
    id, headers = account["account_id"], receiver.requests[0].headers
    [challenge] = await heard(seller, receiver, "core/webhook-challenge.json")
    assert "signature" in headers and "authorization" not in headers
    assert challenge["account_id"] == id
    assert challenge["seller_agent_url"] == "https://sales.news.example/mcp"
    fingerprint = hashlib.sha256(BEARER["credentials"].encode()).hexdigest()
    assert challenge["delivery_auth"] == {"mode": "Bearer", "credential_fingerprint": fingerprint}
    assert account["notification_configs"][0]["active"] is True
    seen = [account, await buyer.call("list_accounts"), await seller.buyers.export("ann")]
    assert "secretsecret" not in str(seen)

    for _ in range(2):
        await accounts.set_status(seller, "ann", id, "payment_required")
    await seller.webhooks.drain()
    assert receiver.requests[0].headers["authorization"] == f"Bearer {BEARER['credentials']}"
    [event] = await heard(seller, receiver, "core/account-status-changed-webhook.json")
    assert (event["previous_status"], event["status"]) == ("active", "payment_required")
    assert (event["account_id"], event["subscriber_id"]) == (id, "s")
    assert (await buyer.refusal("create_media_buy", **buyer.order()))[0] == (
        "ACCOUNT_PAYMENT_REQUIRED"
    )
    assert [each["status"] for each in await accounts.of_buyer(seller, "ann")] == [event["status"]]


async def test_the_publisher_is_told_what_cannot_be_done_to_an_account(seller, buyer):
    id = (await subscribe(buyer))["account_id"]
    with pytest.raises(LookupError, match="bob has no account"):
        await accounts.set_status(seller, "bob", id, "closed")
    await accounts.set_status(seller, "ann", id, "closed")
    with pytest.raises(ValueError, match="closed"):
        await accounts.set_status(seller, "ann", id, "active")


async def test_a_verdict_reaches_only_the_active_subscribers_to_it_of_that_account(
    seller, buyer, receiver
):
    await subscribe(
        buyer,
        subscriber(receiver),
        subscriber(receiver, "paused", active=False),
        subscriber(receiver, "status", EVENTS[:1]),
    )
    await subscribe(Buyer(seller, "bob"), subscriber(receiver, "bob"))
    await buyer.call("sync_creatives", creatives=[banner()])
    assert {each["type"] for each in await heard(seller, receiver)} == {"webhook.challenge"}
    [waiting] = await verdicts.waiting(seller)
    await verdicts.decide(seller, waiting["review_id"], "rejected", "Too loud")
    [event] = await heard(seller, receiver, "creative/creative-status-changed-webhook.json")
    assert (event["subscriber_id"], event["creative_id"]) == ("s", "banner")
    assert (event["transition"]["from"], event["transition"]["to"]) == (
        "pending_review",
        "rejected",
    )
    assert (event["reason_code"], event["reason_detail"]) == ("review_failure", "Too loud")


async def test_a_sandbox_account_hears_of_what_a_test_forces(seller, receiver):
    buyer = Buyer(seller, account=ACCOUNT | {"sandbox": True})
    account = await subscribe(buyer, subscriber(receiver), entry=ENTRY | {"sandbox": True})
    await buyer.call("sync_creatives", creatives=[banner()])
    await heard(seller, receiver)
    for scenario, params in (
        ("force_creative_status", {"creative_id": "banner", "status": "suspended"}),
        ("force_account_status", {"account_id": account["account_id"], "status": "suspended"}),
    ):
        reply = await buyer.call("comply_test_controller", scenario=scenario, params=params)
        assert reply["success"], reply
    assert sorted(each["notification_type"] for each in await heard(seller, receiver)) == EVENTS


@pytest.mark.parametrize(
    "answer",
    [
        lambda received: 200,
        lambda received: (200, {}, received.body),
        lambda received: (200, {}, json.dumps({"challenge": "x" * 43}).encode()),
        lambda received: (200, {}, b"[" * 5000),
        lambda received: (500, *echo(received)[1:]),
    ],
    ids=["empty", "mirror", "another value", "not json", "an error"],
)
async def test_a_url_that_proves_nothing_leaves_the_account_as_it_was(
    seller, buyer, receiver, answer
):
    before = await subscribe(buyer, subscriber(receiver))
    receiver.answer = answer
    entry = ENTRY | {"payment_terms": "net_30"}
    result = await subscribe(buyer, subscriber(receiver), subscriber(receiver, "new"), entry=entry)
    assert failure(result) == ("VALIDATION_ERROR", "notification_configs[1].url")
    [account] = (await buyer.call("list_accounts"))["accounts"]
    assert account | {"action": "created"} == before


async def test_a_proof_holds_until_what_it_vouched_for_changes(seller, buyer, receiver):
    async def challenges(*subscribers, **more):
        action = (await subscribe(buyer, *subscribers, **more))["action"]
        return action, len(await heard(seller, receiver))

    first = subscriber(receiver, authentication=BEARER)
    assert await challenges(first, dry_run=True) == ("created", 0)
    assert await challenges(first) == ("created", 1)
    assert await challenges(first) == ("unchanged", 0)
    rekeyed = first | {"authentication": BEARER | {"credentials": "other" * 8}}
    assert await challenges(rekeyed) == ("updated", 1)
    assert await challenges(rekeyed | {"event_types": EVENTS[:1]}) == ("updated", 1)
    assert await challenges(first | {"active": False}) == ("updated", 0)
    assert await challenges(first) == ("updated", 1)
    id = (await subscribe(buyer))["account_id"]
    await accounts.set_status(seller, "ann", id, "suspended")
    assert await heard(seller, receiver) == []


async def test_an_event_that_is_never_sent_is_refused_by_name(buyer, receiver):
    result = await subscribe(buyer, subscriber(receiver, events=[*EVENTS, "product.priced"]))
    assert failure(result) == ("UNSUPPORTED_FEATURE", "notification_configs[0].event_types[2]")
    assert "product.priced" in result["errors"][0]["message"]
    wide = subscriber(receiver, events=EVENTS, all_authorized_accounts=True)
    assert failure(await follow(buyer, wide))[1] == "notification_configs[0].event_types[0]"
    assert receiver.requests == []


async def test_one_request_cannot_send_challenges_without_end(buyer, receiver, monkeypatch):
    monkeypatch.setattr("adcp_http.selling.subscribers.MOST_CHALLENGES", 2)
    subscribed = ENTRY | {"notification_configs": [subscriber(receiver)]}
    entries = [subscribed | {"operator": f"o{n}.example"} for n in range(4)]
    results = (await buyer.call("sync_accounts", accounts=entries))["accounts"]
    assert [each["action"] for each in results] == ["created", "created", "failed", "failed"]
    assert len(receiver.requests) == 2


async def version(buyer):
    reply = await buyer.call("get_adcp_capabilities", account=None)
    return reply["adcp"]["capability_changes"]["capabilities_version"]


async def test_a_change_of_catalogue_is_announced_once_with_the_new_version(
    seller, buyer, receiver, tmp_path
):
    follower = subscriber(receiver, events=["capabilities.changed"])
    assert (await follow(buyer, follower, dry_run=True))["action"] == "updated"
    assert [(await follow(buyer, follower))["action"] for _ in "12"] == ["updated", "unchanged"]
    assert len(await heard(seller, receiver, "core/agent-webhook-challenge.json")) == 1
    before = await version(buyer)
    await seller.jobs.run(JOB)
    assert await heard(seller, receiver) == []

    file = tmp_path / EXAMPLE_CATALOGUE.name
    file.write_text(file.read_text().replace('"news.example"', '"daily-news.example"'))
    for _ in range(2):
        await seller.jobs.run(JOB)
    [event] = await heard(seller, receiver, "core/capabilities-changed-webhook.json")
    assert before != event["capabilities_version"] == await version(buyer)

    assert (await follow(Buyer(seller, "bob")))["action"] == "unchanged"
    assert (await follow(buyer))["action"] == "cleared"
    shutil.copy(EXAMPLE_CATALOGUE, tmp_path)
    await seller.jobs.run(JOB)
    assert (await version(buyer), await heard(seller, receiver)) == (before, [])


async def test_a_change_for_one_buyer_is_announced_to_it_alone(seller, buyer, receiver):
    for each in buyer, Buyer(seller, "bob"):
        await follow(each, subscriber(receiver, events=["capabilities.changed"]))
    await heard(seller, receiver)
    await agreements.agree(seller, "ann", domain="ann.example", agent_url="https://ann.example")
    await seller.jobs.run(JOB)
    [event] = await heard(seller, receiver)
    assert event["capabilities_version"] == await version(buyer)


async def test_a_failed_proof_keeps_the_callers_subscribers(buyer, receiver):
    follower = subscriber(receiver, events=["capabilities.changed"])
    await follow(buyer, follower)
    receiver.answer = lambda received: 404
    reply = await follow(buyer, follower | {"subscriber_id": "new"})
    assert failure(reply) == ("VALIDATION_ERROR", "notification_configs[0].url")
    assert reply["notification_configs"] == [follower | {"active": True}]


async def test_an_erased_buyer_leaves_no_subscriber_and_no_name(seller, buyer, receiver):
    await follow(buyer, subscriber(receiver, events=["capabilities.changed"]))
    await seller.buyers.erase("ann")
    await seller.jobs.run(JOB)
    assert list(await seller.shared.list("adcp.capabilities_told")) == []
