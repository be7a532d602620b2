"""Options for the verification of signed requests."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)

from adcp_http import json
from adcp_http.caller import RESERVED_NAMES
from adcp_http.outbound.options import OutboundOptions
from adcp_http.settings import AnyCase, ConfigError, TextList, beside_file, option

_OPERATION = re.compile(r"[a-z][a-z0-9_]*")
_METHOD = re.compile(r"[a-z]\w*(?:/[A-Za-z]\w*)+|[A-Z]\w*", re.ASCII)


class Buyer(BaseModel):
    """A buyer whose signatures are accepted."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, str_min_length=1, defer_build=True
    )

    name: str
    principal: str | None = None
    scopes: TextList = ()
    keys: tuple[dict[str, Any], ...] = ()
    jwks_file: Path | None = None
    jwks_uri: str | None = None
    revocations_uri: str | None = None
    signed_only: bool = False

    @property
    def caller(self) -> str:
        """A key is a caller of its own, unless `principal` joins it to a token or a JWT."""
        return self.principal or f"signer:{self.name}"

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if sum(map(bool, (self.keys, self.jwks_file, self.jwks_uri))) != 1:
            raise ValueError("give exactly one of keys, jwks_file and jwks_uri")
        if self.revocations_uri and not self.jwks_uri:
            raise ValueError("revocations_uri needs jwks_uri")
        if self.signed_only and not self.principal:
            raise ValueError("signed_only needs principal, the name of the buyer's token")
        if self.principal in RESERVED_NAMES:
            raise ValueError(f"the principal {self.principal} is for callers with no credentials")
        return self


def _buyers(value: Any) -> list[Buyer]:
    entries = json.decode(value) if isinstance(value, str) else value
    if not isinstance(entries, list | tuple):
        raise ValueError("it must be a list: write [[signing.buyers]] for each buyer")
    buyers = [_buyer(entry, number) for number, entry in enumerate(entries, 1)]
    if len({buyer.name for buyer in buyers}) < len(buyers):
        raise ValueError("two buyers have the same name")
    return buyers


def _buyer(entry: Any, number: int) -> Buyer:
    try:
        return Buyer.model_validate(entry)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            problem = f"unknown setting; the settings are {', '.join(Buyer.model_fields)}"
        raise ValueError(": ".join([f"buyer {number}", *map(str, error["loc"]), problem])) from None


def _files_beside(entries: Any, folder: Path) -> Any:
    if not isinstance(entries, list):
        return entries
    return [
        entry | {"jwks_file": beside_file(entry["jwks_file"], folder)}
        if isinstance(entry, dict) and "jwks_file" in entry
        else entry
        for entry in entries
    ]


def _operations(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not _OPERATION.fullmatch(name):
            raise ValueError(f"{name} is not an AdCP operation such as create_media_buy")
    return names


def _methods(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not _METHOD.fullmatch(name) or name == "tools/call":
            raise ValueError(f"{name} is not a JSON-RPC method such as tasks/cancel or CancelTask")
    return names


Operations = Annotated[TextList, AfterValidator(_operations)]
Methods = Annotated[TextList, AfterValidator(_methods)]


class SigningOptions(OutboundOptions):
    signing_buyers: Annotated[tuple[Buyer, ...], BeforeValidator(_buyers)] = option(
        (),
        "MCP_SIGNING_BUYERS",
        "signing.buyers",
        "The buyers whose [signed requests](signing.md) are accepted, as JSON or as "
        "`[[signing.buyers]]` tables. Naming one turns verification on.",
        secret=True,  # A private key pasted here by mistake must not be echoed.
        anchor=_files_beside,
    )
    signing_required_for: Operations = option(
        (),
        "MCP_SIGNING_REQUIRED_FOR",
        "signing.required_for",
        "AdCP operations that are refused with neither a signature nor another credential.",
    )
    signing_warn_for: Operations = option(
        (),
        "MCP_SIGNING_WARN_FOR",
        "signing.warn_for",
        "Operations on trial: a missing or failing signature is logged, and the call goes on "
        "if it has another credential.",
    )
    signing_methods_required_for: Methods = option(
        (),
        "MCP_SIGNING_METHODS_REQUIRED_FOR",
        "signing.methods_required_for",
        "As `required_for`, for JSON-RPC methods such as `tasks/cancel` and `CancelTask`.",
    )
    signing_methods_warn_for: Methods = option(
        (),
        "MCP_SIGNING_METHODS_WARN_FOR",
        "signing.methods_warn_for",
        "As `warn_for`, for JSON-RPC methods.",
    )
    signing_content_digest: Annotated[Literal["required", "either", "forbidden"], AnyCase] = option(
        "required",
        "MCP_SIGNING_CONTENT_DIGEST",
        "signing.content_digest",
        "Whether a signature must cover the body. An agent that serves AdCP 3.2 allows only "
        "`required`.",
    )
    signing_revoked_keys: TextList = option(
        (), "MCP_SIGNING_REVOKED_KEYS", "signing.revoked_keys", "Key ids that are refused."
    )
    signing_max_nonces: int = option(
        1_000_000,
        "MCP_SIGNING_MAX_NONCES",
        "signing.max_nonces",
        "Signed requests that one key may make in six minutes, the life of a nonce.",
        gt=0,
    )

    @property
    def signing_enabled(self) -> bool:
        return bool(self.signing_buyers)

    @model_validator(mode="after")
    def _signing_has_buyers(self) -> Self:
        if not self.signing_buyers and (
            self.signing_required_for
            or self.signing_warn_for
            or self.signing_methods_required_for
            or self.signing_methods_warn_for
            or self.signing_revoked_keys
        ):
            raise ConfigError(
                "[signing] has rules, but no key is known: add [[signing.buyers]] "
                "or set MCP_SIGNING_BUYERS"
            )
        return self
