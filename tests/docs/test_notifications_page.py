import asyncio
import json
import runpy
from pathlib import Path

import pytest

from adcp_http import HttpTransportOptions
from adcp_http.seller import Seller
from tests.docs.test_seller import shell
from tests.seller.buyer import Buyer
from tests.seller.test_notifications import echo, heard, subscribe, subscriber
from tests.support.docs import examples
from tests.support.receiver import Receiver

COMMANDS = examples("docs/stock.md", "sh")[-1]
AGENT, _ = examples("docs/webhooks.md", "python")


async def test_the_agent_tells_a_subscriber_that_its_account_is_suspended():
    Path("agent.py").write_text(AGENT)
    page = runpy.run_path("agent.py")
    server = page["server"]
    server.bind(HttpTransportOptions(outbound_loopback_only=True, store_url="memory://"))
    with Receiver(answer=echo) as receiver:
        events = ["account.status_changed", "creative.purged"]
        account = await subscribe(Buyer(server), subscriber(receiver, events=events))
        await page["suspend"]("ann", account["account_id"])
        _, event = await heard(server, receiver)
    await server.close()
    assert event["status"] == "suspended"


@pytest.mark.slow
async def test_a_command_queues_the_event_for_a_worker_to_send(monkeypatch):
    monkeypatch.setenv("MCP_OUTBOUND_LOOPBACK_ONLY", "true")
    Path("catalogue.toml").write_text(examples("docs/catalogue.md", "toml")[0])
    seller = Seller()
    with Receiver(answer=echo) as receiver:
        id = (await subscribe(Buyer(seller), subscriber(receiver)))["account_id"]
        settings = {"BUYER": "ann", "ACCOUNT": id, "MCP_OUTBOUND_LOOPBACK_ONLY": "true"}
        ran = await asyncio.to_thread(shell, COMMANDS, **settings)
        _, event = await heard(seller, receiver)
    await seller.close()
    listed, changed = map(json.loads, ran.stdout.splitlines())
    assert (listed["account_id"], listed["status"]) == (id, "active")
    assert changed["status"] == event["status"] == "payment_required"
