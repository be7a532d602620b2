import pytest

from tests.seller.buyer import Buyer
from tests.support.samples import ACCOUNT

ENTRY = ACCOUNT | {"billing": "operator"}


async def synced(buyer, *entries, **more):
    return (await buyer.call("sync_accounts", accounts=list(entries), **more))["accounts"]


async def listed(buyer, **request):
    return (await buyer.call("list_accounts", **request))["accounts"]


async def test_an_account_is_opened_by_a_buy_but_not_by_looking(seller, any_buyer):
    await any_buyer.found("video")
    assert await listed(any_buyer) == []
    buy = await any_buyer.buy()
    [account] = await listed(any_buyer)
    by_id = {"account_id": account["account_id"]}
    assert await Buyer(seller, account=by_id).read(buy)
    assert (await Buyer(seller, "bob", by_id).refusal("get_media_buys"))[0] == "ACCOUNT_NOT_FOUND"


async def test_accounts_are_synced_one_by_one(any_buyer):
    assert (await synced(any_buyer, ENTRY, dry_run=True))[0]["action"] == "created"
    entries = [ENTRY, ENTRY, ENTRY | {"payment_terms": "net_30"}, ENTRY | {"billing": "agent"}]
    results = await synced(any_buyer, *entries, ENTRY | {"sandbox": True})
    actions = [each["action"] for each in results]
    assert actions == ["created", "unchanged", "updated", "failed", "created"]
    assert results[3]["errors"][0]["code"] == "BILLING_NOT_SUPPORTED"
    [live] = await listed(any_buyer, sandbox=False)
    assert (live["billing"], live["payment_terms"]) == ("operator", "net_30")


async def test_secrets_are_not_shown_again_and_no_subscriber_is_left_waiting(buyer):
    entity = {"legal_name": "Buyer Ltd", "bank": {"account_holder": "secret"}}
    subscriber = {
        "subscriber_id": "s",
        "url": "https://buyer.example/hook",
        "event_types": ["creative.purged"],
        "authentication": {"schemes": ["Bearer"], "credentials": "secret" * 6},
    }
    paused = ENTRY | {
        "billing_entity": entity,
        "notification_configs": [subscriber | {"active": False}],
    }
    kept, refused = await synced(buyer, paused, ENTRY | {"notification_configs": [subscriber]})
    assert kept["notification_configs"][0]["subscriber_id"] == "s"
    assert refused["errors"][0]["code"] == "UNSUPPORTED_FEATURE"
    assert "secret" not in str([kept, await listed(buyer)])


def in_countries(*codes):
    return ACCOUNT | {"brand": ACCOUNT["brand"] | {"countries": list(codes)}}


async def test_countries_in_any_order_are_part_of_an_account(seller):
    accounts = [in_countries("US"), ACCOUNT, in_countries("DE", "AT")]
    key = {"idempotency_key": "one-key-for-every-account"}
    buys = [(await Buyer(seller, account=each).buy(**key))["media_buy_id"] for each in accounts]
    for account, buy in zip([*accounts[:2], in_countries("AT", "DE")], buys, strict=True):
        assert await Buyer(seller, account=account).listed(status_filter="pending_creatives") == [
            buy
        ]
    assert len({each["account_id"] for each in await listed(Buyer(seller))}) == 3


def refusal(result):
    assert result["action"] == "failed"
    return result["errors"][0]["code"], result["errors"][0]["field"]


async def test_a_buyer_cannot_grant_itself_payment_terms(any_buyer):
    [refused] = await synced(any_buyer, ENTRY | {"payment_terms": "net_90"})
    assert refusal(refused) == ("PAYMENT_TERMS_NOT_SUPPORTED", "payment_terms")
    assert await listed(any_buyer) == []
    [opened] = await synced(any_buyer, ENTRY)
    assert opened["payment_terms"] == "net_30"


