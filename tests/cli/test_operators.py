import asyncio
import json
import sys

import pytest

from adcp_http.cli import operators as command
from adcp_http.core.operators import Operators
from adcp_http.store import open_store
from tests.support.operating import run_here

STORE = "sqlite:///store.db"


@pytest.fixture(autouse=True)
def agent(monkeypatch, capsys, tmp_path):
    (tmp_path / "own.py").write_text(
        f"from tests.operations.agent import build\nserver = build({STORE!r})"
    )
    monkeypatch.setenv("MCP_SERVER", "own:server")
    run_here(capsys, "check")
    yield
    del sys.modules["own"]


def signs_in(name, password):
    async def attempt():
        store = open_store(STORE)
        try:
            return bool(await Operators(store).sign_in(name, password, client="here"))
        finally:
            await store.close()

    return asyncio.run(attempt())


def test_adding_listing_and_removing(capsys):
    _, password, _ = run_here(capsys, "operators", "add", "ana@news.example", "--view-only")
    assert signs_in("Ana@news.example", password.strip())
    [listed] = json.loads(run_here(capsys, "operators", "list", "--json")[1])
    assert (listed["name"], listed["view_only"]) == ("ana@news.example", True)
    for arguments, problem in [
        (["add", "ANA@news.example"], "already an operator"),
        (["add", "<b>"], "cannot be an operator's name"),
        (["remove", "bob"], "no operator named 'bob'"),
    ]:
        status, _, err = run_here(capsys, "operators", *arguments)
        assert status == 1 and problem in err
    assert run_here(capsys, "operators", "remove", "ana@news.example")[0] == 0
    assert not signs_in("ana@news.example", password.strip())


def test_at_a_terminal_the_password_is_asked_for_twice_and_not_printed(capsys, monkeypatch):
    typed = iter(["short", "short", "a long pass phrase", "a typo", *["a long pass phrase"] * 2])
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(command, "getpass", lambda prompt: next(typed))
    assert "12 characters" in run_here(capsys, "operators", "add", "ana")[2]
    assert "differ" in run_here(capsys, "operators", "add", "ana")[2]
    status, out, err = run_here(capsys, "operators", "add", "ana")
    assert status == 0 and "phrase" not in out + err
    assert signs_in("ana", "a long pass phrase")
