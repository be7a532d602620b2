"""Notices a store that is another agent's, has been emptied or replaced, or has gone back in time.

Each batch of commits names records that must be as this process last saw them, and the back end
applies none of the batch otherwise. So nothing is booked between a loss and its discovery.

    identity    says which store this is, whose, whether it is in service, and which keys it needs
    receipt/…   counts one writer's durable batches, which an older copy of the store lacks
"""

import secrets
import time

import msgspec
from msgspec.structs import replace

from adcp_http.store.backends.base import (
    CHECK,
    PUT,
    PUT_UNLISTED,
    Connection,
    Outcome,
    Plan,
    Rows,
    StoreRefused,
    store_lost,
)
from adcp_http.store.base import Encryption, Identity, Mark, Owner, StoreUnavailable
from adcp_http.store.cipher import Cipher

IDENTITY = "identity"
RECEIPTS = "receipt/"
PROBE = "probe"
RECEIPT_SECONDS = 86_400
VET_SECONDS = 1.0
_MOST_ATTEMPTS = 10
_ANY_KEY = "", "~", 1

_MOVING = (
    "it has been moving to {other} since {since}. If `adcp-http store copy` is no longer running,"
    " run it again, or call the move off with `adcp-http store reopen`"
)
_OUT_OF_SERVICE = {
    "draining": _MOVING,
    "moving": _MOVING,
    "moved": "it moved to {other} at {since}: set MCP_STORE_URL to that, and restart",
    "incomplete": (
        "it is an unfinished copy of {other}: let `adcp-http store copy` finish, or run it again"
    ),
    "backup": (
        "it is a backup of {other} from {since}, so it knows no booking or key since then. To serve"
        " from it, run `adcp-http store reopen`"
    ),
}


class IdentityCheck:
    """What a process knows of its store. A store with no `owner` is not checked."""

    def __init__(self) -> None:
        self.owner: Owner | None = None
        self.cipher: Cipher | None = None
        self.forget()

    def forget(self) -> None:
        self.known: Identity | None = None
        self.made_store = self._was_refused = False
        self._stored: bytes | None = None

    async def get(self, connection: Connection, keys: list[str]) -> list[bytes | None]:
        """Reads the identity at the same instant as the keys."""
        if self.owner is None:
            return await connection.get(keys)
        known = self.known
        values = await connection.get([*keys, IDENTITY])
        self._was_refused = True
        self._accept(self.owner, known, values.pop())
        self._was_refused = False
        return values

    async def check_scans(self, connection: Connection, pages: list[Rows]) -> None:
        """A lost store shows as an empty page. Any other needs no second trip, after the first."""
        is_fit = self.known and self.known.has_data and not self._was_refused
        if self.owner is not None and not (all(pages) and is_fit):
            await self.get(connection, [])

    def current_record(self) -> str | None:
        """The record, if no commit could need to change it."""
        known, owner = self.known, self.owner
        if self._stored and owner and known and known.has_data and known.agent == owner.name:
            return None if self.cipher and not known.encryption else self._stored.decode()
        return None

    def encrypted(self, plan: Plan) -> Plan:
        """Under the key that the record names, which the plan is about to require."""
        if self.cipher and self.known and self.known.encryption:
            return self.cipher.encrypt_plan(plan, self.known.encryption.keys[0])
        return plan

    async def update(self, connection: Connection, adds_data: bool) -> str:
        """Brings the record up to date for a commit, and returns it."""
        assert self.owner is not None
        if self._stored is None:
            await self.get(connection, [])
        while True:
            known, stored = self.known, self._stored
            found = known or Identity(new_id(), has_data=any(await connection.scan([_ANY_KEY])))
            wanted = _updated(found, self.owner, adds_data)
            # A command that has a key must not lock out workers that have none yet.
            if self.cipher and not found.encryption and (self.owner.serving or not found.has_data):
                started = Encryption((self.cipher.newest,), complete=not found.has_data)
                wanted = replace(wanted, encryption=started)
            if stored is not None and wanted == known:
                return stored.decode()
            record = msgspec.json.encode(wanted)
            if await replace_identity(connection, stored, record):
                self.made_store |= known is None and not found.has_data
                self.known, self._stored = wanted, record
            else:
                await self.get(connection, [])

    def _accept(self, owner: Owner, known: Identity | None, stored: bytes | None) -> None:
        if stored is not None and stored == self._stored:
            found = self.known
        else:
            found = None if stored is None else read_identity(stored)
        if known and (found is None or found.id != known.id):
            now = "has been emptied" if found is None else f"is now {found.id}"
            raise store_lost(f"it was store {known.id} and {now}")
        if owner.store_id and (found is None or found.id != owner.store_id):
            raise not_pinned_store(
                owner.store_id, f"this one is {found.id}" if found else "this one is new"
            )
        if found is None:
            return
        if found.mark and found.mark.state != "draining":
            raise out_of_service(found.mark)
        if found.encryption:
            _require_held(found.encryption, self.cipher)
        is_anothers = owner.name is not None and found.agent not in (None, owner.name)
        if is_anothers and found.has_data and not owner.takes_over:
            raise StoreRefused(
                f"it holds the data of the agent {found.agent!r}, and this is {owner.name!r}. If"
                " you meant that one, name its code with --server or MCP_SERVER. If that is this"
                " agent under its old name, run `adcp-http store adopt --server MODULE:ATTR`."
                " Otherwise give this one a store of its own, as with ?namespace=NAME at the end"
                " of MCP_STORE_URL. A new namespace starts empty: it knows no earlier buy or key"
            )
        self.known, self._stored = found, stored


