import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.conformance.storyboards import sdk_folder
from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.worker import Program, environment, is_listening, wait_for

PAGE = "docs/tutorial.md"


def test_the_steps_add_up_to_the_example():
    *steps, _ = examples(PAGE, "python")
    assert "\n\n".join(steps) == (ROOT / "examples/agent.py").read_text()


class Terminal:
    """Runs the page's commands on free ports, with the ids that earlier ones printed."""

    def __init__(self, folder):
        self.folder = folder
        self.servers = {"4500": Program(None), "8000": Program(None)}
        self.replacements = {port: str(server.port) for port, server in self.servers.items()}
        self.environment = environment()
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{self.environment['PATH']}"
        self.exports = ""

    @contextmanager
    def serving(self, script):
        server = self.servers[re.search(r"--port (\d+)", script)[1]]
        server.log_file = self.folder / f"{server.port}.log"
        server.launch(self._command(script.removesuffix("&\n")), env=self.environment)
        self.exports += "".join(re.findall(r"^export .*\n", script, re.MULTILINE))
        try:
            yield
        finally:
            server.kill()
            wait_for(lambda: not is_listening(server.port), "the port to be free")

    def run(self, script):
        how = {"env": self.environment, "capture_output": True, "text": True}
        done = subprocess.run(self._command(script), **how)
        assert done.returncode == 0, done.stdout + done.stderr
        for name, id in re.findall(r"\b(task_id|media_buy_id|package_id): (\S+)", done.stdout):
            self.replacements[name.upper()] = id
        return done.stdout

    def _command(self, script):
        words = rf"\b({'|'.join(self.replacements)})\b"
        typed = re.sub(words, lambda word: self.replacements[word[0]], self.exports + script)
        return ["sh", "-ec", typed]


@pytest.mark.slow
def test_each_step_works_as_shown(tmp_path):
    connect, *steps, test = examples(PAGE, "python")
    install, ad_server, serve, *calls = examples(PAGE, "sh")
    products, order, approve, upload, report, check = calls

    # The packages that the first commands install are here already.
    version = re.search(r"@adcp/sdk@(\S+)", install)[1]
    assert f'"version": "{version}"' in (sdk_folder() / "package.json").read_text()
    (tmp_path / "node_modules").symlink_to(sdk_folder().parents[1])

    terminal, agent = Terminal(tmp_path), tmp_path / "agent.py"
    agent.write_text(connect)

    def add_and_run(step, *scripts):
        """Starts the agent anew, since nothing tells when a reload is over."""
        agent.write_text(f"{agent.read_text()}\n\n{step}")
        with terminal.serving(serve):
            return "".join(terminal.run(script) for script in scripts)

    with terminal.serving(ad_server):
        assert add_and_run(steps[0], products).count("product_id") == 3
        assert "pending_creatives" in add_and_run(steps[1], order, approve)
        assert "action: created" in add_and_run(steps[2], upload)
        shown = add_and_run(steps[3], report)
        assert re.search(
            r"pending_start.*active.*impressions: 40000\s+spend: 180", shown, re.DOTALL
        )
        (tmp_path / "test_agent.py").write_text(test)
        assert "1 passed" in terminal.run(check)
