"""The `[security]` and `[auth]` options."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, ModelWrapValidatorHandler, model_validator

from adcp_http import json
from adcp_http.middleware.auth.tokens import check_name, parse_token_scopes, parse_tokens
from adcp_http.middleware.hosts import check_secure_url, parse_host_pattern, parse_origin
from adcp_http.middleware.proxy import parse_trust
from adcp_http.middleware.security_headers import merge_policy
from adcp_http.settings import (
    AnyCase,
    ConfigError,
    Given,
    Settings,
    Size,
    TextList,
    option,
    spelling_of,
    split_list,
)

Algorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]
_PATH = re.compile(r"(?:/(?!\.+(?:/|$))[\w.~!$&'()*+,;=@-]+)*", re.ASCII)
_SCOPE = re.compile(r"[!#-\[\]-~]+")


def _origins(entries: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        entry if entry == "*" else parse_origin(entry) or _not_origin(entry) for entry in entries
    )


def _not_origin(entry: str) -> str:
    raise ValueError(
        f"{entry!r} is not an origin: write https://app.example.com, with no path, or *"
    )


def _hosts(entries: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(parse_host_pattern(entry) or _not_host(entry) for entry in entries)


def _not_host(entry: str) -> str:
    raise ValueError(f"{entry!r} is not a host: write a name, name:port, *.name or *")


def _base_path(text: str) -> str:
    path = f"/{text.strip().strip('/')}".rstrip("/")
    if not _PATH.fullmatch(path):
        raise ValueError("write a path such as /sales, with no host and no query")
    return path


def _trust(value: Any) -> str | None:
    entries = split_list(value)
    text = ", ".join(map(str, entries)) if isinstance(entries, list | tuple) else str(value)
    if value is None or text.lower() in ("", "false"):
        return None
    parse_trust(text)
    return text


def _policy(value: Any) -> str | None:
    text = str(value).strip()
    if value is None or text.lower() in ("", "true"):
        return None
    if text.lower() == "false":
        return "false"
    merge_policy(text)
    return text


def _framing(value: Any) -> str:
    text = str(value).strip().upper()
    return "false" if text == "FALSE" else text


def read_scopes(entries: tuple[str, ...]) -> tuple[str, ...]:
    scopes = tuple(scope for entry in entries for scope in entry.split())
    if not all(map(_SCOPE.fullmatch, scopes)):
        raise ValueError("a scope is ASCII text with no quotes or backslashes")
    return scopes


def _algorithms(value: Any) -> Any:
    entries = split_list(value)
    if not isinstance(entries, list | tuple):
        return entries
    spelt = {name.lower(): name for name in get_args(Algorithm)}
    return [spelt.get(str(entry).strip().lower(), entry) for entry in entries]


def _principals(names: dict[str, str]) -> dict[str, str]:
    return {subject: check_name(name, repr(subject)) for subject, name in names.items()}


def read_rate(text: str) -> tuple[int, int]:
    """The requests and the seconds of a limit in slowapi's notation."""
    from limits import parse_many  # slow to import

    with suppress(ValueError):
        (limit,) = parse_many(text)
        if limit.amount:
            return limit.amount, limit.get_expiry()
    raise ValueError("write one limit above zero, such as 20/minute or 500 per 10 seconds")


def _table(value: Any) -> Any:
    return json.decode(value) if isinstance(value, str) else value


Algorithms = Annotated[tuple[Algorithm, ...], BeforeValidator(_algorithms)]
BasePath = Annotated[str, AfterValidator(_base_path)]
Framing = Annotated[Literal["DENY", "SAMEORIGIN", "false"], BeforeValidator(_framing)]
Hosts = Annotated[TextList, AfterValidator(_hosts)]
Origins = Annotated[TextList, AfterValidator(_origins)]
Policy = Annotated[str | None, BeforeValidator(_policy)]
Principals = Annotated[dict[str, str], BeforeValidator(_table), AfterValidator(_principals)]
Scopes = Annotated[TextList, AfterValidator(read_scopes)]
SecureUrl = Annotated[str, AfterValidator(check_secure_url)]
Tokens = Annotated[dict[str, tuple[str, ...]], BeforeValidator(parse_tokens)]
TokenScopes = Annotated[dict[str, Scopes], BeforeValidator(parse_token_scopes)]
TrustProxy = Annotated[str | None, BeforeValidator(_trust)]


