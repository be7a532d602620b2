"""The one storage interface. Every feature that keeps state is written once on top of it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

import msgspec

from adcp_http.settings import ConfigError


class Put(NamedTuple):
    """Sets a value, which lasts `ttl` seconds by the store's clock, or for ever."""

    key: str
    value: bytes
    ttl: float | None = None
    listed: bool = True
    """False lets `scan` leave the key out, which spares a store that keeps its order apart."""


class Delete(NamedTuple):
    key: str


class Check(NamedTuple):
    """Lets the commit through only if the key holds exactly `value`; None means absent."""

    key: str
    value: bytes | None


class Add(NamedTuple):
    """Adds to a counter, which `get` shows in decimal. `ttl` counts from its creation."""

    key: str
    amount: int
    ttl: float | None = None


class Notify(NamedTuple):
    """Wakes the channel's listeners in every worker. `message` is at most 4,000 bytes."""

    channel: str
    message: str = ""


Operation = Put | Delete | Check | Add | Notify
Listener = Callable[[str | None], None]


class Conflict(Exception):
    """A `Check` failed, so nothing was written. `key` is the first one that failed."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


class StoreUnavailable(Exception):
    """The store is out of reach or full. A commit that raises this may still have landed."""


State = Literal["draining", "moving", "moved", "incomplete", "backup"]


class Mark(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Why a store is out of service: it is one end of a copy."""

    state: State
    other: str
    """The other end's URL, with no password."""
    since: str
    copy: str
    """Both ends of one copy have the same."""
    closed: tuple[str, ...] = ()
    """A store that is draining still works, but no key with one of these prefixes is taken."""
    checked: bool = False
    """An incomplete copy has every record, and waits only for its source to leave service."""


class Encryption(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    keys: tuple[str, ...]
    """The ids of the keys that records may be under. New records are under the first."""
    complete: bool
    """Whether every secret is under the first."""


class Identity(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a store says of itself. A field that a later release adds stops this one's workers."""

    id: str
    agent: str | None = None
    has_data: bool = False
    mark: Mark | None = None
    encryption: Encryption | None = None


@dataclass
class Owner:
    """Whose store a process takes it to be."""

    name: str | None
    """None accepts any agent's."""
    store_id: str | None = None
    serving: bool = False
    """Only a process that serves calls writes its name into the store."""
    takes_over: bool = False
    """Writes it even over the name of an agent that has data there."""
    keys: Sequence[str] = field(default=(), repr=False)
    """Those that secrets are encrypted with, the newest first."""


_QUOTED = [quote(chr(code), safe="") for code in range(128)]


def key_of(*parts: str) -> str:
    """Joins parts into a key. No text in one part can pass for another part."""
    return "/".join([_quoted(part) for part in parts])


def _quoted(part: str) -> str:
    """For ASCII, a table gives what `quote` does in a fraction of the time."""
    return (
        part.translate(_QUOTED) if part.isascii() else quote(part, safe="", errors="surrogatepass")
    )


class Store(ABC):
    """An ordered map from ASCII keys (at most 2,000 characters) to bytes.

    A store opens on first use, never blocks the event loop, and works again under a new loop.
    An expired key is absent to every operation.
    """

    shared_between_hosts: bool
    """Whether replicas on other machines can see it."""
    persistent: bool
    """Whether it outlives the process."""
    file: Path | None = None
    """Where it is, if it is a file of this machine. Its first use creates that."""

    @property
    def is_new(self) -> bool:
        """Whether this process made it."""
        return False

    def belong_to(self, owner: Owner) -> Owner:
        """From now on, refuses a store that is another agent's or is lost while in use.

        Returns the owner that counts: all of one agent's apps share the first.
        """
        if owner.keys and self.persistent:
            raise ConfigError(f"{self!r} cannot encrypt: unset MCP_ENCRYPTION_KEYS")
        return owner

    async def probe(self) -> Identity | None:
        """Raises `StoreUnavailable` unless a commit would work now."""
        await self.get("probe")
        return None

    @abstractmethod
    async def get(self, *keys: str) -> list[bytes | None]:
        """The value of each key, all read at one instant."""

    @abstractmethod
    async def scan(
        self, prefix: str, *, after: str | None = None, limit: int
    ) -> list[tuple[str, bytes]]:
        """Keys with this prefix, above `after`, in byte order. Fewer than `limit` means no more."""

    @abstractmethod
    async def commit(self, operations: Sequence[Operation], *, durable: bool = True) -> list[int]:
        """Applies all the operations or none, and returns the new total of each `Add`.

        Checks see the state before the commit; writes apply in order. Commits are serialisable,
        checks of absent keys included. A durable commit is on disk when this returns; any other
        may be lost if the store's machine fails.
        """

    @abstractmethod
    async def listen(self, channel: str, listener: Listener) -> Callable[[], None]:
        """Calls `listener`, on this loop, with each later message; returns how to stop.

        It is called with None when messages may have been missed, so it should look again.
        """

    @abstractmethod
    async def close(self) -> None:
        """Releases connections, threads and listeners. A later use opens the store again."""


_PAGE = 500


async def scan_pages(store: Store, prefix: str) -> AsyncIterator[list[tuple[str, bytes]]]:
    after = None
    while rows := await store.scan(prefix, after=after, limit=_PAGE):
        yield rows
        if len(rows) < _PAGE:
            return
        after = rows[-1][0]


async def scan_all(store: Store, prefix: str) -> AsyncIterator[tuple[str, bytes]]:
    async for rows in scan_pages(store, prefix):
        for row in rows:
            yield row


async def delete_all(
    store: Store, prefix: str, *, after: str | None = None, durable: bool = True
) -> int:
    """A page at a time. Says how many keys there were."""
    deleted = 0
    while rows := await store.scan(prefix, after=after, limit=_PAGE):
        await store.commit([Delete(key) for key, _ in rows], durable=durable)
        deleted += len(rows)
    return deleted
