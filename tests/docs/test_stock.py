import json
import subprocess
import sys

import pytest

from tests.seller.test_stock import catalogue
from tests.support.docs import examples
from tests.support.worker import environment

BLOCKING, AGREEING, _ = examples("docs/stock.md", "sh")


@pytest.mark.slow
def test_the_commands_block_stock_and_set_terms():
    script = f"python -m adcp_http check >&2\n{BLOCKING}{AGREEING}"
    script = script.replace("python ", f"'{sys.executable}' ")
    env = environment(MCP_CATALOGUE=catalogue())
    ran = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    misspelt = [sys.executable, "-m", "adcp_http.seller", "terms", "amce", "--credit-limit", "1"]
    refused = subprocess.run(misspelt, env=env, capture_output=True, text=True)
    assert refused.returncode == 1 and "No buyer is known as 'amce'" in refused.stderr
    _, _, stock, _, terms = map(json.loads, ran.stdout.splitlines())
    assert [day["impressions_left"] for day in stock["days"]] == [6_000, 10_000]
    assert terms["credit"] == [{"currency": "USD", "limit": "20000", "owed": "0.00"}]
    assert (terms["payment_terms"], terms["agreed"]["rates"]) == (
        "net_60",
        {"box": {"cpm": "8.50"}},
    )
