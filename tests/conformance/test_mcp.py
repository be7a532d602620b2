"""The official MCP conformance suite, with no expected failures."""

import re
import shutil
import subprocess

import pytest
import yaml

from tests.support.programs import CACHE, missing, npm_packages
from tests.support.worker import Worker

pytestmark = pytest.mark.slow

SUITE = "@modelcontextprotocol/conformance"


def node_22():
    for node in filter(None, (shutil.which(name) for name in ("node", CACHE / "node22/bin/node"))):
        version = subprocess.run([node, "--version"], capture_output=True, text=True).stdout
        if int(version.lstrip("v").split(".")[0]) >= 22:
            return node
    return missing("the suite needs Node 22 or later, on PATH or in .cache/node22/bin")


@pytest.mark.parametrize(("revision", "count"), [("2025-11-25", 30), ("2026-07-28", 37)])
def test_every_required_scenario_passes(tmp_path, revision, count):
    node = node_22()
    suite = npm_packages("mcp-conformance", f"{SUITE}@0.2.0-alpha.12") / "node_modules" / SUITE
    required = yaml.safe_load((suite / "requirements" / f"{revision}.yaml").read_text())["server"]
    with Worker(
        tmp_path, MCP_SERVER="tests.conformance.mcp_fixture:server", MCP_AUTH="none"
    ) as worker:
        options = ["--url", f"{worker.url}/mcp", "--requirements", revision]
        command = [node, suite / "dist/index.js", "server", *options]
        run = subprocess.run(command, capture_output=True, text=True)

    passed = re.findall(r"^✓ (\S+): [1-9]\d* passed, 0 failed", run.stdout, re.MULTILINE)
    assert len(required) == count
    assert [name for name in required if name not in passed] == [], run.stdout + run.stderr
    assert run.returncode == 0
