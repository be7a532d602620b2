"""Notices a store that is another agent's, has been emptied or replaced, or has gone back in time.

Each batch of commits names records that must be as this process last saw them, and the back end
applies none of the batch otherwise. So nothing is booked between a loss and its discovery.

    identity    says which store this is, and whose
    receipt/…   counts one writer's durable batches, which an older copy of the store lacks
"""

import secrets
import time

import msgspec

from adcp_http.store.backends.base import (
    CHECK,
    PUT,
    PUT_UNLISTED,
    Connection,
    Outcome,
    Plan,
    StoreRefused,
    store_lost,
)
from adcp_http.store.base import Identity, Owner, StoreUnavailable

IDENTITY = "identity"
RECEIPT_SECONDS = 86_400
VET_SECONDS = 1.0
_MOST_ATTEMPTS = 10


class IdentityCheck:
    """What a process knows of its store. A store with no `owner` is not checked."""

    def __init__(self) -> None:
        self.owner: Owner | None = None
        self.forget()

    def forget(self) -> None:
        self.known: Identity | None = None
        self.made_store = False
        self._stored: bytes | None = None

    async def get(self, connection: Connection, keys: list[str]) -> list[bytes | None]:
        """Reads the identity at the same instant as the keys."""
        if self.owner is None:
            return await connection.get(keys)
        known = self.known
        values = await connection.get([*keys, IDENTITY])
        self._accept(self.owner, known, values.pop())
        return values

    async def check_scan(self, connection: Connection, page: list[tuple[str, bytes]]) -> None:
        """A lost store shows as an empty page. Any other needs no second trip, after the first."""
        if self.owner is not None and not (page and self.known and self.known.has_data):
            await self.get(connection, [])

    def current_record(self) -> str | None:
        """The record, if no commit could need to change it."""
        known, owner = self.known, self.owner
        if self._stored and owner and known and known.has_data and known.agent == owner.name:
            return self._stored.decode()
        return None

    async def update(self, connection: Connection, adds_data: bool) -> str:
        """Brings the record up to date for a commit, and returns it."""
        assert self.owner is not None
        if self._stored is None:
            await self.get(connection, [])
        while True:
            known, stored = self.known, self._stored
            found = known or Identity(_new_id(), has_data=bool(await connection.scan("", "~", 1)))
            wanted = _updated(found, self.owner, adds_data)
            if stored is not None and wanted == known:
                return stored.decode()
            record = msgspec.json.encode(wanted)
            if await _replace(connection, stored, record):
                self.made_store |= known is None and not found.has_data
                self.known, self._stored = wanted, record
            else:
                await self.get(connection, [])

    def _accept(self, owner: Owner, known: Identity | None, stored: bytes | None) -> None:
        if stored is not None and stored == self._stored:
            found = self.known
        else:
            found = None if stored is None else _read(stored)
        if known and (found is None or found.id != known.id):
            now = "has been emptied" if found is None else f"is now {found.id}"
            raise store_lost(f"it was store {known.id} and {now}")
        if owner.store_id and (found is None or found.id != owner.store_id):
            raise not_pinned_store(
                owner.store_id, f"this one is {found.id}" if found else "this one is new"
            )
        if found is None:
            return
        is_anothers = owner.name is not None and found.agent not in (None, owner.name)
        if is_anothers and found.has_data and not owner.takes_over:
            raise StoreRefused(
                f"it holds the data of the agent {found.agent!r}, and this is {owner.name!r}. If"
                " that is this agent under its old name, run `adcp-http store adopt --server"
                " MODULE:ATTR`. If not, give this one a store of its own, as with ?namespace=NAME"
                " at the end of MCP_STORE_URL."
                " A new namespace starts empty: it knows no earlier buy or key"
            )
        self.known, self._stored = found, stored