class Writer:
    """Applies plans, one at a time, to the store that it has written to before and to no other."""

    def __init__(self, identity: IdentityCheck) -> None:
        self.has_failed = False
        self.identity = identity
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
            if self.identity.owner is None:
                outcome = await connection.apply(plan)
            else:
                record = self.identity.current_record()
                required = {IDENTITY: record or await self.identity.update(connection, adds_data)}
                if self._receipt:
                    required[self._receipt[0]] = str(self._receipt[1])
                sent = self.identity.encrypted(plan)
                if adds_data:
                    outcome = await self._apply_with_receipt(connection, sent, required)
                else:
                    outcome = await connection.apply(sent._replace(required=required))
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
        values = await self.identity.get(connection, [self._receipt[0]] if self._receipt else [])
        if self._receipt:
            (key, acknowledged), count = self._receipt, int(values[0] or 0)
            if count < acknowledged:
                raise store_lost("it lacks commits that it acknowledged, as an older copy would")
            self._receipt = key, count


def out_of_service(mark: Mark) -> StoreRefused:
    return StoreRefused(_OUT_OF_SERVICE[mark.state].format(other=mark.other, since=mark.since))


def _require_held(encryption: Encryption, cipher: Cipher | None) -> None:
    held = cipher.ids if cipher else ()
    if missing := [id for id in encryption.keys if id not in held]:
        given = f"has only {', '.join(held)}" if held else "is not set"
        raise StoreRefused(
            f"its secrets are encrypted with the key {' and '.join(missing)}, and"
            f" MCP_ENCRYPTION_KEYS {given}. Add that key, and restart: nothing is lost"
        )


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
    return replace(found, agent=agent, has_data=found.has_data or adds_data)


async def replace_identity(connection: Connection, old: bytes | None, new: bytes) -> bool:
    size = len(old or b"")
    check = 0, CHECK, IDENTITY, 1, -1 if old is None else size, None
    put = 0, PUT, IDENTITY, size + 1, len(new), None
    outcome = await connection.apply(Plan([check, put], (old or b"") + new, True, 0))
    return outcome is not None and not outcome.conflicts


def read_identity(stored: bytes) -> Identity:
    try:
        return msgspec.json.decode(stored, type=Identity)
    except msgspec.DecodeError:
        raise StoreRefused("its identity was written by a later adcp-http: upgrade") from None


def new_id() -> str:
    return secrets.token_hex(8)


def _receipt_key() -> str:
    return RECEIPTS + new_id()
