"""What a back end provides. Grouping, time-outs, reconnection and listeners are built on it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NamedTuple, NoReturn

from adcp_http.settings import ConfigError
from adcp_http.store.base import StoreUnavailable

FORMAT = 1
TIMEOUT = 4.0
"""Seconds that a round trip may take."""
HEARTBEAT = 5.0
"""Seconds between tests of a connection that only listens."""

PAGE_RECORDS = 2000
PAGE_BYTES = 4 * 2**20
"""A page of a dump ends at either limit."""

CHECK, PUT, DELETE, ADD, NOTIFY, PUT_UNLISTED = range(6)

Step = tuple[int, int, str, int, int, float | None]
"""The commit's number, the kind, the key, the value's start and length, and the ttl.

The value is a slice of `Plan.values`, counted from 1; a length of -1 means none. An `ADD` has its
amount there, in decimal. A `NOTIFY` has the text to broadcast as its key.
"""

Range = tuple[str, str, int]
"""The lowest key, a key above the highest, and how many to give at most."""

Rows = list[tuple[str, bytes]]

Record = tuple[str, bytes, float | None]
"""The key, the value, and the seconds that it has left."""


class StoreRefused(StoreUnavailable, ConfigError):
    """The store answers, but is not fit to use until someone changes it."""


class ReadOnly(StoreUnavailable):
    """The server applied nothing, because it takes no writes. Another may have taken its place."""


class Plan(NamedTuple):
    """Commits to apply in order, each alone, in one transaction. Each has its checks first."""

    steps: list[Step]
    values: bytes
    durable: bool
    sweep: int
    """How many expired keys to remove afterwards, at most."""
    required: Mapping[str, str] = {}
    """Unless each of these keys holds its text, nothing is applied. They are not locked."""


class Outcome(NamedTuple):
    conflicts: Sequence[int]
    """For each commit that failed, the index of its first failing step."""
    totals: Sequence[int]
    """The new total of each `ADD` that was applied, in order."""
    swept: int


class Connection(ABC):
    """Does one thing at a time, and never retries. It is closed after any error."""

    server = ""
    """Set by `prepare`. It differs from one server to another, and after a restart."""

    @abstractmethod
    async def prepare(self) -> None:
        """Connects, vets the store, and lays it out if it is empty."""

    async def vet(self) -> None:  # noqa: B027
        """Raises `StoreRefused` if the server's settings, which can change, could lose a commit."""

    async def is_lost(self) -> bool:
        """Whether the other end is known to have hung up."""
        return False

    async def reaches_primary(self) -> bool:
        """Asks the other end whether it still takes writes."""
        return True

    @abstractmethod
    async def get(self, keys: list[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def scan(self, ranges: Sequence[Range]) -> list[Rows]:
        """The first keys of each range, in order."""

    @abstractmethod
    async def apply(self, plan: Plan) -> Outcome | None:
        """None if what the plan requires is not so."""

    @abstractmethod
    async def watch(self, ready: Callable[[], None], hear: Callable[[str], None]) -> NoReturn:
        """Passes on every broadcast after `ready`, and raises once it may have missed one."""

    @abstractmethod
    async def close(self) -> None: ...

    # What follows is for work on a whole store, which has a connection to itself.

    @abstractmethod
    async def count(self) -> int | None:
        """About how many records there are, if that is cheap to tell."""

    @abstractmethod
    def dump(self) -> AsyncIterator[list[Record]]:
        """Every record, listed or not, in pages that may be empty. One may come twice."""

    @abstractmethod
    async def look_up(self, keys: list[str]) -> list[Record]:
        """Those of these records that exist."""

    @abstractmethod
    def snapshot(self) -> AbstractAsyncContextManager[None]:
        """In this block, each dump shows the store as it was at the start. Others go on writing."""

    @abstractmethod
    async def fence(self, exempt: str, reason: str) -> None:
        """Stops writers that do not check the identity, and lets no commit in flight land later.

        Only the key `exempt` may still be written. Raises `StoreRefused` if it cannot stop them.
        """

    @abstractmethod
    async def unfence(self) -> None: ...

    async def await_commits(self) -> None:  # noqa: B027
        """Returns when every commit that has passed what its plan requires has ended."""


class Backend(ABC):
    name: str
    """Its URL, with no password."""
    shared_between_hosts = True
    persistent = True
    file: Path | None = None

    @abstractmethod
    def connection(self) -> Connection: ...

    async def close(self) -> None:  # noqa: B027
        """The store was closed, so its next use may find another in its place."""


def store_lost(sign: str) -> StoreRefused:
    return StoreRefused(
        f"{sign}, so a retry could book twice. Put the store back, and service resumes. To go on"
        " without the buys and keys that were lost, restart the whole agent"
    )


def require_format(found: int) -> None:
    if found > FORMAT:
        raise StoreRefused(
            f"it has format {found}, and this adcp-http reads format {FORMAT}: upgrade adcp-http"
        )


def sql_text(text: str) -> str:
    """A literal, for statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


def split_values(lengths: Sequence[int], joined: bytes) -> list[bytes | None]:
    """Cuts up values that travelled as one string. A length of -1 means none."""
    values: list[bytes | None] = []
    end = 0
    for length in lengths:
        values.append(None if length < 0 else joined[end : (end := end + length)])
    return values