async def test_a_change_of_settings_raises_the_revision_and_a_stale_one_changes_nothing(buyer):
    def named(name, **more):
        return {"account": ACCOUNT, "billing_entity": {"legal_name": name}, **more}

    results = await synced(buyer, ENTRY, named("One"), named("One"), named("Two", revision=1))
    assert [each.get("revision") for each in results] == [1, 2, 2, None]
    assert (refusal(results[3]), results[3]["status"]) == (("CONFLICT", "revision"), "active")
    await synced(buyer, named("Dry", revision=2), dry_run=True)
    [account] = await listed(buyer)
    assert (account["revision"], account["billing_entity"]["legal_name"]) == (2, "One")
    assert (await synced(buyer, named("Two", revision=2)))[0]["revision"] == 3


async def test_a_change_of_settings_opens_no_account(buyer):
    [result] = await synced(buyer, {"account": ACCOUNT, "payment_terms": "net_30"})
    assert refusal(result) == ("UNSUPPORTED_PROVISIONING", "account")
    assert await listed(buyer) == []


async def test_a_unit_can_be_renamed(buyer):
    await synced(buyer, *(ENTRY | {"operator_unit": {"id": "7", "name": n}} for n in "AB"))
    assert [each["operator_unit"]["name"] for each in await listed(buyer)] == ["B"]


@pytest.mark.parametrize("url", ["ftp://127.0.0.1/a", "https://127.0.0.1/a", "http://a.example/"])
async def test_the_url_of_a_paused_subscriber_is_checked(buyer, url):
    paused = {"subscriber_id": "s", "url": url, "event_types": ["creative.purged"], "active": False}
    [result] = await synced(buyer, ENTRY | {"notification_configs": [paused]})
    assert refusal(result) == ("INVALID_REQUEST", "notification_configs[0].url")


async def test_every_account_is_in_the_publishers_time_zone(seller, buyer):
    zone = seller.catalogue.latest.publisher.timezone
    declared = await buyer.call("get_adcp_capabilities", account=None)
    assert declared["account"]["timezone"] == {"mode": "seller_fixed", "fixed_timezone": zone}
    opened, refused = await synced(buyer, ENTRY, ENTRY | {"timezone": "Asia/Tokyo"})
    assert (opened["timezone"], refused["errors"][0]["field"]) == (zone, "timezone")
    assert [each["timezone"] for each in await listed(buyer)] == [zone]


async def test_a_unit_can_be_renamed_and_no_more(buyer):
    [opened] = await synced(buyer, ENTRY | {"operator_unit": {"id": "east", "name": "Old"}})
    identity = {"operator": ACCOUNT["operator"], "operator_unit": {"id": "east", "name": "New"}}
    entry = {"account": {"account_id": opened["account_id"]}, "revision": 1}

    [tried] = await synced(buyer, entry | {"operator_identity": identity}, dry_run=True)
    assert (tried["operator_unit"]["name"], tried["revision"]) == ("Old", 1)
    assert tried["identity_change_preview"]["outcome"] == "would_apply"
    for other in ({"operator": "other.example"}, {"operator_unit": {"id": "west"}}):
        [refused] = await synced(buyer, entry | {"operator_identity": identity | other})
        assert refused["errors"][0]["field"] == "operator_identity"
    await synced(buyer, entry | {"operator_identity": identity})
    [account] = await listed(buyer)
    assert (account["operator_unit"], account["revision"]) == (identity["operator_unit"], 2)


@pytest.mark.parametrize("event", ["scheduled", "window_update", "capabilities.changed"])
async def test_an_event_that_is_not_an_accounts_fails_that_account_alone(buyer, event):
    subscriber = {"subscriber_id": "a", "url": "https://a.example/", "active": False}
    wrong = ENTRY | {"notification_configs": [subscriber | {"event_types": [event]}]}
    refused, opened = await synced(buyer, wrong, ENTRY | {"operator": "other.example"})
    assert (refused["action"], opened["action"]) == ("failed", "created")
    assert refused["errors"][0]["field"] == "notification_configs[0].event_types[0]"
