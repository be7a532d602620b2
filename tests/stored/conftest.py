"""Puts a release's records in a store as that release laid them out, with none of today's code."""

import json
import sqlite3
import time
import uuid
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import asyncpg
import pytest
from cryptography.fernet import Fernet

from adcp_http import AuthInfo
from tests.seller.test_notifications import echo
from tests.stored.office import ENCRYPTION_KEY
from tests.support.a2a import serving
from tests.support.clock import Clock
from tests.support.receiver import Receiver

RELEASES = sorted(each.parent for each in Path(__file__).parent.glob("*/sqlite.sql"))
FIRST, LATER = RELEASES[0], RELEASES[1:]
_ENCRYPTED = b"\0fernet:"


class Record(NamedTuple):
    key: str
    expires: float | None
    value: bytes
    listed: bool


def only(*releases):
    """Narrows a test or a module to these folders."""
    return pytest.mark.parametrize("release", releases, ids=lambda each: each.name)


def read_records(release, name, moved):
    """Each has as long to live as when it was recorded. `moved` has each stand-in's new origin."""

    def readdressed(value):
        if value.startswith(_ENCRYPTED):
            cipher, start = Fernet(ENCRYPTION_KEY), len(_ENCRYPTED) + 8  # After the key's id.
            return value[:start] + cipher.encrypt(readdressed(cipher.decrypt(value[start:])))
        for old, new in moved.items():
            value = value.replace(old.encode(), new.encode())
        return value

    for line in (release / f"{name}.tsv").read_text().splitlines():
        key, seconds, listed, value = line.split("\t")
        expires = None if seconds == "-" else time.time() + int(seconds)
        key = readdressed(key.encode()).decode()
        yield Record(key, expires, readdressed(unquote_to_bytes(value)), listed == "listed")


def read_facts(release, name):
    return json.loads((release / f"{name}.json").read_text())


async def in_sqlite(request, release, records):
    file = request.getfixturevalue("tmp_path") / "adcp.db"
    with closing(sqlite3.connect(file)) as database:
        database.executescript((release / "sqlite.sql").read_text())
        database.executemany("INSERT INTO records VALUES (?, ?, ?)", [r[:3] for r in records])
        database.commit()
    return f"sqlite:///{file}"


async def in_redis(request, release, records):
    server, namespace = request.getfixturevalue("redis_server"), f"old{uuid.uuid4().hex}"
    with server.client() as redis, redis.pipeline() as commands:
        commands.set(f"{namespace}:format", 1)
        for key, expires, value, listed in records:
            due = expires and int(expires * 1000)
            commands.set(f"{namespace}:record:{key}", value, pxat=due)
            if listed:
                commands.zadd(f"{namespace}:index", {key: 0})
            if listed and due:
                commands.zadd(f"{namespace}:expiry", {key: due})
        commands.execute()
    return f"{server.url}?namespace={namespace}"


async def in_postgresql(request, release, records):
    server, namespace = request.getfixturevalue("postgresql_server"), f"old{uuid.uuid4().hex}"
    database = await asyncpg.connect(server.url)
    await database.execute((release / "postgresql.sql").read_text().replace("adcp", namespace))
    rows = [record[:3] for record in records]
    await database.executemany(f"INSERT INTO {namespace}.store_records VALUES ($1, $2, $3)", rows)
    await database.close()
    return f"{server.url}?namespace={namespace}"


class Upgraded:
    """Today's `server` and `http` on the old records. `then` has what was seen when recording."""

    def __init__(self, server, http, then, clock):
        self.server, self.http, self.then, self.clock = server, http, then, clock

    def day(self, later=0):
        """That of the recording, or so many after it."""
        return time.strftime("%F", time.gmtime(self.then["time"] + later * 86_400))

    async def call(self, tool, request):
        return (await self.server.invoke(tool, request, AuthInfo("ann"))).structured_content

    async def repeat(self, name):
        return await self.call(self.then[name]["tool"], self.then[name]["request"])

    def reply(self, name):
        return self.then[name]["reply"]

    async def read_as_before(self, name, but=()):
        """A read gives all that it gave, and may give more. `but` names fields to pass over."""
        before = self.reply(name)
        assert cut(await self.repeat(name), before, but) == cut(before, before, but)


def cut(value, model, but):
    """The value, with only the fields that the model has."""
    if isinstance(value, dict) and isinstance(model, dict):
        return {k: cut(v, model[k], but) for k, v in value.items() if k in model and k not in but}
    if isinstance(value, list) and isinstance(model, list) and len(value) == len(model):
        return [cut(*pair, but) for pair in zip(value, model, strict=True)]
    return value


@pytest.fixture
def receiver():
    with Receiver(answer=echo) as receiver:
        yield receiver


@pytest.fixture(params=RELEASES, ids=lambda each: each.name)
def release(request):
    return request.param


@pytest.fixture(
    params=[
        in_sqlite,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (in_redis, in_postgresql)),
    ]
)
async def upgrade(request, release, receiver, monkeypatch):
    """`await upgrade(name, server)`. It sets the clock back to just after the recording."""
    async with AsyncExitStack() as stack:

        async def serve(name, server, moved=None, **options):
            then = read_facts(release, name)
            moved = {then["receiver"]: receiver.origin} | (moved or {})
            url = await request.param(request, release, list(read_records(release, name, moved)))
            clock = Clock(monkeypatch)
            clock.advance(then["time"] - time.time())
            for module in ("buyers.limits", "rate_limit"):  # They import the function itself.
                monkeypatch.setattr(f"adcp_http.middleware.{module}.time", time.time)
            http = await stack.enter_async_context(serving(server, store_url=url, **options))
            return Upgraded(server, http, then, clock)

        yield serve
