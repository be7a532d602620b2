import pytest

from adcp_http import AdcpServer, AuthInfo, HttpTransportOptions, UnknownTool, create_app
from adcp_http.seller import Seller
from tests.seller.buyer import OTHER_ACCOUNT, SANDBOX_ACCOUNT, Buyer
from tests.support.rpc import Rpc
from tests.support.samples import buy_reply


@pytest.fixture(params=["3.0", "3.1", "3.2"])
def tester(request, sandbox):
    return Buyer(sandbox, account=SANDBOX_ACCOUNT, release=request.param)


async def test_the_controller_does_not_exist_by_default(seller, buyer):
    assert "comply_test_controller" not in [tool["name"] for tool in seller.tool_list()]
    assert "compliance_testing" not in await buyer.call("get_adcp_capabilities", account=None)
    with pytest.raises(UnknownTool):
        await seller.invoke("comply_test_controller", {"scenario": "list_scenarios"}, AuthInfo("a"))


async def test_forced_statuses_obey_the_status_machine(tester):
    buy = {"media_buy_id": (await tester.running_buy())["media_buy_id"]}
    forced = await tester.control("force_media_buy_status", **buy, status="completed")
    assert (forced["previous_state"], forced["current_state"]) == ("active", "completed")
    refused = await tester.control("force_media_buy_status", **buy, status="active")
    assert (refused["error"], refused["current_state"]) == ("INVALID_TRANSITION", "completed")
    assert (await tester.control("force_media_buy_status", **buy))["error"] == "INVALID_PARAMS"
    assert (await tester.control("make_coffee"))["error"] == "UNKNOWN_SCENARIO"
    declared = await tester.call("get_adcp_capabilities", account=None)
    assert "force_media_buy_status" in declared["compliance_testing"]["scenarios"]


async def test_a_suspended_account_cannot_buy(tester):
    await tester.buy()
    [account] = (await tester.call("list_accounts"))["accounts"]
    await tester.control(
        "force_account_status", account_id=account["account_id"], status="suspended"
    )
    assert (await tester.refusal("create_media_buy", **tester.order()))[0] == "ACCOUNT_SUSPENDED"


async def test_simulated_delivery_adds_up_and_simulated_spend_replaces(tester):
    buy = {"media_buy_id": (await tester.buy())["media_buy_id"]}
    for _ in range(2):
        spend = {"amount": 5, "currency": "USD"}
        await tester.control("simulate_delivery", **buy, impressions=100, reported_spend=spend)
    assert (await tester.delivery(buy))["totals"] == {"impressions": 200, "spend": 10}
    await tester.control("simulate_budget_spend", **buy, spend_percentage=95)
    assert (await tester.delivery(buy))["totals"] == {"impressions": 200, "spend": 950}


async def test_a_forced_arm_is_used_once_and_by_the_sandbox_alone(sandbox, tester, buyer):
    await tester.control("force_create_media_buy_arm", arm="submitted", task_id="task_forced")
    assert "media_buy_id" in await buyer.buy()
    assert (await tester.buy())["task_id"] == "task_forced"
    assert "media_buy_id" in await tester.buy()
    done = {"task_id": "task_forced", "result": buy_reply()}
    assert (await Buyer(sandbox, "bob").control("force_task_completion", **done))[
        "error"
    ] == "NOT_FOUND"
    assert (await tester.control("force_task_completion", **done))["current_state"] == "completed"


