"""Keeps the store's copy of a task true while its call runs, so that any worker can serve it."""

import asyncio
import logging
import time

from adcp_http.core.response import ToolResponse
from adcp_http.core.server import AdcpCore
from adcp_http.settings import ConfigError
from adcp_http.store import Operation, StoreUnavailable
from adcp_http.transports.a2a import push
from adcp_http.transports.a2a.records import Edit, Records
from adcp_http.transports.a2a.tasks import Task
from adcp_http.transports.jsonrpc import RpcError
from adcp_http.webhooks.outbox import count_webhooks

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.25
"""How often a running task's record is looked at, by its runner and by a subscriber."""

Work = asyncio.Task[ToolResponse]


class Keeper:
    def __init__(self, core: AdcpCore, records: Records) -> None:
        self._core = core
        self._records = records

    async def keep(self, owner: str, task: Task) -> bool:
        """Stores a task if it can. If not, the caller must be given the result directly."""
        task.alive_until = time.time() + self._core.options.lease_seconds
        try:
            if task.hooks and await self._has_too_many_webhooks(owner):
                return False
            return await self._records.add(owner, task)
        except (StoreUnavailable, ConfigError) as error:
            log.warning("An A2A task could not be kept: %s", error)
            return False

    async def see_through(self, owner: str, task: Task, work: Work) -> None:
        """Follows a kept task to its end, which it leaves in `task` and in the store."""
        while not (await asyncio.wait([work], timeout=LOOK_SECONDS))[0]:
            stored = await self._change(owner, task, lambda stored: self._refresh(stored, task))
            if stored is not None and stored.state == "canceled":
                work.cancel()
        settle(task, work)

        def end(stored: Task) -> list[Operation]:
            if stored.state == "canceled":
                task.end("canceled")
                return []
            stored.end(task.state)
            stored.result, stored.handed_off_as = task.result, task.handed_off_as
            return push.announcing(owner, stored, stored.hooks)

        give_up = time.monotonic() + self._core.options.lease_seconds
        while await self._change(owner, task, end) is None and time.monotonic() < give_up:  # noqa: ASYNC110
            await asyncio.sleep(4 * LOOK_SECONDS)

    async def _has_too_many_webhooks(self, owner: str) -> bool:
        core = self._core
        return await count_webhooks(core.store, owner) >= core.options.max_webhooks_per_caller

    def _refresh(self, stored: Task, task: Task) -> None:
        lease = self._core.options.lease_seconds
        if stored.state == "working":
            stored.progress, stored.timestamp = task.progress, task.timestamp
            if stored.alive_until - time.time() < lease * 2 / 3:
                stored.alive_until = time.time() + lease

    async def _change(self, owner: str, task: Task, edit: Edit) -> Task | None:
        try:
            return await self._records.change(owner, task.id, edit, as_runner=True)
        except StoreUnavailable as error:
            log.warning("A2A task %s could not be updated: %s", task.id, error)
            return None
        except RpcError:  # The store was reset, or has lost it.
            return task


def settle(task: Task, work: Work) -> None:
    if work.cancelled():
        task.end("canceled")
    else:
        task.answer(work.result())
