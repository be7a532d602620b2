import runpy
from pathlib import Path

from tests.seller.buyer import Buyer
from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.rpc import Rpc
from tests.support.worker import Worker

[SERVE] = examples("docs/conformance.md", "sh")
[SCENARIO] = examples("docs/conformance.md", "python")


async def test_the_sandbox_has_the_controller_for_the_test_token_alone(tmp_path):
    setting, _, app = SERVE.split()
    name, path = setting.split("=")
    request = {"scenario": "list_scenarios", "account": {"sandbox": True}}
    with Worker(tmp_path, app, **{name: ROOT / path}) as worker:
        async with Rpc(worker.url, token="demo-acme-outdoor-v1") as tester:
            allowed = await tester.call("comply_test_controller", request)
        async with Rpc(worker.url, token="demo-acme-outdoor-live-v1") as live:
            refused = await live.call("comply_test_controller", request)
    assert "seed_product" in allowed["scenarios"]
    assert refused["error"] == "FORBIDDEN"


async def test_the_scenario_moves_a_sandbox_buy(monkeypatch):
    monkeypatch.setenv("MCP_SANDBOX", "true")
    Path("agent.py").write_text(SCENARIO)
    server = runpy.run_path("agent.py")["server"]
    await server.store_for("ann").put("media_buys", "mb", {"status": "active"}, sandbox=True)
    forced = await Buyer(server).control(
        "force_media_buy_status", media_buy_id="mb", status="paused"
    )
    stored = await server.store_for("ann").get("media_buys", "mb")
    await server.close()
    assert (forced["previous_state"], stored["status"]) == ("active", "paused")
