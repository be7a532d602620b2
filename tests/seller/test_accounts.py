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
    entries = [ENTRY, ENTRY, ENTRY | {"payment_terms": "net_60"}, ENTRY | {"billing": "agent"}]
    results = await synced(any_buyer, *entries, ENTRY | {"sandbox": True})
    actions = [each["action"] for each in results]
    assert actions == ["created", "unchanged", "updated", "failed", "created"]
    assert results[3]["errors"][0]["code"] == "BILLING_NOT_SUPPORTED"
    [live] = await listed(any_buyer, sandbox=False)
    assert (live["billing"], live["payment_terms"]) == ("operator", "net_60")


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
