"""One caller's mutations that name the same thing run one at a time, across workers."""

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple, Self

from adcp_http import json
from adcp_http.concurrency import pauses
from adcp_http.core.accounts import account_id_of
from adcp_http.core.call import Call
from adcp_http.core.context import pool_of, reserve_thread
from adcp_http.core.errors import busy
from adcp_http.json import Json
from adcp_http.store import Store
from adcp_http.store.leases import Lock

Name = tuple[str, str]
"""A kind of id, such as "media_buy_id", and the id."""

MOST_NAMES = 500
"""Past this many in one request, the rest take no turn."""

# Where each tool names what it changes, media buys first. A path goes through any list on its way.
# What a request only refers to, such as a product or an assigned creative, takes no turn.
NAMED_AT = {
    "accept_proposal": "proposal_id",
    "acquire_rights": "rights_id",
    "activate_signal": "signal_agent_segment_id",
    "build_creative": "media_buy_id package_id creative_id",
    "calibrate_content": "standards_id",
    "comply_test_controller": "params.media_buy_id params.creative_id params.account_id",
    "control_media_buy": "media_buy_id packages.package_id",
    "create_media_buy": "proposal_id packages.creatives.creative_id",
    "creative_approval": "rights_id creative_id",
    "decline_proposals": "declines.proposal_id",
    "delete_collection_list": "list_id",
    "delete_property_list": "list_id",
    "provide_performance_feedback": "media_buy_id package_id",
    "refine_proposals": "refinements.proposal_id",
    "report_plan_adjustment": "plan_id",
    "report_plan_outcome": "seller_response.planned_delivery.media_buy_id plan_id",
    "report_usage": "usage.media_buy_id",
    "si_initiate_session": "media_buy_id",
    "si_send_message": "session_id",
    "si_terminate_session": "session_id",
    "sync_accounts": "accounts.reporting_delivery_configs.scope.media_buy_ids accounts",
    "sync_audiences": "audiences.audience_id",
    "sync_catalogs": "catalogs.catalog_id item_availability_updates.catalog_id",
    "sync_creatives": "creatives.creative_id assignments.package_id assignments.creative_id "
    "assignment_operations.package_id assignment_operations.creative_id",
    "sync_event_sources": "event_sources.event_source_id",
    "sync_governance": "accounts",
    "sync_plans": "plans.plan_id",
    "update_collection_list": "list_id",
    "update_content_standards": "standards_id",
    "update_media_buy": "media_buy_id packages.package_id packages.creatives.creative_id "
    "new_packages.creatives.creative_id",
    "update_property_list": "list_id",
    "update_rights": "rights_id",
}
_KIND_OF_FIELD = {"accounts": "account_id", "media_buy_ids": "media_buy_id"}


class _Place(NamedTuple):
    path: list[str]
    kind: str
    field: bytes

    @classmethod
    def at(cls, dotted: str) -> Self:
        path = dotted.split(".")
        return cls(path, _KIND_OF_FIELD.get(path[-1], path[-1]), path[-1].encode())


_PLACES = {tool: [*map(_Place.at, paths.split())] for tool, paths in NAMED_AT.items()}
_KINDS = {place.kind for places in _PLACES.values() for place in places}
_PREFIX = "turn/"

_enclosing: ContextVar[tuple["Turn", ...]] = ContextVar("turns", default=())


def names_in(call: Call) -> list[Name]:
    names: dict[Name, None] = {}
    for path, kind, field in _PLACES.get(call.tool.name, ()):
        if call.text.rfind(field) >= 0:  # Far quicker than the walk, which a booking is spared.
            names |= dict.fromkeys((kind, id) for id in _ids_at(path, call.arguments))
    return list(islice(names, MOST_NAMES)) if names else []


def names_given(ids: Mapping[str, str | Iterable[str]]) -> list[Name]:
    if not ids or not ids.keys() <= _KINDS:
        raise TypeError(f"A turn is for one or more of: {', '.join(sorted(_KINDS))}")
    return [
        (kind, id)
        for kind, given in ids.items()
        for id in ([given] if isinstance(given, str) else given)
    ]


def _ids_at(path: list[str], request: Json) -> list[str]:
    found: list[Any] = [request]
    for step in path:
        parents, found = found, []
        for parent in parents:
            if type(parent) is dict and step in parent:
                found += child if type(child := parent[step]) is list else [child]
    if path == ["accounts"]:
        return [account_id_of(entry.get("account", entry)) for entry in found]
    return [id for id in found if isinstance(id, str)]


