"""No request holds the seller's worker, by its own size or by that of what is stored."""

import pytest

from adcp_http.seller import Seller, SellerOptions, terms
from adcp_http.seller.creatives import verdicts
from tests.seller.buyer import DISPLAY, Buyer, banner, in_days
from tests.support.bookings import Faulty
from tests.support.clock import Clock

# As much work as about a hundred ordinary buys.
HEAVY = DISPLAY | {"context": {"a": [0] * 100_000}}


@pytest.fixture
async def counted():
    seller = Seller(SellerOptions(trusted_buyers=["*"]), store=Faulty("memory://"))
    yield Buyer(seller)
    await seller.close()


def assigned(*ids):
    return {"creative_assignments": [{"creative_id": id} for id in ids]}


def steps(buy, ids):
    return [
        {"creative_id": id, "package_id": package["package_id"]}
        for package in buy["packages"]
        for id in ids
    ]


async def message(buyer, tool, **request):
    error = (await buyer.send(tool, **request))["adcp_error"]
    assert error["code"] == "INVALID_REQUEST"
    return error["message"]


async def test_a_package_that_an_update_names_again_and_again_is_shown_once(buyer):
    buy = await buyer.buy()
    named = {"package_id": buy["packages"][0]["package_id"]}
    reply = await buyer.update(buy, packages=[named | {"budget": 2000}, named | {"paused": True}])
    [shown] = reply["affected_packages"]
    assert (shown["budget"], shown["paused"]) == (2000, True)
    reply = await buyer.update(buy, packages=[named] * 201)
    assert "can have 200 packages" in reply["adcp_error"]["message"]


async def test_many_assignments_are_one_change_to_their_buy(counted):
    buy, ids = await counted.buy(*[DISPLAY] * 20), [f"c{n}" for n in range(10)]
    counted.seller.store.keys_read = 0
    reply = await counted.call(
        "sync_creatives",
        creatives=list(map(banner, ids)),
        assignments=steps(buy, [*ids, "none"]),
        validation_mode="lenient",
    )
    assert counted.seller.store.keys_read < 40
    assert len(reply["creatives"][-1]["assignment_errors"]) == 20
    after = await counted.read(buy)
    assert (after["revision"], after["status"]) == (buy["revision"] + 1, "active")
    for package in after["packages"]:
        assert [each["creative_id"] for each in package["creative_approvals"]] == ids


@pytest.mark.parametrize("inline", [True, False])
async def test_many_changed_creatives_are_one_change_to_their_buy(reviewing, inline):
    seller, buyer = reviewing, Buyer(reviewing)
    await terms.save(seller.shared, "ann", terms.BuyerTerms(trusts_creatives=True))
    ids = [f"c{n}" for n in range(10)]
    buy = await buyer.buy(*(DISPLAY | {"creatives": [banner(id)]} for id in ids))
    await terms.save(seller.shared, "ann", terms.BuyerTerms())
    renamed = [banner(id, provenance={"digital_source_type": "digital_capture"}) for id in ids]
    if inline:
        await buyer.buy(*(DISPLAY | {"creatives": [each]} for each in renamed))
    else:
        await buyer.call("sync_creatives", creatives=renamed)
    assert (await buyer.read(buy))["revision"] == buy["revision"] + 1


@pytest.mark.slow
async def test_the_largest_ordinary_requests_are_accepted(buyer):
    ids = [f"c{n}" for n in range(100)]
    await buyer.call("sync_creatives", creatives=list(map(banner, ids)))
    assert len((await buyer.buy(*[DISPLAY | assigned(*ids[:5])] * 200))["packages"]) == 200
    entry = buyer.account | {"billing": "operator"}
    accounts = [entry | {"brand": {"domain": f"b{n}.example"}} for n in range(1000)]
    reply = await buyer.call("sync_accounts", accounts=accounts)
    assert [each["action"] for each in reply["accounts"]] == ["created"] * 1000