class Writer:
    """Applies plans, one at a time, to the store that it has written to before and to no other."""

    def __init__(self, identity: IdentityCheck) -> None:
        self.has_failed = False
        self._identity = identity
        self._receipt: tuple[str, int] | None = None
        """The key and count of the last durable batch that was acknowledged."""
        self._receipt_at = 0.0
        self._next_key = _receipt_key()
        self._vetted_at = time.monotonic()

    async def apply(self, connection: Connection, plan: Plan) -> Outcome:
        if time.monotonic() - self._vetted_at > VET_SECONDS:
            await connection.vet()
            self._vetted_at = time.monotonic()
        # Sessions, counts and leases are not durable. All that an agent would miss is.
        adds_data = plan.durable and bool(plan.steps)
        if self._receipt and time.time() - self._receipt_at > RECEIPT_SECONDS / 2:
            self._receipt = None
        for _ in range(_MOST_ATTEMPTS):
            if self._identity.owner is None:
                outcome = await connection.apply(plan)
            else:
                record = self._identity.current_record()
                required = {IDENTITY: record or await self._identity.update(connection, adds_data)}
                if self._receipt:
                    required[self._receipt[0]] = str(self._receipt[1])
                if adds_data:
                    outcome = await self._apply_with_receipt(connection, plan, required)
                else:
                    outcome = await connection.apply(plan._replace(required=required))
            if outcome is not None:
                return outcome
            await self._reread(connection)
        raise StoreUnavailable("its identity keeps changing")

    async def _apply_with_receipt(
        self, connection: Connection, plan: Plan, required: dict[str, str]
    ) -> Outcome | None:
        steps, values, durable, sweep, _ = plan
        key, count = self._next_key, self._receipt[1] + 1 if self._receipt else 1
        # It is part of the last commit, so that a batch of replays still writes nothing.
        value, number = b"%d" % count, steps[-1][0]
        step = number, PUT_UNLISTED, key, len(values) + 1, len(value), RECEIPT_SECONDS
        plan = Plan([*steps, step], values + value, durable, sweep, required)
        try:
            outcome = await connection.apply(plan)
        except BaseException:
            self._next_key = _receipt_key()  # It may yet land, on top of a later count.
            raise
        if outcome and number not in [steps[index][0] for index in outcome.conflicts]:
            self._receipt, self._receipt_at = (key, count), time.time()
        return outcome

    async def _reread(self, connection: Connection) -> None:
        values = await self._identity.get(connection, [self._receipt[0]] if self._receipt else [])
        if self._receipt:
            (key, acknowledged), count = self._receipt, int(values[0] or 0)
            if count < acknowledged:
                raise store_lost("it lacks commits that it acknowledged, as an older copy would")
            self._receipt = key, count


def not_pinned_store(store_id: str, found: str) -> StoreRefused:
    return StoreRefused(
        f"it must be store {store_id}, but {found}. Check MCP_STORE_URL and the working folder, or"
        " bring that store back. To go on without its buys and keys, start the agent afresh with"
        " no MCP_STORE_ID"
    )


def _updated(found: Identity, owner: Owner, adds_data: bool) -> Identity:
    agent = found.agent
    if owner.serving or owner.takes_over:
        agent = owner.name or agent
    elif adds_data and not found.has_data and owner.name not in (None, agent):
        agent = None  # Its first data must not pass for that of an agent that stored nothing.
    return Identity(found.id, agent, found.has_data or adds_data)


async def _replace(connection: Connection, old: bytes | None, new: bytes) -> bool:
    size = len(old or b"")
    check = 0, CHECK, IDENTITY, 1, -1 if old is None else size, None
    put = 0, PUT, IDENTITY, size + 1, len(new), None
    outcome = await connection.apply(Plan([check, put], (old or b"") + new, True, 0))
    return outcome is not None and not outcome.conflicts


def _read(stored: bytes) -> Identity:
    try:
        return msgspec.json.decode(stored, type=Identity)
    except msgspec.DecodeError:
        raise StoreRefused("its identity was written by a later adcp-http: upgrade") from None


def _new_id() -> str:
    return secrets.token_hex(8)


def _receipt_key() -> str:
    return f"receipt/{_new_id()}"
