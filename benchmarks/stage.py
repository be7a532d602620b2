"""The processes of a run: the contenders, and the services that they share."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import psutil

from adcp_http.signing import generate_key, public_jwk
from benchmarks.contenders import PIPED, launch
from benchmarks.install import HOME
from benchmarks.wire import TOKEN
from benchmarks.work import Wrong
from tests.support.issuer import Issuer
from tests.support.operating import ShippedNginx
from tests.support.services import PostgresServer, RedisServer
from tests.support.worker import environment, free_port, is_listening

AUDIENCE = "https://seller.example/mcp"


class Stage(ExitStack):
    """Starts each thing on first need, and ends all that is left."""

    def __init__(self):
        super().__init__()
        self.signing_key = generate_key("buyer-1")
        self._running = {}
        self.callback(self.keep_only, ())

    @cached_property
    def issuer(self):
        return self.enter_context(Issuer())

    @cached_property
    def postgresql(self):
        return self.enter_context(PostgresServer())

    @cached_property
    def redis(self):
        return self.enter_context(RedisServer())

    def server(self, contender, setup):
        if (contender, setup) not in self._running:
            self._running[contender, setup] = Server(self, contender, setup)
        return self._running[contender, setup]

    def keep_only(self, wanted):
        for key in self._running.keys() - set(wanted):
            self._running.pop(key).close()


class Server(ExitStack):
    """One contender, in a folder of its own. Its log goes to a file there."""

    def __init__(self, stage, contender, setup):
        super().__init__()
        self.stage, self.contender, self.setup = stage, contender, setup
        self.port, self.is_warm = free_port(), False
        self.url = f"http://127.0.0.1:{self.port}"
        self.store_url = (
            None if setup.store == "default" else getattr(stage, setup.store).fresh_url()
        )
        command, variables = launch(contender, self._details())
        # Beside the checkout, since /tmp may be in memory, where a commit would cost nothing.
        HOME.mkdir(parents=True, exist_ok=True)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=HOME, prefix="run")))
        with (self.folder / "log").open("wb") as log:
            self.started = time.perf_counter()
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=environment(**variables),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if setup.mode in PIPED else log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self._kill)

    @cached_property
    def nginx(self):
        return self.enter_context(ShippedNginx(self.folder, self.port, self.port))

    def _details(self):
        setup, stage = self.setup, self.stage
        return SimpleNamespace(
            **asdict(setup),
            port=self.port,
            token=TOKEN,
            store_url=self.store_url,
            issuer=stage.issuer.url if setup.auth == "jwt" else None,
            audience=AUDIENCE,
            public_key=public_jwk(stage.signing_key),
        )

    def _kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), self.process:
            pass  # Leaving it closes its pipes and waits.

    def wait_until_listening(self):
        deadline = time.monotonic() + 120
        while self.setup.mode not in PIPED and not is_listening(self.port):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure()
            time.sleep(0.005)
        return self

    def failure(self):
        log = (self.folder / "log").read_text(errors="replace")
        return Wrong(f"it does not answer. Its log ends: {log[-1500:]}")

    def send_line(self, text):
        self.process.stdin.write(text.encode() + b"\n")
        self.process.stdin.flush()

    def read_line(self):
        if line := self.process.stdout.readline():
            return line.decode()
        raise self.failure()

    def _family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def cpu_seconds(self):
        return sum(sum(member.cpu_times()[:2]) for member in self._family())

    def resident_megabytes(self):
        return sum(member.memory_info().rss for member in self._family()) / 2**20

    def settle(self):
        """Waits out the calls that a run left behind, so that the next contender has the CPU."""
        before, deadline = None, time.monotonic() + 30
        while time.monotonic() < deadline:
            now = self.cpu_seconds()
            if before is not None and now - before < 0.015:
                return
            before = now
            time.sleep(0.05)
