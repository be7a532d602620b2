"""A real uvicorn process on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support.programs import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("MCP_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return inherited | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in variables.items()}


class Program:
    """A context manager around a process that is ready once it listens on its port."""

    def __init__(self, port):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_file.read_text()

    def launch(self, command, **how):
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True, **how
            )
        wait_for(lambda: is_listening(self.port) or self.process.poll() is not None, command)
        assert self.process.poll() is None, self.log
        return self

    def peak_mebibytes(self):
        """Of resident memory. Linux only."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Worker(Program):
    """`with Worker(folder, MCP_AUTH="none") as worker:` serves at `worker.url`."""

    def __init__(self, folder, app="adcp_http:app", *, flags=(), port=None, **variables):
        super().__init__(port)
        self.folder = Path(folder)
        self.command = [sys.executable, "-m", "uvicorn", app, "--port", str(self.port), *flags]
        self.environment = environment(**variables)
        self.log_file = self.folder / f"worker-{self.port}.log"

    def start(self):
        return self.launch(self.command, cwd=self.folder, env=self.environment)
