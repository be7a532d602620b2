"""examples/agent.py, in front of the ad server that `@adcp/sdk` ships."""

import ast
import hashlib
import hmac
import runpy
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import adcp_http
from adcp_http.core.protocol import schemas
from adcp_http.testing import TestClient, build_request
from tests.support.official_client import official_client
from tests.support.programs import ROOT
from tests.support.receiver import Receiver
from tests.support.worker import Worker, wait_for

AGENT = ROOT / "examples/agent.py"
ACCOUNT = {"account_id": "acme"}
SECRET = "s" * 32
VIDEO = {"product_id": "sports_preroll_q2_guaranteed", "pricing_option_id": "cpm", "budget": 35000}
BANNER = {"product_id": "display_medrec_run_of_site", "pricing_option_id": "cpm", "budget": 3500}
CREATIVE = {
    "creative_id": "spring",
    "name": "Spring",
    "format_kind": "html5",
    "assets": {"tag": {"asset_type": "html", "content": "<b>Spring</b>"}},
}

slow = pytest.mark.slow


def order(**fields):
    return build_request("create_media_buy", **{"account": ACCOUNT, "packages": [BANNER]} | fields)


def upload(package_id, creative=CREATIVE, **fields):
    assignments = [{"creative_id": "spring", "package_id": package_id}]
    given = {"account": ACCOUNT, "creatives": [creative], "assignments": assignments}
    return build_request("sync_creatives", **given | fields)


def reporting(url="https://buyer.example/reports", frequency="hourly"):
    authentication = {"schemes": ["HMAC-SHA256"], "credentials": SECRET}
    return {"url": url, "authentication": authentication, "reporting_frequency": frequency}


@pytest.fixture
def buyer(proxy, monkeypatch):
    for name, value in proxy.settings.items():
        monkeypatch.setenv(name, value)
    with TestClient(runpy.run_path(str(AGENT))["server"]) as client:
        yield client


def submit(buyer, **fields):
    return buyer.call("create_media_buy", order(**fields)).structured_content["task_id"]


def book(buyer, **fields):
    return buyer.approve(submit(buyer, **fields))


def report(buyer):
    buyer.run_job("report_delivery")
    return [webhook.payload["result"] for webhook in buyer.webhooks]


def error_of(response):
    error = response.structured_content["adcp_error"]
    return error["code"], error.get("field")


def test_it_is_short_and_uses_public_names_only():
    source = AGENT.read_text()
    assert len(source.splitlines()) <= 310
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    (ours,) = [node for node in imports if node.module.startswith("adcp_http")]
    assert {alias.name for alias in ours.names} <= {*adcp_http.__all__, "types"}
    assert "._" not in source and "type: ignore" not in source


@slow
def test_it_passes_strict_type_checking():
    command = [sys.executable, "-m", "mypy", "--strict", AGENT]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@slow
