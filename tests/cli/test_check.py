import re
import subprocess
import sys
from pathlib import Path

import pytest

from adcp_http import AdcpServer, HttpTransportOptions
from tests.operations import agent
from tests.support.operating import run_here
from tests.support.samples import product, products_reply
from tests.support.worker import environment, free_port


@pytest.fixture
def check(capsys, monkeypatch):
    def check(**variables):
        monkeypatch.setattr(agent, "server", agent.build())
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return run_here(capsys, "check", agent.NAME)

    return check


def rows(out):
    table = out.partition("\n\n")[0]
    return {name: rest for name, *rest in (re.split("  +", row) for row in table.splitlines())}


def test_each_option_is_shown_with_its_source(check):
    Path("config.toml").write_text("[security]\nrate_limit_max = 7\n[transport]\nport = 1")
    status, out, _ = check(MCP_STATELESS="true", PORT=9001)
    found = rows(out)
    assert status == 0
    assert list(found) == list(HttpTransportOptions.model_fields)
    assert found["rate_limit_max"] == ["7", "security.rate_limit_max in config.toml"]
    assert found["stateless"] == ["true", "MCP_STATELESS"]
    assert found["port"] == ["9001", "PORT"]
    assert found["server"] == [agent.NAME, "the command line"]
    assert found["host"] == ["127.0.0.1", "default"]
    assert "store.db> can be reached" in out and "create_media_buy" in out
    assert rows(check(MCP_PORT=9002)[1])["port"] == ["9002", "MCP_PORT"]


def test_a_store_out_of_reach_fails_and_no_secret_is_shown(check):
    status, out, err = check(
        MCP_STORE_URL=f"postgresql://adcp:marker-1@127.0.0.1:{free_port()}/adcp",
        MCP_AUTH_TOKENS="acme:marker-2",
        MCP_METRICS_TOKEN="marker-3-long-enough",
    )
    assert status == 1
    [line] = err.splitlines()
    assert line.startswith("adcp-http: Cannot use the store postgresql://adcp:***@")
    assert "marker" not in out + err
    assert rows(out)["auth_tokens"][0] == '{"acme": "***"}'


def test_a_shared_store_with_no_auth_fails(check, redis_url):
    status, _, err = check(MCP_STORE_URL=redis_url)
    assert status == 1 and "MCP_AUTH_TOKENS" in err
    assert check(MCP_AUTH_TOKENS="acme:token")[0] == 0


def test_what_works_but_is_probably_not_meant_is_a_warning(check):
    status, out, _ = check(MCP_TRUST_PROXIES=1, MCP_AUTH="none", MCP_STORE_URL="memory://")
    assert status == 0
    assert "MCP_TRUST_PROXIES is not a setting: did you mean MCP_TRUST_PROXY?" in out
    assert out.count("Warning: ") == 3


def test_port_is_followed_beside_a_kubernetes_service_named_mcp(check):
    status, out, _ = check(MCP_PORT="tcp://10.0.0.5:8000", MCP_SERVICE_PORT=8000, PORT=9001)
    assert (status, rows(out)["port"]) == (0, ["9001", "PORT"])
    assert "MCP_SERVICE_PORT" not in out


def test_a_file_beside_the_agent_that_is_not_read_is_named(check, monkeypatch, caplog):
    file = Path("app/config.toml").absolute()
    file.parent.mkdir()
    file.write_text("[security]\nrate_limit_max = 7")
    monkeypatch.syspath_prepend(file.parent)
    assert f"set MCP_CONFIG_FILE={file}" in check()[1]
    assert f"{file} is not read" in caplog.text
    out = check(MCP_CONFIG_FILE=file)[1]
    assert rows(out)["rate_limit_max"][0] == "7" and "is not read" not in out


def test_a_product_that_clients_would_drop_is_named(capsys, monkeypatch):
    odd = product("takeover") | {"format_ids": [{"agent_url": "https://a.example", "id": "odd"}]}
    monkeypatch.setattr(agent, "server", AdcpServer("odd", "1"))

    @agent.server.tool
    async def get_products(request):
        return products_reply(products=[product(), odd])

    status, out, _ = run_here(capsys, "check", agent.NAME)
    assert status == 0
    assert re.findall("Warning: Product '(.*?)' has no format_options", out) == ["takeover"]


def test_what_a_declared_specialism_lacks_is_named(capsys, monkeypatch):
    declared = {"specialisms": ["sales-guaranteed", "sales-proposal-mode", "signal-owned"]}
    monkeypatch.setattr(agent, "server", AdcpServer("bold", "1", capabilities=declared))

    @agent.server.tool
    async def get_products(request):
        return products_reply(products=[product() | {"delivery_type": "non_guaranteed"}])

    status, out, _ = run_here(capsys, "check", agent.NAME)
    assert status == 0
    assert re.findall("Warning: (.*) is declared, but the agent lacks (.*)", out) == [
        (
            "sales-guaranteed",
            "the tool create_media_buy, the tool sync_governance, a guaranteed product",
        ),
        ("sales-proposal-mode", "the tool create_media_buy, media_buy.supports_proposals"),
        ("signal-owned", "signals in supported_protocols, the tool get_signals"),
    ]


def test_a_name_that_the_locale_cannot_show_is_escaped():
    Path("named.py").write_text('import adcp_http; server = adcp_http.AdcpServer("caf\\xe9", "1")')
    command = [sys.executable, "-m", "adcp_http", "check", "named:server"]
    out = subprocess.check_output(command, env=environment(PYTHONIOENCODING="ascii"))
    assert b"caf\\xe9 1 serves" in out
