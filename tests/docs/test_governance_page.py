import json
import subprocess
import sys

import pytest

from adcp_http import BuyerIdentity, HttpTransportOptions
from tests.seller.conftest import trusted_agent as trusted_agent
from tests.seller.test_governance import Governed, code
from tests.support.docs import examples
from tests.support.governance import BUYER_URL
from tests.support.worker import environment


async def test_the_example_buys_only_what_is_approved(trusted_agent):
    exec(examples("docs/governance.md", "python")[0], page := {})
    server = page["server"]
    server.bind(HttpTransportOptions(outbound_loopback_only=True, store_url="memory://"))
    await (buyer := Governed(server)).register(trusted_agent)
    page["KNOWN"]["ann"] = BuyerIdentity(trusted_agent.domain, BUYER_URL)
    declared = await buyer.call("get_adcp_capabilities", account=None)
    assert declared["adcp"]["governance_enforcement"]["tasks"][0]["task"] == "create_media_buy"
    assert code(await buyer.purchase()) is None
    trusted_agent.verdict = "denied"
    assert code(await buyer.purchase()) == "GOVERNANCE_DENIED"
    assert len(await server.store_for("ann").list("buys")) == 1
    await server.close()


@pytest.mark.slow
def test_the_command_records_who_the_buyer_is():
    [command] = examples("docs/governance.md", "sh")
    script = f"python -m adcp_http buyers add agency >&2\n{command}"
    script = script.replace("python ", f"'{sys.executable}' ")
    env = environment(MCP_SERVER="adcp_http.seller:server")
    ran = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["agreed"]["domain"] == "agency.example"
