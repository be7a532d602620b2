"""`server.buyers`: buyers that are kept in the store, and so change with no restart."""

import asyncio
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from adcp_http import actions, json
from adcp_http.buyers.holdings import Holdings
from adcp_http.caller import RESERVED_NAMES
from adcp_http.core.paging import DEFAULT_PAGE_SIZE, Page, scan_page
from adcp_http.json import Json
from adcp_http.middleware.auth.tokens import GENERATED_NAME, check_name
from adcp_http.middleware.buyers import records, roster
from adcp_http.middleware.buyers.records import BuyerRecord, Limit, Status, Token
from adcp_http.middleware.options import SecurityOptions, read_rate, read_scopes
from adcp_http.runtime import Runtime
from adcp_http.store import Add, Delete, Operation, Put
from adcp_http.store.retries import Update, update

Hook = TypeVar("Hook", bound=Callable[[str], Awaitable[Any]])
Scopes = str | Iterable[str] | None
Sentences = list[str]

OVERLAP_SECONDS = 86_400
_LONGEST_SECONDS = 366 * 86_400
_OBSTACLES_SHOWN = 10


class _Keep(Enum):
    KEEP = "keep"


@dataclass(frozen=True)
class Buyer:
    name: str
    """Its principal."""
    status: Status
    scopes: Sequence[str] | None
    """None gives its token every scope, and leaves other credentials the scopes that they carry."""
    limit: str | None
    has_token: bool
    old_token_expires_at: datetime | None
    """When the overlap of a rotation ends."""
    created_at: datetime
    changed_at: datetime
    last_seen_at: datetime | None
    """To the minute."""


@dataclass(frozen=True)
class NewToken:
    buyer: Buyer
    token: str | None = field(repr=False)
    """Shown this once. None for a caller that logs in some other way."""


@dataclass(frozen=True)
class Erasure:
    name: str
    erased: dict[str, int]
    """How many records of each kind."""
    kept: Sentences
    """What has to stay, and why."""


