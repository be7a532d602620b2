import json
import shlex
import sys
from pathlib import Path

import pytest

from adcp_http.middleware.buyers import roster
from adcp_http.testing import TestClient
from tests.support.docs import examples
from tests.support.operating import run_here

PAGE = "docs/buyers.md"
[AGENT] = examples(PAGE, "python")


@pytest.fixture(autouse=True)
def no_worker_to_wait_for(monkeypatch):
    monkeypatch.setattr(roster, "USABLE_SECONDS", 0)


def test_the_commands_run_in_order(capsys, monkeypatch):
    Path("contracts.py").write_text(AGENT)
    monkeypatch.setenv("MCP_SERVER", "contracts:server")
    for line in "".join(examples(PAGE, "sh")).splitlines():
        status, out, err = run_here(capsys, *shlex.split(line)[1:])
        del sys.modules["contracts"]
        assert status == 0 and out, err
    assert json.loads(Path("nike.json").read_text())["buyer"]["limit"] == "20/minute"


def test_the_hooks_object_export_and_erase():
    exec(AGENT, page := {})
    server = page["server"]
    with TestClient(server) as client:
        client.run(server.buyers.add("nike"))
        client.run(server.shared.put("contracts", "nike", {"owed": 5}))
        assert client.run(server.buyers.export("nike"))["agent"] == {"contract": {"owed": 5}}
        with pytest.raises(ValueError, match="nike still owes 5"):
            client.run(server.buyers.erase("nike"))
        client.run(server.shared.put("contracts", "nike", {"owed": 0}))
        assert "six years" in client.run(server.buyers.erase("nike")).kept[0]
        assert client.run(server.shared.get("contracts", "nike")) is None
