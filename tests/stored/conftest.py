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

from adcp_http import AuthInfo
from tests.support.a2a import serving
from tests.support.clock import Clock
from tests.support.receiver import Receiver

RELEASE = Path(__file__).with_name("first_release")


class Record(NamedTuple):
    key: str
    expires: float | None
    value: bytes
    listed: bool


def read_records(name, old_origin, new_origin):
    """Each has as long to live as when it was recorded, and its webhooks go to `new_origin`."""
    for line in (RELEASE / f"{name}.tsv").read_text().replace(old_origin, new_origin).splitlines():
        key, seconds, listed, value = line.split("\t")
        expires = None if seconds == "-" else time.time() + int(seconds)
        yield Record(key, expires, unquote_to_bytes(value), listed == "listed")


async def in_sqlite(request, records):
    file = request.getfixturevalue("tmp_path") / "adcp.db"
    with closing(sqlite3.connect(file)) as database:
        database.executescript((RELEASE / "sqlite.sql").read_text())
        database.executemany("INSERT INTO records VALUES (?, ?, ?)", [r[:3] for r in records])
        database.commit()
    return f"sqlite:///{file}"


async def in_redis(request, records):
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


async def in_postgresql(request, records):
    server, namespace = request.getfixturevalue("postgresql_server"), f"old{uuid.uuid4().hex}"
    database = await asyncpg.connect(server.url)
    await database.execute((RELEASE / "postgresql.sql").read_text().replace("adcp", namespace))
    rows = [record[:3] for record in records]
    await database.executemany(f"INSERT INTO {namespace}.store_records VALUES ($1, $2, $3)", rows)
    await database.close()
    return f"{server.url}?namespace={namespace}"


class Upgraded:
    """Today's `server` and `http` on the old records. `then` has what was seen when recording."""

    def __init__(self, server, http, then, clock):
        self.server, self.http, self.then, self.clock = server, http, then, clock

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
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(params=[in_sqlite, in_redis, in_postgresql])
async def upgrade(request, receiver, monkeypatch):
    """`await upgrade(name, server)`. It sets the clock back to just after the recording."""
    async with AsyncExitStack() as stack:

        async def serve(name, server):
            then = json.loads((RELEASE / f"{name}.json").read_text())
            records = list(read_records(name, then["receiver"], receiver.origin))
            url = await request.param(request, records)
            clock = Clock(monkeypatch)
            clock.advance(then["time"] - time.time())
            http = await stack.enter_async_context(serving(server, store_url=url))
            return Upgraded(server, http, then, clock)

        yield serve
