"""The package as users get it: in a new environment, away from the checkout."""

import subprocess
import sys
import zipfile

import httpx2
import pytest

from tests.support.programs import ROOT, program
from tests.support.worker import Worker

pytestmark = pytest.mark.slow


def built_wheel(folder):
    clone = folder / "clone"
    subprocess.run([program("git"), "clone", "--quiet", ROOT, clone], check=True)
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, clone]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"adcp_http/py.typed", "adcp_http/core/protocol/schemas.zip"} <= set(names)
    return str(wheel)


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_a_new_environment_serves_products(tmp_path, source):
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", source(tmp_path)]
    subprocess.run(install, check=True, capture_output=True)
    assert subprocess.run([python, "-c", "import adcp"], capture_output=True).returncode == 1

    worker = Worker(tmp_path, MCP_STATELESS="true", PYTHONPATH="")
    worker.command[0] = python
    with worker:
        token = (tmp_path / ".adcp/token").read_text().strip()
        call = {"name": "get_products", "arguments": {"buying_mode": "brief", "brief": "video"}}
        reply = httpx2.post(
            f"{worker.url}/mcp",
            json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call},
            headers={"Authorization": f"Bearer {token}"},
        )
    assert reply.json()["result"]["structuredContent"]["products"]
