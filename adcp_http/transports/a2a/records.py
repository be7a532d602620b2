"""How A2A tasks lie in the store. The caller is part of the key, so no other can find them."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec

from adcp_http.core.errors import refusal_error
from adcp_http.core.server import AdcpCore
from adcp_http.jsontext import encode
from adcp_http.store import Check, Conflict, Operation, Put, key_of, scan_all
from adcp_http.transports.a2a import names
from adcp_http.transports.a2a.options import A2aOptions
from adcp_http.transports.a2a.tasks import Task
from adcp_http.transports.jsonrpc import RpcError

Edit = Callable[[Task], Sequence[Operation] | None]
"""Changes a task in place. It may return more operations for the same commit."""

_LOST = "The worker that ran this task has stopped. Send the request again, unchanged"
_read = msgspec.json.Decoder(Task).decode


class Allowance:
    """The bytes that this worker has stored for each caller in the present period."""

    def __init__(self, limit: int, seconds: float) -> None:
        self._limit = limit
        self._seconds = seconds
        self._spent: Counter[str] = Counter()
        self._renewal = 0.0

    def has_room(self, owner: str, size: int = 0) -> bool:
        if (moment := time.monotonic()) >= self._renewal:
            self._spent, self._renewal = Counter(), moment + self._seconds
        return self._spent[owner] + size < self._limit

    def spend(self, owner: str, size: int) -> None:
        self._spent[owner] += size


class Records:
    def __init__(self, core: AdcpCore, options: A2aOptions) -> None:
        self.allowance = Allowance(options.a2a_max_task_bytes, options.a2a_task_seconds)
        self._core = core
        self._seconds = options.a2a_task_seconds

    async def add(self, owner: str, task: Task) -> bool:
        """Returns False, and stores nothing, if the caller has used up its allowance."""
        text = encode(task)
        if not self.allowance.has_room(owner, len(text)):
            return False
        self.allowance.spend(owner, len(text))
        await self._core.store.commit([self._put(owner, task, text)], durable=False)
        return True

    async def get(self, owner: str, id: str) -> Task:
        return _as_it_stands(await self._text(owner, id))

    async def each(self, owner: str) -> AsyncIterator[Task]:
        """All of a caller's tasks, in no useful order."""
        async for _, text in scan_all(self._core.store, _key(owner, "")):
            yield _as_it_stands(text)

    async def change(self, owner: str, id: str, edit: Edit, *, as_runner: bool = False) -> Task:
        """Only a task's runner knows better than to give it up when it has been silent."""
        while True:
            before = await self._text(owner, id)
            task = _read(before) if as_runner else _as_it_stands(before)
            others = edit(task) or ()
            if (text := encode(task)) == before:
                return task
            operations = [Check(_key(owner, id), before), self._put(owner, task, text), *others]
            try:
                await self._core.store.commit(operations, durable=bool(others))
            except Conflict:
                continue
            letters = sum(len(each.value) for each in others if isinstance(each, Put))
            self.allowance.spend(owner, len(text) - len(before) + letters)
            return task

    async def _text(self, owner: str, id: str) -> bytes:
        [text] = await self._core.store.get(_key(owner, id)) if id.isascii() else [None]
        if text is None:
            problem = "Task not found. Tasks expire, and a read answered at once is not kept"
            raise RpcError(names.TASK_NOT_FOUND, problem)
        return text

    def _put(self, owner: str, task: Task, text: bytes) -> Put:
        running = self._core.options.lease_seconds if task.state == "working" else 0
        return Put(_key(owner, task.id), text, running + self._seconds)


def _key(owner: str, id: str) -> str:
    return key_of("a2a", owner, id)


def _as_it_stands(text: bytes) -> Task:
    task = _read(text)
    if task.state == "working" and task.alive_until < time.time():
        task.state, task.progress = "failed", None
        task.result = msgspec.Raw(encode({"adcp_error": refusal_error("unavailable", _LOST)[1]}))
    return task
