"""Redis and PostgreSQL servers for the tests, on loopback, set up to keep what they acknowledge."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.programs import program
from tests.support.worker import free_port

_serial = itertools.count()


class _Server:
    """A context manager. The port and the data last through `stop()`, `kill()` and `start()`."""

    user = None
    stop_signal = signal.SIGTERM

    def __init__(self, file_size_limit=None, **settings):
        """`settings` override the server's own, with `_` for Redis's `-`."""
        self._limits = ["prlimit", f"--fsize={file_size_limit}"] if file_size_limit else []
        self.settings = settings
        self.process = None
        self.port = free_port()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="adcp-service-"))
        try:
            if self.user:
                shutil.chown(self.folder, self.user)
            self._initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [*self._limits, *self._command()],
                cwd=self.folder,
                user=self.user,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 90
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.02)

    def stop(self):
        self.resume()
        while self.process and self.process.poll() is None:
            # Redis turns the request down while it writes its first log.
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
        self.process = None

    def kill(self):
        """`kill -9` for all of its processes."""
        self.pause()
        family = self._signal(signal.SIGKILL)
        self.process.wait()
        self.process = None
        for member in family:
            with suppress(psutil.NoSuchProcess):
                while member.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

    def pause(self):
        """Hangs it: connections stay open, and nothing is answered."""
        self._signal(signal.SIGSTOP)

    def resume(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        if not self.process or self.process.poll() is not None:
            return []
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.process.send_signal(number)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)
        return children

    def _initialise(self):
        pass


class RedisServer(_Server):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def fresh_url(self):
        """An empty store on this server."""
        return f"{self.url}/0?namespace=test{next(_serial)}"

    def client(self, **options):
        from redis import Redis

        return Redis("127.0.0.1", self.port, retry=None, **options)

    def _command(self):
        safe = {"appendonly": "yes", "appendfsync": "always", "save": ""}
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        for name, value in (safe | self.settings).items():
            command += [f"--{name.replace('_', '-')}", *str(value).split(" ")]
        return command

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as probe:
            probe.sendall(b"PING\r\n")
            return probe.recv(100).startswith((b"+PONG", b"-NOAUTH"))
        return False


class PostgresServer(_Server):
    user = "nobody" if os.geteuid() == 0 else None
    stop_signal = signal.SIGINT

    @property
    def url(self):
        return f"postgresql://adcp@127.0.0.1:{self.port}/postgres"

    def fresh_url(self):
        """An empty database on this server."""
        name = f"test{next(_serial)}"
        self.sql(f"CREATE DATABASE {name}")
        return f"{self.url.removesuffix('postgres')}{name}"

    def sql(self, statement, url=None):
        """Runs a statement, and returns what it printed."""
        command = [self._program("psql"), "-XAtqc", statement, url or self.url]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def _program(self, name):
        folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        return Path(program("initdb", *folders)).resolve().with_name(name)

    def _initialise(self):
        options = ["-D", "data", "-U", "adcp", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        command = [self._program("initdb"), *options]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)

    def _command(self):
        local = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "port": self.port}
        settings = local | {"max_connections": 300} | self.settings
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [self._program("postgres"), "-D", "data", *options]

    def _answers(self):
        command = [self._program("pg_isready"), "-qd", self.url]
        return subprocess.run(command).returncode == 0


class PostgresStandby(PostgresServer):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def _initialise(self):
        options = ["-D", "data", "-RN", "--checkpoint=fast", "-d", self._primary.url]
        command = [self._program("pg_basebackup"), *options]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)


class PgBouncer(PostgresServer):
    def __init__(self, server, **settings):
        super().__init__(**settings)
        self._server = server

    def _initialise(self):
        local = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        settings = local | {"auth_type": "any"} | self.settings
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._server.port} user=adcp"]
        lines += ["[pgbouncer]", *(f"{name} = {value}" for name, value in settings.items())]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def _command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]


@pytest.fixture(scope="session")
def redis_server():
    """Shared by all tests: one that stops or changes a server starts its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def postgresql_server():
    """Shared by all tests: one that stops or changes a server starts its own."""
    with PostgresServer() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.fresh_url()


@pytest.fixture
def postgresql_url(postgresql_server):
    return postgresql_server.fresh_url()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store/adcp.db"


@pytest.fixture(params=["sqlite", "redis", "postgresql"])
def store_url(request):
    return request.getfixturevalue(f"{request.param}_url")