async def test_live_data_is_out_of_the_controllers_reach(sandbox, buyer):
    live = await buyer.running_buy()
    buy, before = {"media_buy_id": live["media_buy_id"]}, await buyer.read(live)
    [account] = (await buyer.call("list_accounts"))["accounts"]
    account = {"account_id": account["account_id"]}
    task = await buyer.buy(
        {"product_id": "homepage_takeover", "pricing_option_id": "cpm", "budget": 6000}
    )
    attempts = [
        await buyer.control("force_media_buy_status", **buy, status="canceled"),
        await buyer.control("simulate_delivery", **buy, impressions=1),
        await buyer.control("force_creative_status", creative_id="banner", status="rejected"),
        await buyer.control("force_account_status", **account, status="closed"),
        await buyer.control("force_task_completion", task_id=task["task_id"], result=buy_reply()),
        await buyer.control("seed_media_buy", **buy),
        await buyer.control("seed_account", **account),
        await Buyer(sandbox, account=account).control("list_scenarios"),
        await Buyer(sandbox, account={}).control("list_scenarios"),
    ]
    assert [each["error"] for each in attempts] == ["NOT_FOUND"] * 5 + ["FORBIDDEN"] * 4
    assert await buyer.read(live) == before

    price = {"pricing_option_id": "cpm", "fixed_price": 0.01}
    await buyer.control("seed_product", product_id="cheap", fixture={"pricing_options": [price]})
    assert await Buyer(sandbox, account=SANDBOX_ACCOUNT).found("cheap") == ["cheap"]
    assert "cheap" not in await buyer.found("cheap")


@pytest.mark.parametrize(
    "fixture", [{"pricing_options": 3}, {"format_ids": [7]}, {"name": []}, {"format_options": [{}]}]
)
async def test_a_fixture_that_would_break_discovery_is_refused(sandbox, fixture):
    tester = Buyer(sandbox, "tester")
    refused = await tester.control("seed_product", product_id="p", fixture=fixture)
    assert refused["error"] == "INVALID_PARAMS"


async def test_reset_forgets_the_sandbox_and_keeps_the_rest():
    seller = Seller()
    seller.bind(HttpTransportOptions(sandbox=True))
    live, test = Buyer(seller), Buyer(seller, account=SANDBOX_ACCOUNT)
    kept, gone = await live.running_buy(), await test.running_buy()
    await seller.compliance.reset()
    left = await live.read(kept), await test.read(gone), await live.call("list_accounts")
    await seller.close()
    assert left[0]["status"] == "pending_creatives" and left[1] is None
    assert [account["sandbox"] for account in left[2]["accounts"]] == [False]


async def test_any_agents_scenario_sees_only_sandbox_documents():
    server = AdcpServer("agent", "1", store="memory://")
    server.bind(HttpTransportOptions(sandbox=True))

    @server.compliance.scenario
    async def peek(params, ctx):
        return {"message": str(await ctx.store.get("notes", "live"))}

    await server.store_for("ann").put("notes", "live", "private")
    by_key, by_id = Buyer(server), Buyer(server, account={"account_id": "mine"})
    replies = await by_key.control("peek"), await by_id.control("peek")
    await server.close()
    assert (replies[0]["message"], replies[1]["error"]) == ("None", "FORBIDDEN")


async def test_a_sandbox_buy_with_a_signed_webhook_is_a_task_that_is_already_done(sandbox, buyer):
    tester = Buyer(sandbox, "tester")
    webhook = {"push_notification_config": {"url": "https://buyer.example/a", "operation_id": "o"}}
    task = await tester.buy(**webhook)
    polled = await tester.call("get_task_status", task_id=task["task_id"], include_result=True)
    assert (task["status"], polled["status"]) == ("submitted", "completed")
    assert (await tester.read(polled["result"]))["total_budget"] == 1000
    assert "media_buy_id" in await buyer.buy(**webhook)


async def test_a_forced_arm_waits_for_its_account_and_for_a_brief(sandbox):
    ours, other = (
        Buyer(sandbox, account=SANDBOX_ACCOUNT | {"operator": o}) for o in ("a.ex", "b.ex")
    )
    await ours.control("force_get_products_arm", arm="submitted", task_id="task_forced")
    assert await other.found("video") == ["video_preroll"]
    assert len(await ours.found()) == 4
    task = await ours.call("get_products", buying_mode="brief", brief="video")
    assert task["task_id"] == "task_forced"


