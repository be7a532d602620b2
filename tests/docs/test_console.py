import re
import shlex
import sys
from pathlib import Path

import pytest

from adcp_http import create_app
from tests.support.console import add_operators, desk
from tests.support.docs import examples
from tests.support.operating import run_here
from tests.support.programs import ROOT

PAGE = "docs/console.md"


def test_the_commands_run(capsys):
    run_here(capsys, "check")  # makes the store
    [script] = examples(PAGE, "sh")
    for line in script.splitlines():
        status, out, err = run_here(capsys, *shlex.split(line)[1:])
        assert status == 0 and out, err


@pytest.fixture
async def app(monkeypatch):
    Path("templates").mkdir()
    for text in *examples(PAGE, "python"), *examples(PAGE, "html"):
        Path(text.split()[1]).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    exec(Path("agent.py").read_text(), page := {})
    app = create_app(page["server"])
    await add_operators(app.server.operators)
    yield app
    await app.close()
    del sys.modules["floors"]


async def test_the_example_sets_and_removes_a_floor(app):
    async with desk(app) as at:
        assert "No floors yet" in (await at.go("/floors")).text
        assert "a/b $0.035" in (await at.press("Save", site="a/b", price="0.035")).text
        await at.press("Remove")
        assert "No floors yet" in (await at.press("Yes, remove it")).text
        assert "a/b Price: 0.035 ana" in (await at.go("/activity")).text


async def test_the_filters_give_what_the_table_says(app):
    rows = re.findall(r"^\| `(.* \\\| .*)` \| (.*) \|$", (ROOT / PAGE).read_text(), re.MULTILINE)
    source = ";".join("{{ " + expression.replace("\\", "") + " }}" for expression, _ in rows)
    Path("templates/floors.html").write_text(source)
    async with desk(app) as at:
        assert (await at.go("/floors")).text.split(";") == [shown for _, shown in rows]
    assert len(rows) > 5