async def test_the_official_client_buys_uploads_and_is_sent_a_report(tmp_path, ad_server, proxy):
    settings = {
        "PYTHONPATH": f"{ROOT}:{AGENT.parent}",
        "MCP_SERVER": "agent:server",
        "MCP_AUTH_TOKENS": "ann:ann-token",
        "MCP_OUTBOUND_LOOPBACK_ONLY": "true",
    }
    with (
        Receiver() as receiver,
        Worker(
            tmp_path, flags=["--timeout-keep-alive", "600"], **settings, **proxy.settings
        ) as worker,
    ):

        def operator(*arguments):
            command = [sys.executable, "-m", "adcp_http", *arguments, "--server", "agent:server"]
            done = subprocess.run(command, env=worker.environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr

        async with official_client(f"{worker.url}/mcp", "mcp", "ann-token") as (_, call):
            products = (await call("get_products", {"buying_mode": "wholesale"}))["products"]
            prices = [product["pricing_options"][0]["fixed_price"] for product in products]
            assert prices == [35, 60, 4.5]

            request = order(packages=[VIDEO, BANNER], reporting_webhook=reporting(receiver.url))
            task_id = (await call("create_media_buy", request))["task_id"]
            assert ad_server.get("/orders")["orders"] == []
            operator("tasks", "approve", task_id)
            poll = {"task_id": task_id, "include_result": True}
            buy = (await call("get_task_status", poll))["result"]
            (placed,) = ad_server.get("/orders")["orders"]
            assert (placed["order_id"], placed["budget"]) == (buy["media_buy_id"], 38500)

            synced = await call("sync_creatives", upload(buy["packages"][1]["package_id"]))
            assert synced["creatives"][0]["action"] == "created"
            (creative,) = ad_server.get("/creatives")["creatives"]
            assert creative["snippet"] == "<b>Spring</b>"
            lines = ad_server.get(f"/orders/{placed['order_id']}/lineitems")["line_items"]
            assert [line["creative_ids"] for line in lines] == [[], [creative["creative_id"]]]

            asked = await call("get_media_buy_delivery", {"media_buy_ids": [placed["order_id"]]})
            assert asked["media_buy_deliveries"][0]["status"] == "pending_start"

        operator("jobs", "run", "report_delivery")
        sent = receiver.wait()[-1]
    signed = f"{sent.headers['x-adcp-timestamp']}.".encode() + sent.body
    digest = hmac.new(SECRET.encode(), signed, hashlib.sha256).hexdigest()
    assert sent.headers["x-adcp-signature"] == f"sha256={digest}"
    schemas.validator("3.2", "core/mcp-webhook-payload.json").validate(sent.json)
    result = sent.json["result"]
    schemas.validator("3.2", "media-buy/media-buy-delivery-webhook-result.json").validate(result)
    (delivery,) = result["media_buy_deliveries"]
    assert delivery["status"] == "active"
    assert delivery["totals"] == {"impressions": 440_000, "spend": 220 * 35 + 220 * 4.5}


@slow
def test_a_buy_keeps_the_price_at_which_it_was_submitted(buyer, proxy):
    def dearer(received, forward):
        status, headers, body = forward()
        return status, headers, body.replace(b'"cpm":4.5', b'"cpm":9')

    early = submit(buyer)
    proxy.meddle = dearer
    ids = [buy["media_buy_id"] for buy in (buyer.approve(early), book(buyer))]
    for _ in range(2):  # the ad server's own review ends at the second look
        reply = buyer.call("get_media_buy_delivery", {"media_buy_ids": ids}).structured_content
    rows = [delivery["by_package"][0] for delivery in reply["media_buy_deliveries"]]
    assert [(row["rate"], row["spend"]) for row in rows] == [(4.5, 180), (9, 360)]


@slow
@pytest.mark.parametrize("release", ["3.0", "3.1"])
def test_a_buyer_of_an_older_release_is_served(buyer, release):
    pin = {"adcp_version": release}
    assert not buyer.call("get_products", {"buying_mode": "wholesale"} | pin).is_error
    buy = book(buyer, **pin)
    named = {"agent_url": "https://creative.adcontextprotocol.org", "id": "display_300x250"}
    creative = {name: CREATIVE[name] for name in ("creative_id", "name", "assets")}
    request = upload(buy["packages"][0]["package_id"], creative | {"format_id": named}, **pin)
    assert not buyer.call("sync_creatives", request).is_error
    ids = {"media_buy_ids": [buy["media_buy_id"]]}
    assert not buyer.call("get_media_buy_delivery", ids | pin).is_error


@slow
def test_what_cannot_be_booked_is_refused_before_approval(buyer):
    def package(**changes):
        return {"packages": [BANNER, VIDEO | changes]}

    geo = {"geo_countries": ["US"]}
    daily = {"reporting_webhook": reporting(frequency="daily")}
    plain = {"reporting_webhook": reporting("http://127.0.0.1/")}
    sandbox = {"brand": {"domain": "a.example"}, "operator": "a.example", "sandbox": True}
    for fields, code, field in [
        (package(product_id="radio"), "PRODUCT_NOT_FOUND", "packages[1].product_id"),
        (package(pricing_option_id="flat"), "INVALID_REQUEST", "packages[1].pricing_option_id"),
        (package(budget=24999), "BUDGET_TOO_LOW", "packages[1].budget"),
        (package(targeting_overlay=geo), "UNSUPPORTED_FEATURE", "packages[1].targeting_overlay"),
        (package(impressions=0), "UNSUPPORTED_FEATURE", "packages[1].impressions"),
        ({"paused": True}, "UNSUPPORTED_FEATURE", "paused"),
        ({"start_time": "2098-01-01T00:00:00Z"}, "UNSUPPORTED_FEATURE", "start_time"),
        ({"end_time": "2020-01-01T00:00:00Z"}, "INVALID_REQUEST", "end_time"),
        (daily, "UNSUPPORTED_FEATURE", "reporting_webhook"),
        (plain, "INVALID_REQUEST", "reporting_webhook.url"),
        ({"account": sandbox}, "ACCOUNT_NOT_FOUND", "account"),
    ]:
        assert error_of(buyer.call("create_media_buy", order(**fields))) == (code, field)
    assert buyer.as_caller("reader", scopes=["read"]).call("create_media_buy", order()).is_error
    assert buyer.run(buyer.server.tasks.list()) == []


@slow
def test_a_buy_belongs_to_one_caller_and_account(buyer, ad_server):
    buy = book(buyer)
    ids, package_id = {"media_buy_ids": [buy["media_buy_id"]]}, buy["packages"][0]["package_id"]
    for client, account in (buyer.as_caller("rival"), ACCOUNT), (buyer, {"account_id": "other"}):
        read = client.call("get_media_buy_delivery", ids | {"account": account})
        assert error_of(read)[0] == "MEDIA_BUY_NOT_FOUND"
        assigned = client.call("sync_creatives", upload(package_id, account=account))
        assert error_of(assigned)[0] == "PACKAGE_NOT_FOUND"
    assert ad_server.get("/creatives")["creatives"] == []


@slow
def test_a_creative_is_uploaded_once_and_never_changed(buyer, ad_server):
    package_id = book(buyer)["packages"][0]["package_id"]
    actions = [
        buyer.call("sync_creatives", upload(package_id, each)).structured_content["creatives"][0]
        for each in (CREATIVE, CREATIVE, CREATIVE | {"name": "Summer"})
    ]
    assert [each["action"] for each in actions] == ["created", "unchanged", "failed"]
    assert [each["name"] for each in ad_server.get("/creatives")["creatives"]] == ["Spring"]


@slow
def test_reports_pass_over_a_failing_order_and_stop_after_the_final_one(buyer, proxy):
    failing = book(buyer, reporting_webhook=reporting())["media_buy_id"]
    book(buyer)
    end = datetime.now(UTC) + timedelta(seconds=4)
    ending = book(buyer, reporting_webhook=reporting(), end_time=end)["media_buy_id"]
    proxy.meddle = lambda received, forward: 500 if failing in received.url else forward()
    wait_for(lambda: datetime.now(UTC) > end, "the buy to end")
    report(buyer)
    proxy.meddle = lambda received, forward: forward()
    report(buyer)
    assert [
        (
            each["media_buy_deliveries"][0]["media_buy_id"],
            each["notification_type"],
            each["sequence_number"],
        )
        for each in report(buyer)
    ] == [(ending, "final", 1), (failing, "scheduled", 1), (failing, "scheduled", 2)]
