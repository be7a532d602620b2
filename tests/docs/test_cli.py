import shlex
import sys
from pathlib import Path

import httpx2
import pytest

from tests.support.docs import examples
from tests.support.operating import Served, run_here

LINES = [shlex.split(line) for text in examples("docs/cli.md", "sh") for line in text.splitlines()]


@pytest.mark.parametrize("words", LINES, ids=" ".join)
@pytest.mark.slow
def test_each_command_runs(words, tmp_path, capsys):
    Path("seller.py").write_text("from tests.operations.agent import build\nserver = build()")
    if words[1] == "serve":
        with Served(tmp_path, *words[2:]) as worker:
            assert httpx2.get(f"{worker.url}/ready", timeout=60).status_code == 200
        return
    run_here(capsys, "check", "seller:server")  # makes the store
    words = [*words, "--server", "seller:server"] if "seller:server" not in words else words
    status, out, err = run_here(capsys, *words[1:])
    del sys.modules["seller"]
    assert status == 0 and out, err