class Turn:
    """All its names are taken in one commit, or none, so no two turns wait for each other.

    A turn inside another borrows the names that they share, one borrower at a time. It may be in
    a task that outlives the lender's block, so the names pass on only when both have ended.
    """

    def __init__(
        self, store: Store, lease_seconds: float, principal: str, names: Iterable[Name]
    ) -> None:
        self._store = store
        self._lease_seconds = lease_seconds
        self._keys = {_key(principal, name) for name in names}
        self._lock: Lock | None = None
        self._can_lend = False
        self._users = 1
        self._loans: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._lenders: set[Turn] = set()
        self._borrowed: list[asyncio.Lock] = []

    def enclose(self) -> None:
        """Until `release`, code that this task runs may borrow this turn's names."""
        _enclosing.set((*_enclosing.get(), self))

    async def take(self) -> None:
        """Follow it with `release`, however it ends."""
        innermost = {
            key: turn
            for turn in _enclosing.get()
            if turn._can_lend and turn._store is self._store
            for key in turn._keys & self._keys
        }
        self._lenders = set(innermost.values())
        for lender in self._lenders:
            lender._users += 1
        for key in sorted(innermost):
            await (loan := innermost[key]._loans[key]).acquire()
            self._borrowed.append(loan)
        self._lock = Lock(self._store, secrets.token_hex(12).encode(), self._lease_seconds)
        is_inside = any(turn._can_lend for turn in _enclosing.get())
        await self._lock.acquire(self._keys.difference(innermost), in_line=not is_inside)
        self._can_lend = True

    async def release(self) -> None:
        _enclosing.set(tuple(turn for turn in _enclosing.get() if turn is not self))
        self._can_lend = False
        for releasing in self._leave():
            await asyncio.shield(releasing)

    def _leave(self) -> list[asyncio.Task[None]]:
        self._users -= 1
        if self._users:
            return []
        for loan in self._borrowed:
            loan.release()
        own = [self._lock.release()] if self._lock else []
        return own + [releasing for lender in self._lenders for releasing in lender._leave()]


def _key(principal: str, name: Name) -> str:
    return _PREFIX + hashlib.sha256(json.encode([principal, *name])).hexdigest()[:32]


# What a mutation waits for before anything records that it began: its turn, then a thread.
#
# So a wait that is refused, cut short or killed has had no effect, and blocks no key.

Superseded = Callable[[], Awaitable[bool]]

_waits: set[asyncio.Task[None]] = set()


@asynccontextmanager
async def ready_to_run(
    call: Call, names: list[Name], *, needs_thread: bool, unless: Superseded | None = None
) -> AsyncIterator[bool]:
    """Gives False if `unless`, which is asked now and then, found that the wait has no point."""
    turn = Turn(call.store, call.options.lease_seconds, call.principal, names)
    seconds = call.options.turn_wait_seconds

    async def queue() -> None:
        if names:
            await _take(turn, seconds)
        if needs_thread:
            call.reserved_thread = await reserve_thread(call)

    try:
        if must_wait(call, names, needs_thread=needs_thread):
            ready = await _wait(queue(), unless)
        else:
            await queue()
            ready = True
        turn.enclose()
        yield ready
    finally:
        if unused := call.reserved_thread:
            call.reserved_thread = None
            unused.give_back()
        await turn.release()


def must_wait(call: Call, names: list[Name], *, needs_thread: bool) -> bool:
    return bool(names) or (needs_thread and pool_of(call).is_full)


@asynccontextmanager
async def in_turn(turn: Turn, seconds: float) -> AsyncIterator[None]:
    try:
        await _take(turn, seconds)
        turn.enclose()
        yield
    finally:
        await turn.release()


def turn_away_waiting_calls() -> None:
    """For a worker that is stopping: a call that began now might be cut off half-way."""
    for wait in list(_waits):
        if wait.get_loop() is asyncio.get_running_loop():
            wait.cancel()


async def _take(turn: Turn, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            await turn.take()
    except TimeoutError:
        raise busy("Earlier requests for the same resource are still running") from None


async def _wait(queue: Awaitable[None], unless: Superseded | None) -> bool:
    wait = asyncio.ensure_future(queue)
    _waits.add(wait)
    try:
        looks = pauses(first=0.05, longest=0.5)
        while not (await asyncio.wait([wait], timeout=next(looks) if unless else None))[0]:
            if unless and await unless():
                return False
        if wait.cancelled():
            raise busy("This worker is stopping")
        wait.result()
        return True
    finally:
        _waits.discard(wait)
        if wait.cancel():
            await asyncio.wait([wait])
        if not wait.cancelled():
            wait.exception()  # Seen, so that the loop does not log it.
