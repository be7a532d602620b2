"""Other Pythons, and Windows. What is not here is imitated by taking away what it lacks."""

import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from adcp_http.settings import ConfigError
from adcp_http.store import open_store
from tests.support.programs import CACHE, ROOT
from tests.support.rpc import Rpc
from tests.support.samples import buy_request
from tests.support.worker import Program, environment

# The standard library picks its own code by platform, so it is loaded first.
WINDOWS = """
import asyncio, multiprocessing.connection, os, random, shutil, signal, socket, subprocess, sys
import concurrent.futures.thread, tempfile

for name in "fcntl grp pwd resource syslog termios uvloop".split():
    sys.modules[name] = None
for module, names in [
    (os, "O_CLOEXEC O_DIRECTORY O_NOFOLLOW chown fchmod fchown fdatasync fork getegid geteuid"),
    (os, "getgid getuid killpg pread pwrite register_at_fork sched_getaffinity setsid uname"),
    (signal, "SIGALRM SIGKILL SIGPIPE SIGQUIT alarm setitimer"),
    (socket, "SO_REUSEPORT"),
]:
    for name in names.split():
        vars(module).pop(name, None)
"""

PYTHON_3_15 = """
import sqlite3

connect = sqlite3.connect
sqlite3.connect = lambda database, **named: connect(database, **named)
"""

FILL_THE_LOG = """
import asyncio, os
from adcp_http.store import Add, Put, open_store
from adcp_http.store.backends.sqlite import LOG_BYTES

async def main():
    store = open_store("sqlite:///adcp.db")
    async def write(size):
        await store.commit([Put("large", os.urandom(size)), Add("n", 1)], durable=False)
        return os.path.getsize("adcp.db-wal")
    while await write(2**20) <= LOG_BYTES:
        pass
    while await write(1) > LOG_BYTES:
        await asyncio.sleep(0.01)
    print("copied")

asyncio.run(main())
"""

IMPORT_EVERYTHING = """
import importlib, pkgutil, adcp_http

for module in pkgutil.walk_packages(adcp_http.__path__, "adcp_http."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print("imported")
"""


def run_on(platform, script, **variables):
    command = [sys.executable, "-c", platform + script]
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=90
    )
    return done.stdout + done.stderr


@pytest.mark.parametrize("platform", [WINDOWS, PYTHON_3_15], ids=["windows", "3.15"])
@pytest.mark.slow
def test_sqlite_commits_and_copies_its_log(platform):
    assert run_on(platform, FILL_THE_LOG) == "copied\n"


@pytest.mark.slow
def test_every_module_imports_on_windows():
    # The SDK, too, picks its own code by platform.
    assert run_on(f"import mcp.server{WINDOWS}", IMPORT_EVERYTHING) == "imported\n"


PATTERNS = """
from adcp_http.signing.message import parse_signature
from adcp_http.store import hide_password

print(hide_password("user:hunter2@db.example/adcp"))
try:
    parse_signature({b"signature-input": b"sig1=();", b"signature": b"sig1=::"}, legacy=False)
except Exception as error:
    print("not a dictionary" in str(error))
"""


def test_patterns_match_alike_on_the_systems_python():
    """Debian 12 has 3.11.2, which gets possessive groups wrong."""
    version = "{}.{}".format(*sys.version_info)
    if not (python := Path(f"/usr/bin/python{version}")).exists():
        pytest.skip(f"the system has no Python {version}")
    variables = environment(PYTHONPATH=":".join([str(ROOT), *sys.path]))
    done = subprocess.run([python, "-c", PATTERNS], env=variables, capture_output=True, text=True)

    assert done.stdout + done.stderr == "user:***@db.example/adcp\nTrue\n"


NUL_BYTES = """
import asyncio, sqlite3
from adcp_http.store import Put, open_store

async def main():
    store = open_store("sqlite:///adcp.db")
    await store.commit([Put("a", b"ab\\0cd"), Put("b", b"hello"), Put("c", b"")])
    print(sqlite3.sqlite_version, await store.get("a", "absent", "b", "c"))
    print(await store.scan("", limit=2))

asyncio.run(main())
"""


@pytest.mark.slow
def test_values_come_back_whole_from_an_older_sqlite():
    folder = CACHE / "sqlite-3.36"
    if not (library := folder / "lib/libsqlite3.so").exists():
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba, to install SQLite 3.36")
        create = "micromamba create --yes --no-deps --channel conda-forge sqlite=3.36.0 --prefix"
        subprocess.run([*create.split(), folder], check=True, capture_output=True)

    assert run_on("", NUL_BYTES, LD_PRELOAD=library).splitlines() == [
        r"3.36.0 [b'ab\x00cd', None, b'hello', b'']",
        r"[('a', b'ab\x00cd'), ('b', b'hello')]",
    ]


async def test_a_sqlite_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    with pytest.raises(ConfigError, match=r"needs 3\.24 or later"):
        await open_store("sqlite:///adcp.db").get("k")


AGENT = """
from adcp_http import AdcpServer
from tests.support.samples import buy_reply

server = AdcpServer("acme", "1")

@server.tool
async def create_media_buy(request, ctx):
    return buy_reply()
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["1", "2"])
async def test_an_agent_serves_and_books_on_windows(workers, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "sitecustomize.py").write_text(WINDOWS)
    agent = Program(None)
    agent.log_file = tmp_path / "log"
    serve = [Path(sys.executable).with_name("adcp-http"), "serve", "agent:server"]
    variables = environment(PYTHONPATH=f"{tmp_path}:{ROOT}", MCP_PORT=agent.port)
    try:
        agent.launch([*serve, "--workers", workers], cwd=tmp_path, env=variables)
        token, request = (tmp_path / ".adcp/token").read_text().strip(), buy_request()
        async with Rpc(agent.url, token=token) as rpc:
            await rpc.initialize()
            first, again = [await rpc.call("create_media_buy", request) for _ in range(2)]
    finally:
        agent.kill()

    assert again["media_buy_id"] == first["media_buy_id"]