class Buyers:
    """A wrong name raises `LookupError`, and anything else that cannot be done `ValueError`."""

    def __init__(self, runtime: Callable[[], Runtime]) -> None:
        self._runtime = runtime
        self._objectors: list[Callable[[str], Awaitable[Iterable[str] | None]]] = []
        self._exporters: list[Callable[[str], Awaitable[Json | None]]] = []
        self._erasers: list[Callable[[str], Awaitable[Iterable[str] | None]]] = []

    def before_erase(self, hook: Hook) -> Hook:
        """Registers `async def f(name)`, which returns the reasons not to erase that buyer yet."""
        _register(self._objectors, hook)
        return hook

    def on_export(self, hook: Hook) -> Hook:
        """Registers `async def f(name)`, which returns what else is held for it, as a dict."""
        _register(self._exporters, hook)
        return hook

    def on_erase(self, hook: Hook) -> Hook:
        """Registers `async def f(name)`, which erases that and returns sentences on what stays.

        It runs before the buyer's own documents go, and again if an erasure is repeated.
        """
        _register(self._erasers, hook)
        return hook

    async def add(
        self, name: str, *, scopes: Scopes = None, limit: str | None = None, token: bool = True
    ) -> NewToken:
        """Lets a buyer in. A name with a colon is an OAuth or signing caller's, and gets no token.

        A revoked name that is added again is the same caller, with its documents and its keys.
        """
        self._check_new_name(name := name.strip())
        granted, rate = _scopes(scopes), _limit(limit)
        secret = records.new_token() if token and ":" not in name else None
        tokens = (Token(records.hash_of(secret.encode())),) if secret else ()

        def create(old: BuyerRecord | None) -> BuyerRecord:
            if old and not old.has_ended:
                raise ValueError(f"{name} is a buyer already: change it, or rotate its token")
            return BuyerRecord(name, "active", time.time(), 0, 0, granted, rate, tokens)

        return NewToken(await self._save(name, "add", create, scopes=granted, limit=limit), secret)

    async def get(self, name: str) -> Buyer | None:
        record = await self._read(name.strip())
        return (await self._shown([record]))[0] if record else None

    async def list(
        self, *, limit: int = DEFAULT_PAGE_SIZE, cursor: str | None = None
    ) -> Page[Buyer]:
        """In order of name, revoked and erased ones too."""
        page = await scan_page(self._runtime().store, records.NAMES, limit, cursor)
        buyers = await self._shown([records.read_buyer(stored) for stored in page])
        return Page([*buyers], page.cursor, ids=[buyer.name for buyer in buyers])

    async def change(
        self,
        name: str,
        *,
        scopes: Scopes | _Keep = _Keep.KEEP,
        limit: str | _Keep | None = _Keep.KEEP,
    ) -> Buyer:
        """Changes what is given. None takes the restriction off."""
        changes: Json = {}
        if scopes is not _Keep.KEEP:
            changes["scopes"] = _scopes(scopes)
        if limit is not _Keep.KEEP:
            changes["limit"] = _limit(limit)
        details = changes | ({"limit": limit} if "limit" in changes else {})
        return await self._edit(name, "change", lambda old: replace(old, **changes), **details)

    async def rotate(self, name: str, *, overlap_seconds: float = OVERLAP_SECONDS) -> NewToken:
        """Makes a new token. Earlier ones work for `overlap_seconds` more, at most."""
        if not 0 <= overlap_seconds <= _LONGEST_SECONDS:
            raise ValueError("The overlap must be between 0 and 366 days")
        secret = records.new_token()

        def rotated(old: BuyerRecord) -> BuyerRecord:
            if ":" in old.name:
                raise ValueError(f"{old.name} logs in with its own credentials, and has no token")
            end = (now := time.time()) + overlap_seconds
            ending = (Token(each.hash, min(each.expires_at or end, end)) for each in old.tokens)
            tokens = [each for each in ending if (each.expires_at or 0) > now]
            return replace(old, tokens=(*tokens, Token(records.hash_of(secret.encode()))))

        buyer = await self._edit(name, "rotate", rotated, overlap_seconds=overlap_seconds)
        return NewToken(buyer, secret)

    async def suspend(self, name: str) -> Buyer:
        """Refuses its calls until it is resumed. It keeps its token."""
        return await self._edit(name, "suspend", lambda old: replace(old, status="suspended"))

    async def resume(self, name: str) -> Buyer:
        return await self._edit(name, "resume", lambda old: replace(old, status="active"))

    async def revoke(self, name: str) -> Buyer:
        """Refuses its calls, and ends its tokens for good. Its data stays."""

        def revoked(old: BuyerRecord | None) -> BuyerRecord:
            if old is None:
                raise self._unknown(name)
            return old if old.has_ended else replace(old, status="revoked", tokens=())

        return await self._save(name := name.strip(), "revoke", revoked)

    async def is_known(self, name: str) -> bool:
        """Whether it is a stored buyer, has a token in the settings, or has left any data."""
        if name in self._static_names() or await self._read(name):
            return True
        return await Holdings(self._runtime(), name).exist()

    async def export(self, name: str) -> Json:
        """All that is held for a caller, stored buyer or not, without credentials."""
        runtime, buyer = self._runtime(), await self.get(name := name.strip())
        await runtime.start()
        held = await Holdings(runtime, name).export()
        agent: Json = {}
        for hook in self._exporters:
            agent |= await hook(name) or {}
        if buyer is None and not any(held.values()) and name not in self._static_names():
            raise _nothing_held(name)
        await actions.record(runtime.store, "buyers.export", name)
        head = {"name": name, "exported_at": datetime.now(UTC), "buyer": buyer}
        exported: Json = json.decode(json.encode(head))
        return exported | held | {"agent": json.decode(json.encode(agent))}

    async def obstacles(self, name: str) -> Sentences:
        """Why a caller cannot be erased yet. Empty if it can."""
        runtime, name = self._runtime(), name.strip()
        holdings, is_static = Holdings(runtime, name), name in self._static_names()
        if not await self.is_known(name):
            raise _nothing_held(name)
        await runtime.start()
        found = await holdings.obstacles()
        if is_static:
            found.insert(0, "It has a token in MCP_AUTH_TOKENS: take that out, and restart")
        return found + await _sentences(self._objectors, name)

    async def check_erasable(self, name: str) -> None:
        """Raises `ValueError` with the obstacles, if there are any."""
        _refuse_if_any(await self.obstacles(name), f"{name} cannot be erased yet")

    async def erase(self, name: str) -> Erasure:
        """Revokes a caller, and removes what is held for it. There is no way back."""
        runtime, name = self._runtime(), name.strip()
        await self.check_erasable(name)
        holdings, now = Holdings(runtime, name), time.time()

        def ended(status: Status) -> Callable[[BuyerRecord | None], BuyerRecord]:
            return lambda old: (
                old
                if old and old.status in (status, "erased")
                else BuyerRecord(name, status, old.created_at if old else now, 0)
            )

        revoked = await self._save(name, "revoke", ended("revoked"))
        # Only when no worker lets it in, and its calls have ended, can nothing more be stored.
        heard_at = revoked.changed_at.timestamp() + roster.USABLE_SECONDS
        await asyncio.sleep(min(heard_at - time.time(), roster.USABLE_SECONDS))
        await holdings.wait_for_running_calls()
        _refuse_if_any(await self.obstacles(name), f"{name} is revoked, but cannot be erased yet")
        if (record := await self._read(name)) and not record.has_ended:
            raise ValueError(f"{name} has just been added again, so nothing was erased")

        kept = await _sentences(self._erasers, name)
        erased = await holdings.erase()
        await runtime.store.commit([Delete(records.seen_key(name))])
        await self._save(name, None, ended("erased"))
        await actions.record(runtime.store, "buyers.erase", name, **erased)
        hours = math.ceil(runtime.options.replay_ttl_seconds / 3600)
        kept += [
            "The marks that its idempotency keys were spent, until they expire, so that no retry "
            "books twice",
            f"The replies to those keys, which are not filed by buyer, for up to {hours} hours",
            "Events kept for resuming its streams, until they expire",
            "Its name, so that its credentials stay refused",
            "The record of what operators did",
            "What is in backups, in any store that this one was moved from, and in logs",
        ]
        if name in (GENERATED_NAME, *RESERVED_NAMES):
            kept.append("Its access, which comes from the agent's settings and not from the store")
        return Erasure(name, erased, kept)

    async def _edit(
        self, name: str, action: str, edit: Callable[[BuyerRecord], BuyerRecord], **details: Any
    ) -> Buyer:
        def edited(old: BuyerRecord | None) -> BuyerRecord:
            if old is None:
                raise self._unknown(name)
            if old.has_ended:
                raise ValueError(f"{name} has been {old.status}: add it again to let it back in")
            return edit(old)

        return await self._save(name := name.strip(), action, edited, **details)

    async def _save(
        self,
        name: str,
        action: str | None,
        edit: Callable[[BuyerRecord | None], BuyerRecord],
        **details: Any,
    ) -> Buyer:
        def decide(stored: bytes | None) -> Update[BuyerRecord]:
            old = None if stored is None else records.read_buyer(stored)
            if (new := edit(old)) == old:
                return Update(new)
            new = replace(new, changed_at=time.time(), revision=old.revision + 1 if old else 1)
            noted = actions.recording(f"buyers.{action}", name, **details) if action else ()
            return Update(new, [*_saving(old, new), *noted])

        if not records.can_be_stored(name):
            raise ValueError("That name is too long for a buyer")
        record = await update(self._runtime().store, records.name_key(name), decide)
        return (await self._shown([record]))[0]

    async def _read(self, name: str) -> BuyerRecord | None:
        if not records.can_be_stored(name):
            return None
        [stored] = await self._runtime().store.get(records.name_key(name))
        return None if stored is None else records.read_buyer(stored)

    async def _shown(self, found: Sequence[BuyerRecord]) -> Sequence[Buyer]:
        seen = await self._runtime().store.get(*(records.seen_key(each.name) for each in found))
        return [_as_buyer(record, at) for record, at in zip(found, seen, strict=True)]

    def _static_names(self) -> Iterable[str]:
        options = self._runtime().options
        return (options if isinstance(options, SecurityOptions) else SecurityOptions()).auth_tokens

    def _check_new_name(self, name: str) -> None:
        if ":" not in name:
            check_name(name, "a buyer")
        elif not name.isprintable() or not all(name.split(":", 1)):
            raise ValueError("A name with a colon is a principal, such as signer:acme")
        if name in self._static_names():
            raise ValueError(
                f"{name} has a token in MCP_AUTH_TOKENS, and a name cannot be both: take it out "
                "there first. It keeps its data"
            )
        if name == GENERATED_NAME:
            raise ValueError(f"The name {name} is kept for the generated token: choose another")

    def _unknown(self, name: str) -> LookupError:
        if name in self._static_names():
            return LookupError(f"{name} is not in the store: its token is in MCP_AUTH_TOKENS")
        return LookupError(f"No buyer in the store is named {name!r}: see the list, or add it")


