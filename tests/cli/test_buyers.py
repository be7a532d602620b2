import io
import json
import sys
from pathlib import Path

import pytest

from adcp_http.middleware.buyers import roster
from tests.support.operating import run_here


@pytest.fixture
def buyers(capsys, monkeypatch):
    Path("shop.py").write_text("from tests.operations.agent import build\nserver = build()")
    monkeypatch.setenv("MCP_SERVER", "shop:server")
    monkeypatch.setattr(roster, "USABLE_SECONDS", 0)

    def run(*words):
        try:
            return run_here(capsys, "buyers", *words)
        finally:
            sys.modules.pop("shop", None)

    return run


def test_every_action_has_json_on_every_store(buyers, store_url, monkeypatch):
    def run(*words):
        status, out, err = buyers(*words, "--json")
        assert status == 0, err
        return json.loads(out)

    monkeypatch.setenv("MCP_STORE_URL", store_url)
    added = run("add", "nike", "--scopes", "read,buy", "report", "--limit", "20/minute")
    assert (added["scopes"], added["limit"]) == (["read", "buy", "report"], "20/minute")
    assert run("list") == [{name: value for name, value in added.items() if name != "token"}]
    changed = run("change", "nike", "--no-limit")
    assert (changed["scopes"], changed["limit"]) == (added["scopes"], None)
    assert run("change", "nike", "--all-scopes")["scopes"] is None
    rotated = run("rotate", "nike", "--overlap", "90m")
    assert rotated["token"] != added["token"] and rotated["old_token_expires_at"]
    statuses = [run(verb, "nike")["status"] for verb in ("suspend", "resume", "revoke")]
    assert statuses == ["suspended", "active", "revoked"]
    assert run("export", "nike")["buyer"]["status"] == "revoked"
    assert any("operators" in kept for kept in run("erase", "nike", "--yes")["kept"])


def test_stdout_holds_the_token_alone(buyers):
    status, out, err = buyers("add", "nike")
    assert status == 0 and out.startswith("adcp_") and len(out.split()) == 1
    assert "Made a new store" in err and out.strip() not in err + buyers("list")[1]
    assert "no token" in buyers("add", "puma", "--no-token")[1]


@pytest.mark.parametrize(
    ("typed", "status"), [("nike\n", "erased"), ("y\n", "active"), ("", "active")]
)
def test_erasing_asks_for_the_name(buyers, monkeypatch, typed, status):
    buyers("add", "nike")
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert buyers("erase", "nike")[0] == (status == "active")
    assert json.loads(buyers("list", "--json")[1])[0]["status"] == status


def test_an_export_is_private_and_overwrites_nothing(buyers):
    buyers("add", "nike")
    assert buyers("export", "nike", "--output", "nike.json")[0] == 0
    assert Path("nike.json").stat().st_mode & 0o077 == 0
    assert "File exists" in buyers("export", "nike", "--output", "nike.json")[2]
    assert json.loads(Path("nike.json").read_text())["name"] == "nike"


def test_mistakes_get_one_line(buyers, monkeypatch):
    monkeypatch.setenv("MCP_AUTH_TOKENS", "fixed:secret")
    buyers("add", "nike")
    for words, problem in [
        ("add fixed", "cannot be both"),
        ("add puma --limit fast", "such as 20/minute"),
        ("revoke fixed", "its token is in MCP_AUTH_TOKENS"),
        ("change nike", "Say what to change"),
        ("erase nkie", "Nothing is held"),
    ]:
        status, out, err = buyers(*words.split())
        assert (status, out, err.count("\n")) == (1, "", 1) and problem in err


def test_the_wrong_folder_gets_no_store(buyers, monkeypatch):
    monkeypatch.delenv("MCP_SERVER")
    monkeypatch.setattr("adcp_http.loading.REFERENCE_SELLER", "shop:server")
    status, _, err = buyers("add", "nike")
    assert status == 1 and "There is no store" in err and not Path(".adcp").exists()
