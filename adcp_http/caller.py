"""Who is calling."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from time import time
from typing import Any


class Grant:
    """A caller's access on its present terms, which an operator may withdraw."""

    def __init__(self) -> None:
        self.is_withdrawn = False
        self._watchers: dict[object, Callable[[], object]] = {}

    @property
    def is_watched(self) -> bool:
        return bool(self._watchers)

    def watch(self, end: Callable[[], object]) -> Callable[[], None]:
        """Calls `end` when it is withdrawn, and returns how to stop watching."""
        if self.is_withdrawn:
            return asyncio.get_running_loop().call_soon(end).cancel
        self._watchers[place := object()] = end
        return lambda: self._watchers.__delitem__(place)

    def withdraw(self) -> None:
        self.is_withdrawn = True
        for end in list(self._watchers.values()):
            end()


@dataclass(frozen=True, slots=True)
class AuthInfo:
    """The verified caller. `principal` scopes everything that is private."""

    principal: str
    scopes: Sequence[str] = ()
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    expires_at: float | None = field(default=None, repr=False, compare=False)
    """When the credentials stop being valid, in seconds since 1970. Open streams end then."""
    all_scopes: bool = field(default=False, repr=False, compare=False)
    """Whether it has every scope that a tool may ask for, and not only `scopes`."""
    grant: Grant | None = field(default=None, repr=False, compare=False, kw_only=True)
    """Set by the agent, to end this caller's open streams when an operator changes its terms."""

    def __post_init__(self) -> None:
        if not isinstance(self.principal, str) or not self.principal:
            raise ValueError("AuthInfo needs a principal: a non-empty name for the caller")
        if isinstance(self.scopes, str):  # As OAuth writes them. `in` would match part of one.
            object.__setattr__(self, "scopes", tuple(self.scopes.split()))

    def missing_scopes(self, needed: Iterable[str]) -> list[str]:
        return [] if self.all_scopes else [scope for scope in needed if scope not in self.scopes]

    @property
    def expired(self) -> bool:
        if self.grant is not None and self.grant.is_withdrawn:
            return True
        return self.expires_at is not None and self.expires_at <= time()


ANONYMOUS = AuthInfo("anonymous", all_scopes=True)
"""Everyone, where auth is off."""
LOCAL = AuthInfo("local", all_scopes=True)
"""Whoever is at the other end of stdio."""
RESERVED_NAMES = ANONYMOUS.principal, LOCAL.principal


@contextmanager
def on_expiry(caller: AuthInfo | None, end: Callable[[], object]) -> Iterator[None]:
    """Calls `end` if the caller's credentials expire, or are withdrawn, within the block."""
    with ExitStack() as stack:
        if caller is not None and caller.grant is not None:
            stack.callback(caller.grant.watch(end))
        if caller is not None and caller.expires_at is not None:
            timer = asyncio.get_running_loop().call_later(caller.expires_at - time(), end)
            stack.callback(timer.cancel)
        yield
