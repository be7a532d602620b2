"""Who is calling."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import time
from typing import Any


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

    def __post_init__(self) -> None:
        if not isinstance(self.principal, str) or not self.principal:
            raise ValueError("AuthInfo needs a principal: a non-empty name for the caller")
        if isinstance(self.scopes, str):  # As OAuth writes them. `in` would match part of one.
            object.__setattr__(self, "scopes", tuple(self.scopes.split()))

    def missing_scopes(self, needed: Iterable[str]) -> list[str]:
        return [] if self.all_scopes else [scope for scope in needed if scope not in self.scopes]

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time()


@contextmanager
def on_expiry(caller: AuthInfo | None, end: Callable[[], object]) -> Iterator[None]:
    """Calls `end` if the caller's credentials expire within the block."""
    if caller is None or caller.expires_at is None:
        yield
        return
    timer = asyncio.get_running_loop().call_later(caller.expires_at - time(), end)
    try:
        yield
    finally:
        timer.cancel()
