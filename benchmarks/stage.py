"""The processes of a run: the contenders, and the services that they share."""

import os
import resource
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace

import psutil

from adcp_http.signing import generate_key, public_jwk
from benchmarks import contenders
from benchmarks.wire import TOKEN
from benchmarks.work import Wrong
from tests.support.governance import GovernanceAgent
from tests.support.issuer import Issuer
from tests.support.operating import ShippedNginx
from tests.support.receiver import Receiver
from tests.support.services import PostgresServer, RedisServer
from tests.support.worker import Program, environment, is_listening

AUDIENCE = "https://seller.example/mcp"


class Stage(ExitStack):
    """Starts each thing on first need, and ends all that is left."""

    def __init__(self):
        super().__init__()
        self.signing_key, self._running = generate_key("buyer-1"), {}
        services = {"postgresql": PostgresServer, "redis": RedisServer, "issuer": Issuer}
        services |= {"receiver": Receiver, "governor": self._governor}
        self.service = cache(lambda name: self.enter_context(services[name]()))
        self.callback(self.keep_only, ())
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that all is ended.
        self.callback(signal.signal, signal.SIGTERM, usual)

    def _governor(self):
        agent = GovernanceAgent(self.folder())
        os.environ["SSL_CERT_FILE"] = str(agent.certificate)
        return agent

    def folder(self, owner=None):
        """Beside the checkout, since /tmp may be in memory, where a commit would cost nothing."""
        contenders.HOME.mkdir(parents=True, exist_ok=True)
        made = tempfile.TemporaryDirectory(dir=contenders.HOME, prefix="run")
        return Path((owner or self).enter_context(made))

    def server(self, contender, setup):
        if (contender, setup) not in self._running:
            self._running[contender, setup] = Server(self, contender, setup)
        return self._running[contender, setup]

    def keep_only(self, wanted):
        for key in self._running.keys() - set(wanted):
            self._running.pop(key).close()


class Server(ExitStack, Program):
    """One contender, in a folder of its own. It is started, but not waited for."""

    def __init__(self, stage, contender, setup, events=(), **variables):
        ExitStack.__init__(self)
        Program.__init__(self, None)
        self.stage, self.contender, self.setup, self.is_warm = stage, contender, setup, False
        self.folder = stage.folder(self)
        self.log_file = self.folder / "log"
        details = SimpleNamespace(
            **asdict(setup),
            port=self.port,
            token=TOKEN,
            store_url=setup.store != "default" and stage.service(setup.store).fresh_url(),
            issuer=setup.auth == "jwt" and stage.service("issuer").url,
            audience=AUDIENCE,
            public_key=public_jwk(stage.signing_key),
            events=events,
        )
        command = contenders.command(contender, details)
        env = environment(**contenders.variables(contender, details) | variables)
        with self.log_file.open("wb") as log:
            self.started = time.perf_counter()
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log, start_new_session=True
            )
        self.callback(self.kill)

    @cached_property
    def nginx(self):
        return self.enter_context(ShippedNginx(self.folder, self.port, self.port))

    def wait(self, condition=lambda server: is_listening(server.port)):
        while not condition(self):
            has_ended = self.process.poll() is not None and not condition(self)
            if has_ended or time.perf_counter() > self.started + 300:
                raise Wrong(f"it does not answer. Its log ends: {self.log[-1500:]}")
            time.sleep(0.005)
        return self

    def _family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def cpu_seconds(self):
        return sum(sum(member.cpu_times()[:2]) for member in self._family())

    def resident_megabytes(self):
        return sum(member.memory_info().rss for member in self._family()) / 2**20

    def settle(self):
        """Waits out the calls that a run left behind, so that the next contender has the CPU."""
        before, deadline = -1, time.monotonic() + 30
        while (now := self.cpu_seconds()) - before > 0.015 and time.monotonic() < deadline:
            before = now
            time.sleep(0.05)