def _saving(old: BuyerRecord | None, new: BuyerRecord) -> list[Operation]:
    before, after = (
        {each.hash for each in record.tokens} if record else set() for record in (old, new)
    )
    return [
        Put(records.name_key(new.name), msgspec.json.encode(new)),
        *(Delete(records.token_key(hash)) for hash in before - after),
        *(Put(records.token_key(hash), new.name.encode()) for hash in after - before),
        Add(records.REVISION, 1),
        Add(records.LIMITED, new.is_limited - bool(old and old.is_limited)),
    ]


def _as_buyer(record: BuyerRecord, seen: bytes | None) -> Buyer:
    overlap = max((each.expires_at or 0 for each in record.tokens), default=0)
    return Buyer(
        record.name,
        record.status,
        record.scopes,
        record.limit.text if record.limit else None,
        bool(record.tokens),
        _at(overlap) if overlap > time.time() else None,
        _at(record.created_at),
        _at(record.changed_at),
        _at(int(seen)) if seen else None,
    )


def _at(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _scopes(given: Scopes) -> tuple[str, ...] | None:
    if given is None:
        return None
    entries = [given] if isinstance(given, str) else given
    scopes = read_scopes(tuple(entry.replace(",", " ") for entry in entries))
    if not scopes:  # Taken for "no scopes given", it would give them all.
        raise ValueError("The list of scopes is empty: name some, or give no list to allow all")
    return tuple(dict.fromkeys(scopes))


def _limit(text: str | None) -> Limit | None:
    if text is None:
        return None
    try:
        requests, seconds = read_rate(text)
    except ValueError as problem:
        raise ValueError(f"Bad limit {text!r}: {problem}") from None
    if seconds > _LONGEST_SECONDS or requests > 10**12:
        raise ValueError(f"Bad limit {text!r}: the most is a trillion requests, and one year")
    return Limit(text.strip(), requests, seconds)


def _register(hooks: list[Any], hook: object) -> None:
    if not inspect.iscoroutinefunction(hook):
        raise TypeError("A hook of server.buyers must be an async def that takes the buyer's name")
    hooks.append(hook)


async def _sentences(
    hooks: Sequence[Callable[[str], Awaitable[Iterable[str] | None]]], name: str
) -> Sentences:
    found: Sentences = []
    for hook in hooks:
        given = await hook(name) or ()
        found += [given] if isinstance(given, str) else given
    return found


def _refuse_if_any(obstacles: Sentences, verdict: str) -> None:
    if obstacles:
        more = len(obstacles) - _OBSTACLES_SHOWN
        rest = [f"And {more} more"] if more > 0 else []
        raise ValueError(". ".join([verdict, *obstacles[:_OBSTACLES_SHOWN], *rest]))


def _nothing_held(name: str) -> LookupError:
    return LookupError(f"Nothing is held for {name!r}: spell it as the list of buyers does")