async def test_assignments_cannot_grow_a_buy_past_its_limits(buyer):
    buy = await buyer.buy(*[DISPLAY | {"context": {"a": "x" * 697_000}}] * 3)
    id = "c" * 1000
    request = {"creatives": [banner(id, name="long")], "assignments": steps(buy, [id])}
    assert "2,097,152 bytes" in await message(buyer, "sync_creatives", **request)

    buyer.release = "3.1"
    buy = await buyer.buy(DISPLAY | assigned(*map(str, range(5000))))
    request = {"creatives": [banner()], "assignments": steps(buy, ["banner"])}
    assert "buy can have 5,000 assignments" in await message(buyer, "sync_creatives", **request)
    reply = await buyer.update(buy, new_packages=[DISPLAY | assigned("banner")])
    assert "buy can have 5,000 assignments" in reply["adcp_error"]["message"]


async def test_a_large_request_is_refused_with_its_limit(buyer):
    text, many = "video " * 50_000, [f"mb_{n}" for n in range(30_000)]
    format_id, buy = banner()["format_id"], await buyer.buy()
    feedback = {
        "media_buy_id": buy["media_buy_id"],
        "measurement_period": {"start": in_days(-2), "end": in_days(-1)},
        "performance_index": 1,
        "ext": {"a": text},
    }
    wholesale, query = {"buying_mode": "wholesale"}, "262,144 bytes"
    asks = [{"scope": "request", "ask": text}]
    long_ids = ["c" * 60_000] * 20
    dense = banner(provenance={"ext": {"a": [0] * 5000}})
    for tool, request, limit in [
        ("get_products", {"buying_mode": "brief", "brief": text}, query),
        ("get_products", {"buying_mode": "refine", "refine": asks}, query),
        ("get_products", wholesale | {"filters": {"countries": ["US"] * 60_000}}, query),
        ("list_products", {"criteria": {"product_ids": [text]}}, query),
        ("list_creative_formats", {"name_search": text}, query),
        ("get_media_buys", {"media_buy_ids": many}, query),
        ("get_media_buy_delivery", {"media_buy_ids": many}, query),
        ("provide_performance_feedback", feedback, query),
        ("list_creatives", {"filters": {"media_buy_ids": many}}, query),
        ("list_creatives", {"filters": {"media_buy_ids": many[:1001]}}, "1,000 media buys"),
        ("sync_creatives", {"creatives": [banner()], "assignments": steps(buy, many[:5001])},
         "5,000 assignments"),
        ("sync_creatives", {"creatives": [banner()], "assignments": steps(buy, long_ids)},
         "1,048,576 bytes"),
    ]:  # fmt: skip
        assert limit in await message(buyer, tool, **request)
    for packages, limit in [
        ([assigned(*many[:5001])], "5,000 assignments"),
        ([{"creatives": [banner()] * 100}] * 11, "1,000 creatives"),
        ([{"creatives": [dense]}], "5,000 JSON values"),
        ([{"creatives": [banner("c" * 1025)]}], "1,024 characters"),
        ([{"format_ids": [format_id] * 201}], "200 formats"),
    ]:
        order = buyer.order(*(DISPLAY | each for each in packages))
        assert limit in await message(buyer, "create_media_buy", **order)


async def test_a_large_account_cannot_be_named_again_and_again(buyer):
    entity = {"legal_name": "Acme", "ext": {"notes": "x" * 60_000}}
    entry = buyer.account | {"billing": "operator"}
    await buyer.call("sync_accounts", accounts=[entry | {"billing_entity": entity}])
    assert "4,194,304 bytes" in await message(buyer, "sync_accounts", accounts=[entry] * 100)


@pytest.mark.slow
async def test_a_small_request_cannot_work_through_everything_that_is_stored(buyer):
    await buyer.call("sync_creatives", creatives=[banner()])
    buys = [await buyer.buy(HEAVY | assigned("banner")) for _ in range(16)]
    everywhere = [step for buy in buys for step in steps(buy, ["other"])]
    for tool, request in [
        ("sync_creatives", {"creatives": [banner(name="new")]}),
        ("sync_creatives", {"creatives": [banner("other")], "assignments": everywhere}),
        ("list_creatives", {"filters": {"media_buy_ids": [b["media_buy_id"] for b in buys]}}),
    ]:
        assert "1,500 media buys" in await message(buyer, tool, **request)
    assert [each["name"] for each in (await buyer.call("list_creatives"))["creatives"]] == [
        "banner"
    ]

    await verdicts.review_creative(buyer.seller, buys[0]["media_buy_id"], "banner", "rejected", "")
    assert {(await buyer.read(buy))["health"] for buy in buys} == {"impaired"}


