"""Who is calling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class AuthInfo:
    """The verified caller. `principal` scopes everything that is private."""

    principal: str
    scopes: Sequence[str] = ()
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.principal, str) or not self.principal:
            raise ValueError("AuthInfo needs a principal: a non-empty name for the caller")