_NEEDS = {
    "jwt_audience": "jwt_issuer",
    "jwt_client_ids": "jwt_issuer",
    "jwt_jwks_url": "jwt_issuer",
    "jwt_principals": "jwt_issuer",
}

_NEED_AUTH = (
    "auth_tokens",
    "auth_challenge_handshake",
    "jwt_issuer",
    "required_scopes",
    "advertised_scopes",
    "resource_metadata_url",
)


class SecurityOptions(Settings):
    allowed_hosts: Hosts = option(
        (),
        "MCP_ALLOWED_HOSTS",
        "security.allowed_hosts",
        "Hosts to answer for besides loopback and the bind host: `name`, `name:port`, `*.name` "
        "or `*`. Unset, any host also passes through a trusted proxy or Lambda's gateway.",
    )
    trust_proxy: TrustProxy = option(
        None,
        "MCP_TRUST_PROXY",
        "security.trust_proxy",
        "Whose `X-Forwarded-*` headers to believe: a hop count, or a list of `loopback`, "
        "`linklocal`, `uniquelocal`, IPs, CIDRs and host names, which are resolved at start.",
    )
    base_path: BasePath = option(
        "",
        "MCP_BASE_PATH",
        "security.base_path",
        "The start of the public path, such as `/sales`, if a gateway takes it off. Advertised "
        "URLs and signature checks include it.",
    )
    body_size_limit: Size = option(
        16 * 1024 * 1024,
        "MCP_BODY_SIZE_LIMIT",
        "security.body_size_limit",
        "The largest request body, in bytes or as `512kb` or `16mb` (1 kb is 1,024 bytes).",
        gt=0,
    )
    anonymous_body_size_limit: Size = option(
        64 * 1024,
        "MCP_ANONYMOUS_BODY_SIZE_LIMIT",
        "security.anonymous_body_size_limit",
        "The largest body of a request that has no credentials, within `body_size_limit`.",
        gt=0,
    )
    body_memory_limit: Size = option(
        64 * 1024 * 1024,
        "MCP_BODY_MEMORY_LIMIT",
        "security.body_memory_limit",
        "The bytes that a worker holds of all bodies still arriving; at least `body_size_limit`.",
        gt=0,
    )
    anonymous_share: float = option(
        0.2,
        "MCP_ANONYMOUS_SHARE",
        "security.anonymous_share",
        "The part of a worker's time that all requests without valid credentials may take while "
        "buyers are calling. `1` turns the limit off.",
        gt=0,
        le=1,
    )
    large_request_share: float = option(
        0.5,
        "MCP_LARGE_REQUEST_SHARE",
        "security.large_request_share",
        "The part of a worker's time that requests of over 32 KiB may take while smaller ones "
        "are arriving. `1` turns the limit off.",
        gt=0,
        le=1,
    )
    body_timeout_seconds: float = option(
        60,
        "MCP_BODY_TIMEOUT_SECONDS",
        "security.body_timeout_seconds",
        "How long a request body may take from its first byte to its last.",
        gt=0,
    )
    rate_limit_max: int = option(
        6000,
        "MCP_RATE_LIMIT_MAX",
        "security.rate_limit_max",
        "Requests that one client address may make in a window, or both at once, as in "
        "`20/minute`. `0` turns the limit off.",
        ge=0,
    )
    rate_limit_window_ms: int = option(
        60_000,
        "MCP_RATE_LIMIT_WINDOW_MS",
        "security.rate_limit_window_ms",
        "The window's length in milliseconds. It opens with a client's first request.",
        gt=0,
        le=366 * 86_400_000,
    )
    rate_limit_ipv6_prefix: int = option(
        56,
        "MCP_RATE_LIMIT_IPV6_PREFIX",
        "security.rate_limit_ipv6_prefix",
        "IPv6 addresses that share this many leading bits count as one client.",
        ge=16,
        le=128,
    )
    rate_limit_max_clients: int = option(
        50_000,
        "MCP_RATE_LIMIT_MAX_CLIENTS",
        "security.rate_limit_max_clients",
        "Clients that a worker keeps count of. When full, it forgets the quieter half.",
        ge=2,
    )
    cors_origin: Origins = option(
        (),
        "MCP_CORS_ORIGIN",
        "security.cors_origin",
        "Origins whose pages may call the agent, or `*` for all. Unset, CORS is off.",
    )
    cors_credentials: bool = option(
        False,
        "MCP_CORS_CREDENTIALS",
        "security.cors_credentials",
        "Lets pages on `cors_origin` send cookies. Cannot be used with `*`.",
    )
    helmet_csp: Policy = option(
        None,
        "MCP_HELMET_CSP",
        "security.helmet_csp",
        "Directives that replace or add to Helmet's Content Security Policy; `false` sends none.",
    )
    helmet_frame_options: Framing = option(
        "DENY",
        "MCP_HELMET_FRAME_OPTIONS",
        "security.helmet_frame_options",
        "The `X-Frame-Options` header: `DENY`, `SAMEORIGIN`, or `false` for none.",
    )
    helmet_hsts: bool = option(
        False,
        "MCP_HELMET_HSTS",
        "security.helmet_hsts",
        "Sends `Strict-Transport-Security`, subdomains included. Only for hosts served over HTTPS.",
    )
    helmet_hsts_max_age: int = option(
        15_552_000,
        "MCP_HELMET_HSTS_MAX_AGE",
        "security.helmet_hsts_max_age",
        "How many seconds browsers remember `helmet_hsts`. AdCP asks for a year, `31536000`.",
        ge=0,
    )
    auth: Annotated[Literal["required", "none"], AnyCase] = option(
        "required",
        "MCP_AUTH",
        "auth.mode",
        "`none` opens every tool to everyone, as the one caller `anonymous`.",
    )
    auth_tokens: Tokens = option(
        {},
        "MCP_AUTH_TOKENS",
        "auth.tokens",
        "Static tokens: `name:token,…`, or in TOML a table of name to token. The name is the "
        "principal. With no auth configured, a token is generated into `.adcp/token`.",
        secret=True,
    )
    auth_token_scopes: TokenScopes = option(
        {},
        "MCP_AUTH_TOKEN_SCOPES",
        "auth.token_scopes",
        "The scopes of static tokens: `name:scope scope,…`, or in TOML a table of name to scopes. "
        "A token that is not named has every scope.",
    )
    auth_challenge_handshake: bool | None = option(
        None,
        "MCP_AUTH_CHALLENGE_HANDSHAKE",
        "auth.challenge_handshake",
        "Answers an MCP handshake without credentials with 401, so that connectors start a login. "
        "Unset: on when OAuth is the only credential and no tool is public.",
    )
    jwt_issuer: SecureUrl | None = option(
        None,
        "MCP_AUTH_JWT_ISSUER",
        "auth.jwt_issuer",
        "Accepts JWT access tokens from this OAuth issuer, written exactly as in their `iss`.",
    )
    jwt_audience: TextList = option(
        (),
        "MCP_AUTH_JWT_AUDIENCE",
        "auth.jwt_audience",
        "The `aud` values to accept, usually the public URL of `/mcp`.",
    )
    jwt_client_ids: TextList = option(
        (),
        "MCP_AUTH_JWT_CLIENT_IDS",
        "auth.jwt_client_ids",
        "Accepts only tokens issued to these OAuth clients, even with no `aud`, as Cognito's are. "
        "`jwt_issuer` needs this or `jwt_audience`.",
    )
    jwt_scope_claims: TextList = option(
        ("scope", "scp"),
        "MCP_AUTH_JWT_SCOPE_CLAIMS",
        "auth.jwt_scope_claims",
        "The claims that hold a token's scopes, such as `roles` or `realm_access.roles`.",
        min_length=1,
    )
    jwt_jwks_url: SecureUrl | None = option(
        None,
        "MCP_AUTH_JWT_JWKS_URL",
        "auth.jwt_jwks_url",
        "Where the issuer's public keys are. Unset: the `jwks_uri` in its metadata.",
    )
    jwt_algorithms: Algorithms = option(
        ("RS256", "PS256", "ES256", "EdDSA"),
        "MCP_AUTH_JWT_ALGORITHMS",
        "auth.jwt_algorithms",
        "The signature algorithms to accept. Only public-key algorithms can be listed.",
        min_length=1,
    )
    jwt_leeway_seconds: int = option(
        30,
        "MCP_AUTH_JWT_LEEWAY_SECONDS",
        "auth.jwt_leeway_seconds",
        "How far the issuer's clock may be from ours.",
        ge=0,
        le=3600,
    )
    jwt_principals: Principals = option(
        {},
        "MCP_AUTH_JWT_PRINCIPALS",
        "auth.jwt_principals",
        "A table (in the environment, JSON) of JWT subject to principal, which makes that "
        "subject the same caller as the static token of that name.",
    )
    required_scopes: Scopes = option(
        (),
        "MCP_AUTH_REQUIRED_SCOPES",
        "auth.required_scopes",
        "Scopes that a JWT, or a caller from `authenticate`, must all have.",
    )
    advertised_scopes: Scopes = option(
        (),
        "MCP_AUTH_ADVERTISED_SCOPES",
        "auth.advertised_scopes",
        "The scopes that clients are told to request. Unset: `required_scopes`.",
    )
    resource_metadata_url: SecureUrl | None = option(
        None,
        "MCP_AUTH_RESOURCE_METADATA_URL",
        "auth.resource_metadata_url",
        "The RFC 9728 document that a 401 points to. Unset: our own, if `jwt_issuer` is set.",
    )

    @property
    def oauth_enabled(self) -> bool:
        return self.jwt_issuer is not None

    @property
    def scopes_to_request(self) -> tuple[str, ...]:
        return self.advertised_scopes or self.required_scopes

    @model_validator(mode="wrap")
    @classmethod
    def _read_rate(cls, given: dict[str, Any], validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A limit in slowapi's notation sets the window too."""
        entry = given.get("rate_limit_max")
        text, origin = entry if isinstance(entry, Given) else (entry, "an argument")
        if not (isinstance(text, str) and re.search("/|per", text, re.IGNORECASE)):
            return validate(given)
        if "rate_limit_window_ms" in given:
            problem = "{} names its own window, so {} would have no effect: remove one"
            raise _conflict(problem, "rate_limit_max", "rate_limit_window_ms")
        try:
            count, seconds = read_rate(text)
        except ValueError as problem:
            raise ConfigError(f"Bad rate_limit_max {text!r}, from {origin}: {problem}") from None
        read = {"rate_limit_max": count, "rate_limit_window_ms": seconds * 1000}
        return validate(given | {name: Given(value, origin) for name, value in read.items()})

    @model_validator(mode="after")
    def _check_security_options(self) -> Self:
        if self.cors_credentials and "*" in self.cors_origin:
            raise _conflict(
                "{} cannot be used with * in {}: list the origins",
                "cors_credentials",
                "cors_origin",
            )
        if self.jwt_issuer and not (self.jwt_audience or self.jwt_client_ids):
            problem = "{} needs {}, or {} if its tokens have no aud"
            raise _conflict(problem, "jwt_issuer", "jwt_audience", "jwt_client_ids")
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise _conflict("{} needs {}: set both or neither", name, needed)
        for name, scopes in self.auth_token_scopes.items():
            # Either mistake would leave the token that was meant with every scope.
            if name not in self.auth_tokens:
                problem = "{} has a name that is not in {}: spell it the same in both"
                raise _conflict(problem, "auth_token_scopes", "auth_tokens")
            if not scopes:
                problem = f"{{}} gives {name} no scope: list some, or leave it out to give it all"
                raise _conflict(problem, "auth_token_scopes")
        for name in _NEED_AUTH:
            if self.auth == "none" and getattr(self, name):
                raise _conflict("{} is none, so {} would have no effect: remove one", "auth", name)
        return self


def _conflict(message: str, *names: str) -> ConfigError:
    spelt = [f"{name} ({spelling_of(SecurityOptions.model_fields[name]).env})" for name in names]
    return ConfigError(message.format(*spelt))