async def test_a_listing_says_when_too_many_buys_have_just_ended(buyer, monkeypatch):
    clock = Clock(monkeypatch)
    for _ in range(16):
        await buyer.running_buy(HEAVY, start_time="asap", end_time=in_days(1))
    clock.advance(2 * 86_400)
    first, second = [await buyer.call("get_media_buy_delivery") for _ in range(2)]
    assert [each["code"] for each in first["errors"]] == ["SERVICE_UNAVAILABLE"]
    assert ("errors" in second, second["media_buy_deliveries"]) == (False, [])


async def test_a_page_that_ends_early_does_not_read_on(counted):
    for _ in range(100):
        await counted.buy(DISPLAY | {"context": {"a": "x" * 18_000}})
    counted.seller.store.keys_read = 0
    request = {"status_filter": "pending_creatives", "pagination": {"max_results": 100}}
    first = await counted.call("get_media_buys", **request)
    assert counted.seller.store.keys_read < 70
    request["pagination"]["cursor"] = first["pagination"]["cursor"]
    assert len(first["media_buys"]) + len(await counted.listed(**request)) == 100


async def test_a_filter_by_assignment_counts_the_whole_library(buyer):
    await buyer.call("sync_creatives", creatives=[banner(f"c{n}") for n in range(60)])
    await buyer.buy(DISPLAY | assigned("c3", "c55"))
    for unassigned, total in (True, 58), (False, 2):
        reply = await buyer.call("list_creatives", filters={"unassigned": unassigned})
        assert reply["query_summary"]["total_matching"] == total


@pytest.mark.slow
async def test_a_report_on_several_buys_reads_a_bounded_number_of_figures():
    class AdServer:
        async def delivery(self, buy, ctx):
            row = {"package_id": buy["packages"][0]["package_id"], "impressions": 1, "spend": 1}
            return [row | {"date": "2027-01-01"}] * 25_001

    buyer = Buyer(Seller(ad_server=AdServer(), store="memory://"))
    ids = [(await buyer.buy())["media_buy_id"] for _ in range(2)]
    assert "50,000 figures" in await message(buyer, "get_media_buy_delivery", media_buy_ids=ids)
    await buyer.seller.close()


async def test_sorting_a_large_library_by_use_does_not_ask_about_each_creative(counted):
    for n in range(6):
        await counted.call("sync_creatives", creatives=[banner(f"{n} {i}") for i in range(100)])
    await counted.buy(DISPLAY | assigned("1 1", "5 5"), DISPLAY | assigned("5 5"))
    await counted.call("list_creatives")
    counted.seller.store.trips = 0
    request = {"sort": {"field": "assignment_count"}, "filters": {"unassigned": False}}
    reply = await counted.call("list_creatives", **request)
    assert counted.seller.store.trips < 30
    counts = [(c["creative_id"], c["assignments"]["assignment_count"]) for c in reply["creatives"]]
    assert counts == [("5 5", 2), ("1 1", 1)]


async def test_buys_named_by_id_are_read_together(counted):
    ids = [(await counted.buy())["media_buy_id"] for _ in range(60)][::-1]
    for tool, field, page in (
        ("get_media_buys", "media_buys", {"pagination": {"max_results": 100}}),
        ("get_media_buy_delivery", "media_buy_deliveries", {}),
    ):
        counted.seller.store.trips = 0
        reply = await counted.call(tool, media_buy_ids=["mb_none", *ids], **page)
        assert [each["media_buy_id"] for each in reply[field]] == ids
        assert counted.seller.store.trips < 20
