"""Who a buyer is, and which governance agents its `brand.json` lets sign for it."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from adcp_http.json import Json, as_objects, object_in
from adcp_http.outbound.client import OutboundClient
from adcp_http.outbound.guard import Blocked, Unreachable
from adcp_http.outbound.urls import BadUrl, canonical_url, parse_url
from adcp_http.selling.governance.tokens import Untrusted
from adcp_http.selling.remote import Cache

_PATH = "/.well-known/brand.json"
_CACHED_BYTES = 2**20
_CACHED_SECONDS = 3600
_COOLDOWN_SECONDS = 30


@dataclass(frozen=True)
class BuyerIdentity:
    """What the seller has on record for a caller. It must never come from a request."""

    domain: str
    """Where its `brand.json` is."""
    agent_url: str
    """The URL of its buying agent, by which its governance agent knows it."""

    def __post_init__(self) -> None:
        if not _is_https(f"https://{self.domain}") or not set("/?#").isdisjoint(self.domain):
            raise ValueError("Write the buyer's domain with no https:// or path, as agency.example")
        if not _is_https(self.agent_url):
            raise ValueError("Write the buyer's agent URL in full, as https://agency.example/mcp")


class BrandUnreadable(Exception):
    """Its text is for the log."""


class _Brand(NamedTuple):
    key_urls: dict[str, str | None]
    """The `jwks_uri` of each governance agent, by its URL."""
    fetched_at: float


class Brands:
    def __init__(self) -> None:
        self._known: Cache[_Brand] = Cache(_CACHED_BYTES)

    async def keys_of(self, client: OutboundClient, domain: str, issuer: str) -> str | None:
        """The issuer's own `jwks_uri`, if it has one. Raises unless the buyer names the issuer."""
        brand, issuer, now = self._known.get(domain), canonical_url(issuer), time.time()
        if not brand or (
            issuer not in brand.key_urls and now >= brand.fetched_at + _COOLDOWN_SECONDS
        ):
            brand = _Brand(_governance_agents(await _fetch(client, domain)), now)
            self._known.put(domain, brand, until=now + _CACHED_SECONDS, size=len(str(brand)))
        if issuer not in brand.key_urls:
            problem = f"its iss is not a governance agent in https://{domain}{_PATH}"
            raise Untrusted("issuer_not_authorized", problem)
        return brand.key_urls[issuer]


async def _fetch(client: OutboundClient, domain: str) -> Json:
    """AdCP lets it point elsewhere once."""
    try:
        document = object_in(await client.get(f"https://{domain}{_PATH}"))
        if isinstance(house := document.get("house"), str):
            document = object_in(await client.get(f"https://{house}{_PATH}"))
        elif isinstance(location := document.get("authoritative_location"), str):
            document = object_in(await client.get(location))
    except (Unreachable, Blocked) as error:
        raise BrandUnreadable(f"{domain}{_PATH}: {error}") from None
    if not document:
        raise BrandUnreadable(f"{domain}{_PATH} is not a JSON object")
    return document


def _governance_agents(document: Json) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for part in as_objects([document, document.get("house")]) + as_objects(document.get("brands")):
        for agent in as_objects(part.get("agents")):
            if agent.get("type") == "governance" and isinstance(url := agent.get("url"), str):
                keys = agent.get("jwks_uri")
                found.setdefault(canonical_url(url), None if keys is None else str(keys))
    return found


def _is_https(text: str) -> bool:
    try:
        url = parse_url(text)
    except BadUrl:
        return False
    return url.scheme == "https" and not url.has_userinfo
