import json
import re
import subprocess
import sys
from pathlib import Path

from tests.operations.agent import NAME
from tests.support.docs import examples
from tests.support.operating import Served, logged_calls
from tests.support.programs import ROOT, program
from tests.support.worker import environment

PAGE = "docs/operations.md"
CALL = """
import asyncio
from adcp_http import create_app
from tests.operations.agent import server
create_app(server)
asyncio.run(server.invoke("get_adcp_capabilities"))
"""


def test_the_logging_and_tracing_examples_see_a_call():
    command = [sys.executable, "-c", "".join(examples(PAGE, "python")) + CALL]
    ran = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert ran.stderr == ""
    assert json.loads(ran.stdout)["name"] == "get_adcp_capabilities"
    [line], [shown] = logged_calls(Path("calls.log").read_text()), examples(PAGE, "json")
    assert list(line) == list(json.loads(shown))


def test_the_scrape_gives_every_metric_in_the_table(tmp_path):
    program("curl")
    [command] = examples(PAGE, "sh")
    with Served(tmp_path, NAME) as worker:
        command = command.replace("8000", str(worker.port))
        text = subprocess.check_output(command, shell=True, text=True)
    served = [line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")]
    assert len(served) == 16
    assert all(f"| `{name}` |" in (ROOT / PAGE).read_text() for name in served)


def test_each_alert_is_explained():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "deploy/alerts.yaml").read_text())
    assert re.findall(r"^\| `(Adcp\w+)`", (ROOT / PAGE).read_text(), re.MULTILINE) == alerts
