"""The built-in job that has `reconcile` settle unknown outcomes, of keys and of tasks.

recheck/…   this outcome was just found to be still unknown; it lapses when it is to be asked again
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from adcp_http.core import accounts
from adcp_http.core.call import Agent
from adcp_http.core.caps import Caps, Usage
from adcp_http.core.errors import AdcpError
from adcp_http.core.idempotency.attempts import Attempt
from adcp_http.core.idempotency.claims import CLAIMS, LEASES, KeySlot, read_claim
from adcp_http.core.jobs import Job, JobContext
from adcp_http.core.tasks.completion import MayHaveActed, Tasks
from adcp_http.core.tasks.records import BEGUN, as_begun, hold_key, load_summary, stored_tasks
from adcp_http.core.turns import names_in, ready_to_run
from adcp_http.store import Put, StoreUnavailable, key_of, scan_all
from adcp_http.store.retries import Backlog

log = logging.getLogger(__name__)

JOB_NAME = "adcp.reconcile"
RECHECKS = "recheck/"

_AT_ONCE = 8
_LONGEST_PAUSE_IN_TIMEOUTS = 30


class _StillUnknown(Exception):
    pass


@dataclass(frozen=True)
class _Unknown:
    name: str
    tool: str
    since: float
    may_act_until: float
    busy_key: str
    """Is in the store while a worker is at it."""
    reconcile: Callable[[], Awaitable[None]]

    @property
    def recheck_key(self) -> str:
        return RECHECKS + key_of(self.name, str(self.since))


def reconciling_job(agent: Agent) -> Job:
    return Job(JOB_NAME, partial(_reconcile_all, agent), agent.options.lease_seconds)


async def _reconcile_all(agent: Agent, ctx: JobContext) -> None:
    """Begins no more after a period, so that a worker that is stopping need not wait for all."""
    due = iter(await _due(agent))
    stop_at = time.monotonic() + agent.options.lease_seconds

    async def work() -> None:
        for unknown in due:
            await _try(agent, unknown)
            if time.monotonic() > stop_at:
                return

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))


async def _unknown_outcomes(agent: Agent) -> AsyncIterator[_Unknown]:
    async for key, stored in scan_all(agent.store, CLAIMS):
        id, claim = key.removeprefix(CLAIMS), read_claim(stored)
        reconcile = partial(_reconcile_key, agent, id)
        times = claim.started_at, claim.may_act_until
        yield _Unknown(f"call {id}", claim.call.tool, *times, LEASES + id, reconcile)
    documents = stored_tasks(agent)
    async for id, mark in documents.items(BEGUN):
        if summary := await load_summary(documents, id):
            begun = as_begun(mark, agent.options.call_timeout_seconds)
            reconcile = partial(Tasks(agent).reconcile, id)
            times = begun.since, begun.may_act_until
            yield _Unknown(f"task {id}", summary.task_type, *times, hold_key(id), reconcile)


async def _reconcile_key(agent: Agent, id: str) -> None:
    """Does what a buyer's retry would, short of running the handler."""
    if (stored := (await agent.store.get(CLAIMS + id))[0]) is None:
        return
    claim = read_claim(stored)
    call = claim.call.restore(agent)
    slot = KeySlot(call, id, claim.fingerprint, Usage(call.principal, call.options))
    async with call.transaction:
        await accounts.resolve_again(call)
        async with ready_to_run(call, names_in(call), needs_thread=call.tool.reconcile_is_plain):
            try:
                await Attempt(call, slot, Backlog(), Caps(call.options)).reconcile(stored)
            except AdcpError:
                raise _StillUnknown from None


async def _due(agent: Agent) -> list[_Unknown]:
    tools = {name for name, tool in agent.tools.items() if tool.reconcile}
    found = [each async for each in _unknown_outcomes(agent) if each.tool in tools]
    marks = await asyncio.gather(*(agent.store.get(u.busy_key, u.recheck_key) for u in found))
    return [each for each, mark in zip(found, marks, strict=True) if mark == [None, None]]


async def _try(agent: Agent, unknown: _Unknown) -> None:
    asked_at = time.time()
    try:
        await unknown.reconcile()
    except (_StillUnknown, MayHaveActed):
        pass
    except Exception:
        log.exception("Could not settle %s %s", unknown.tool, unknown.name)
    else:
        return
    longest = _LONGEST_PAUSE_IN_TIMEOUTS * agent.options.call_timeout_seconds
    pause = min((time.time() - unknown.since) / 2, longest)
    if asked_at < unknown.may_act_until:  # From then on, finding nothing settles it.
        pause = min(pause, unknown.may_act_until - time.time())
    if pause > 0:
        with suppress(StoreUnavailable):
            waiting = Put(unknown.recheck_key, b"", pause, listed=False)
            await agent.store.commit([waiting], durable=False)