@pytest.mark.parametrize(("caller", "account"), [("ann", {}), ("tester", OTHER_ACCOUNT)])
async def test_an_arm_with_no_account_or_with_test_credentials_is_for_any_sandbox_account(
    caller, account
):
    server = AdcpServer("agent", "1", store="memory://")

    @server.tool
    async def create_media_buy(request):
        return buy_reply()

    server.bind(HttpTransportOptions(sandbox=True, sandbox_callers=["tester"]))
    await Buyer(server, caller, account, "3.0").control(
        "force_create_media_buy_arm", arm="submitted", task_id="task_forced"
    )
    reply = await Buyer(server, caller, SANDBOX_ACCOUNT).buy()
    await server.close()
    assert reply["task_id"] == "task_forced"


@pytest.mark.parametrize(
    ("is_local", "release", "named"),
    [(True, "3.0", True), (True, "3.1", False), (False, "3.0", False)],
)
async def test_keys_on_plain_http_are_named_only_on_loopback_and_in_3_0(
    seller, is_local, release, named
):
    app = create_app(seller, HttpTransportOptions(outbound_loopback_only=is_local))
    async with Rpc(app=app) as rpc:
        declared = await rpc.call("get_adcp_capabilities", {"adcp_version": release})
        assert ("identity" in declared) == named
        if named:
            assert (await rpc.http.get(declared["identity"]["brand_json_url"])).json()["agents"]


async def test_an_id_can_be_seeded_again_only_with_the_same_fixture(sandbox):
    async def seed(name, release="3.1"):
        fixture = {"name": name, "pricing_options": [{"pricing_option_id": "p", "fixed_price": 1}]}
        tester = Buyer(sandbox, "tester", release=release)
        return await tester.control("seed_product", product_id="seeded", fixture=fixture)

    assert (await seed([]))["error"] == "INVALID_PARAMS"
    assert (await seed("Alpha"))["success"] and (await seed("Alpha"))["success"]
    refused = await seed("Beta")
    assert refused["error"] == "INVALID_PARAMS" and "another name" in refused["error_detail"]
    assert await Buyer(sandbox, "tester").found("alpha") == ["seeded"]
    assert (await seed("Beta", "3.2"))["success"]


async def test_a_search_can_be_forced_to_be_rejected_once(sandbox):
    tester, why = Buyer(sandbox, account=SANDBOX_ACCOUNT), {"reason": "No", "suggestions": ["Ask"]}
    forced = await tester.control("force_get_products_arm", arm="rejected", **why)
    assert forced["forced"] == {"arm": "rejected", **why}
    assert await Buyer(sandbox, account=SANDBOX_ACCOUNT, release="3.1").found("video")
    reply = await tester.call("get_products", buying_mode="brief", brief="video")
    assert reply == {"status": "rejected", "adcp_version": "3.2", **why}
    assert await tester.found("video")


async def test_delivery_is_simulated_on_the_day_that_is_given(sandbox):
    tester, buy = Buyer(sandbox, account=SANDBOX_ACCOUNT), {"media_buy_id": "seeded"}
    package = {"package_id": "p", "budget": 100, "creative_assignments": ["banner"]}
    fixture = {"start_time": "2026-01-01T00:00:00Z", "packages": [package]}
    await tester.control("seed_media_buy", **buy, fixture=fixture)
    assert (await tester.read(buy))["packages"][0]["creative_assignments"] == [
        {"creative_id": "banner"}
    ]
    for day in (14, 15, 16):
        date = f"2026-04-{day}"
        await tester.control("simulate_delivery", **buy, impressions=day, delivery_date=date)
    report = await tester.delivery(buy, start_date="2026-04-15", end_date="2026-04-16")
    assert report["totals"]["impressions"] == 15


async def test_a_direct_buy_is_prepared_only_for_a_product_on_sale(sandbox):
    tester, probe = Buyer(sandbox, account=SANDBOX_ACCOUNT), "compact_direct_buy_lifecycle_probe"
    ready = await tester.control(probe, operation="prepare", product_id="video_preroll")
    assert ready["simulated"] == {"prepared": True, "product_id": "video_preroll"}
    assert (await tester.control(probe, operation="prepare", product_id="x"))[
        "error"
    ] == "NOT_FOUND"
