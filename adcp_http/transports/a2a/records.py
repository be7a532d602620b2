"""How A2A tasks lie in the store. The caller is part of the key, so no other can find them."""

import time
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec

from adcp_http.core.caps import Allowance
from adcp_http.core.documents.listings import Entry, Search, group_sizes, relisting
from adcp_http.core.errors import refusal_error
from adcp_http.json import encode
from adcp_http.runtime import Runtime
from adcp_http.store import Operation, Put, key_of, scan_all
from adcp_http.store.counters import expiry_after, ttl_until
from adcp_http.store.retries import Update, update
from adcp_http.transports.a2a import names
from adcp_http.transports.a2a.tasks import Task
from adcp_http.transports.jsonrpc import RpcError
from adcp_http.transports.options import A2aOptions

Edit = Callable[[Task], Sequence[Operation] | None]
"""Changes a task in place. It may return more operations for the same commit."""

_NOT_FOUND = "Task not found. Tasks expire, and a read answered at once is not kept"
_LOST = "The worker that ran this task has stopped. Send the request again, unchanged"
_read = msgspec.json.Decoder(Task).decode


class Records:
    def __init__(self, runtime: Runtime, options: A2aOptions) -> None:
        self.allowance = Allowance(options.a2a_max_task_bytes, options.a2a_task_seconds)
        self._runtime = runtime
        self._seconds = options.a2a_task_seconds

    async def add(self, owner: str, task: Task) -> bool:
        """Returns False, and stores nothing, if the caller has used up its allowance."""
        task.expiry = self._expiry_of(task)
        text = encode(task)
        if not self.allowance.has_room(owner, len(text)):
            return False
        self.allowance.spend(owner, len(text))
        await self._runtime.store.commit(_saving(owner, None, task, text), durable=False)
        return True

    async def get(self, owner: str, id: str) -> Task:
        [stored] = await self._runtime.store.get(_key(owner, id))
        return _as_it_stands(_found(stored))

    async def _list_in_own_context(self, owner: str, id: str) -> None:
        """Lists a task under its own id, for a caller who asks for the context that it began."""

        def adopt(task: Task) -> None:
            task.in_own_context = task.context_id == task.id

        with suppress(RpcError):  # There is no such task.
            await self.change(owner, id, adopt, as_runner=True)

    async def search(
        self, owner: str, context_id: str, states: Container[str], since: str | None
    ) -> Search:
        """A caller's tasks that were stored in these states, the latest changed first."""
        await self._list_earlier_tasks(owner)
        if context_id:
            await self._list_in_own_context(owner, context_id)
        store, collection = self._runtime.store, _collection(owner)
        groups = await group_sizes(store, collection, context_id)
        groups = [(facets, size) for facets, size in groups if facets["state"] in states]

        async def load(ids: list[str]) -> list[tuple[Task, int] | None]:
            texts = await store.get(*(collection + id for id in ids))
            return [(_as_it_stands(text), len(text)) if text else None for text in texts]

        return Search(
            store, collection, load, groups, context_id, "timestamp", True, None, (since, None)
        )

    async def _list_earlier_tasks(self, owner: str) -> None:
        """Migrates the tasks that were stored without a listing, on a caller's first search."""
        store, marker = self._runtime.store, f"backfill/{_collection(owner)}"
        if await store.get(marker) == [None]:
            async for _, text in scan_all(store, _collection(owner)):
                if (task := _read(text)).expiry is None:
                    with suppress(RpcError):  # It has just expired.
                        await self.change(owner, task.id, lambda _: None, as_runner=True)
            await store.commit([Put(marker, b"")], durable=False)

    async def change(self, owner: str, id: str, edit: Edit, *, as_runner: bool = False) -> Task:
        """Only a task's runner knows better than to give it up when it has been silent."""

        def decide(stored: bytes | None) -> Update[tuple[Task, int]]:
            before = _found(stored)
            task = _read(before) if as_runner else _as_it_stands(before)
            others = edit(task) or ()
            if encode(task) == before and task.expiry is not None:
                return Update((task, 0))
            task.expiry = self._expiry_of(task)
            text = encode(task)
            webhooks = sum(len(each.value) for each in others if isinstance(each, Put))
            operations = [*_saving(owner, _read(before), task, text), *others]
            return Update((task, len(text) - len(before) + webhooks), operations, bool(others))

        task, growth = await update(self._runtime.store, _key(owner, id), decide)
        self.allowance.spend(owner, growth)
        return task

    def _expiry_of(self, task: Task) -> int:
        running = self._runtime.options.lease_seconds if task.state == "working" else 0
        return expiry_after(running + self._seconds)


def _saving(owner: str, old: Task | None, new: Task, text: bytes) -> list[Operation]:
    assert new.expiry is not None
    collection = _collection(owner)
    moving = relisting(collection, new.id, _entry(old) if old else None, _entry(new))
    return [Put(collection + new.id, text, ttl_until(new.expiry)), *moving]


def _entry(task: Task) -> Entry | None:
    if task.expiry is None:
        return None
    # Most contexts hold one task and have its id, so they get a list only when it is asked for.
    alone = task.context_id == task.id and not task.in_own_context
    scopes = [""] if alone else ["", task.context_id]
    place = {"timestamp": f"{task.timestamp} {task.id}"}
    return Entry(scopes, {"state": task.state}, place, task.expiry, (True,))


@lru_cache(maxsize=256)
def _collection(owner: str) -> str:
    return key_of("a2a", owner, "")


def _key(owner: str, id: str) -> str:
    if not id.isascii():
        raise RpcError(names.TASK_NOT_FOUND, _NOT_FOUND)
    return _collection(owner) + key_of(id)


def _found(stored: bytes | None) -> bytes:
    if stored is None:
        raise RpcError(names.TASK_NOT_FOUND, _NOT_FOUND)
    return stored


def _as_it_stands(text: bytes) -> Task:
    task = _read(text)
    if task.state == "working" and task.alive_until < time.time():
        task.state, task.progress = "failed", None
        task.result = msgspec.Raw(encode({"adcp_error": refusal_error("unavailable", _LOST)[1]}))
    return task
