"""Buyers' property and collection lists: fetched through the guard, cached, and matched."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from adcp_http.core.call import Call
from adcp_http.core.context import Context
from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields, fields_of
from adcp_http.json import Json
from adcp_http.outbound.guard import Blocked, Unreachable, vet
from adcp_http.outbound.tools import Refused, RemoteAgent, require_bearer
from adcp_http.outbound.urls import parse_url
from adcp_http.selling.remote import Cache, client_for
from adcp_http.timestamps import Instant

log = logging.getLogger(__name__)

Kind = Literal["property", "collection"]

MOST_LISTS = 20
MOST_ENTRIES = 100_000
_MOST_PAGES = 1000
_PAGE_SIZES = {"property": 1000, "collection": 200}
"""Small enough for the guard's default limit, though MCP sends each page twice."""
_BYTES_PER_KEY = 200
_LARGEST_BYTES = 32 * 2**20
_CACHED_BYTES = 64 * 2**20
_UNSTATED_SECONDS = 300
_LONGEST_SECONDS = 86_400


class _Identifier(msgspec.Struct):
    type: str
    value: str


class _Collection(msgspec.Struct):
    collection_rid: str | None = None
    publisher_domain: str | None = None
    collection_id: str | None = None
    distribution_ids: list[_Identifier] = []


class _Pagination(msgspec.Struct):
    has_more: bool = False
    cursor: str | None = None


class _Page(msgspec.Struct):
    identifiers: list[_Identifier] | None = None
    collections: list[_Collection] | None = None
    pagination: _Pagination = msgspec.field(default_factory=_Pagination)
    resolved_at: Instant | None = None
    cache_valid_until: Instant | None = None


class _Reference(NamedTuple):
    principal: str
    kind: Kind
    agent_url: str
    list_id: str
    auth_token: str | None


class InventoryList:
    """One resolved list. Ask it about a property or a collection, as `adagents.json` has them."""

    def __init__(self, kind: Kind, agent_url: str, list_id: str) -> None:
        self._named = {"list_type": kind, "agent_url": agent_url, "list_id": list_id}
        self._keys_of = _keys_of_property if kind == "property" else _keys_of_collection
        self._positions: dict[str, list[int]] = {}
        self._count = self._bytes = 0
        self._resolved_at = datetime.now(UTC)

    def __contains__(self, item: Fields) -> bool:
        return any(key in self._positions for key in self._keys_of(fields_of(item)))

    def receipt(self, effect: Literal["include", "exclude"], items: Iterable[Fields]) -> Json:
        """An entry of a product's `list_applications`, given all that the product runs on."""
        keys = (key for item in items for key in self._keys_of(fields_of(item)))
        matched = len({position for key in keys for position in self._positions.get(key, ())})
        return self._named | {
            "effect": effect,
            "resolved_at": self._resolved_at.isoformat(),
            "evaluated_at": datetime.now(UTC).isoformat(),
            "summary": {"matched": matched, "unmatched": self._count - matched},
        }

    def _add(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._positions.setdefault(key, []).append(self._count)
            self._bytes += _BYTES_PER_KEY + len(key)
        self._count += 1


@dataclass
class _Used:
    """What one call has fetched, so that a rerun sees the same and waits for nothing."""

    deadline: float
    lists: dict[_Reference, InventoryList] = field(default_factory=dict)


class InventoryLists:
    """Make one for the agent: it holds the cache."""

    def __init__(self) -> None:
        self._cache: Cache[InventoryList] = Cache(_CACHED_BYTES)
        self._used: WeakKeyDictionary[Call, _Used] = WeakKeyDictionary()

    async def get(self, ctx: Context, kind: Kind, reference: Fields, field: str) -> InventoryList:
        """The whole list, or an `AdcpError` that names `field`."""
        call, named = ctx._call, _reference(ctx, kind, fields_of(reference), field)
        seconds = 2 * call.options.outbound_timeout_seconds
        used = self._used.setdefault(call, _Used(time.monotonic() + seconds))
        if named in used.lists:
            return used.lists[named]
        if len(used.lists) == MOST_LISTS:
            message = f"A request can name {MOST_LISTS} different lists"
            raise AdcpError("INVALID_REQUEST", message, field=field)
        try:
            async with asyncio.timeout(used.deadline - time.monotonic()):
                used.lists[named] = self._cache.get(named) or await self._fetch(call, named, field)
        except Refused as error:
            message = f"The list cannot be read ({error}): check its list_id and auth_token"
            raise AdcpError("REFERENCE_NOT_FOUND", message, field=field) from None
        except (TimeoutError, Unreachable, Blocked) as error:
            log.warning("No list from %s: %r", parse_url(named.agent_url).origin, error)
            message = "The list's agent cannot be reached, or did not give the whole list"
            raise AdcpError(
                "SERVICE_UNAVAILABLE", message, field=field, retry_after=5, no_effect=True
            ) from None
        return used.lists[named]

    async def _fetch(self, call: Call, named: _Reference, field: str) -> InventoryList:
        found, ends = InventoryList(named.kind, named.agent_url, named.list_id), []
        pagination: Json = {"max_results": _PAGE_SIZES[named.kind]}
        request = {"list_id": named.list_id, "resolve": True, "pagination": pagination}
        async with RemoteAgent(client_for(call), named.agent_url, named.auth_token) as agent:
            for _ in range(_MOST_PAGES):
                page = _read(await agent.call(f"get_{named.kind}_list", request))
                for keys in _entries_of(page, named.kind):
                    found._add(keys)
                if found._count > MOST_ENTRIES or found._bytes > _LARGEST_BYTES:
                    break
                found._resolved_at = page.resolved_at or datetime.now(UTC)
                stated = page.cache_valid_until
                ends.append(stated.timestamp() if stated else time.time() + _UNSTATED_SECONDS)
                if not page.pagination.has_more:
                    until = min(*ends, time.time() + _LONGEST_SECONDS)
                    size = found._bytes + 10 * _BYTES_PER_KEY + len(str(named))
                    self._cache.put(named, found, until=until, size=size)
                    return found
                if page.pagination.cursor in (None, pagination.get("cursor")):
                    raise Unreachable("it has more, but gives no new cursor")
                pagination["cursor"] = page.pagination.cursor
        message = f"The list is too large: it can have {MOST_ENTRIES:,} short entries"
        raise AdcpError("INVALID_REQUEST", message, field=field)


def _reference(ctx: Context, kind: Kind, given: Mapping[str, Any], field: str) -> _Reference:
    if ctx.auth_info is None:  # A stranger must not make the agent send requests.
        raise AdcpError("AUTH_MISSING", "A request that names a list needs credentials")
    # A release that lacks the field has not checked its shape.
    ctx.require_valid(given, f"core/{kind}-list-ref.json")
    url, token = given["agent_url"].strip(), given.get("auth_token")
    try:
        vet(url, loopback_only=ctx._call.options.outbound_loopback_only)
        if token is not None:
            require_bearer(token)
    except Blocked as error:
        message = f"The list cannot be fetched: {error}"
        raise AdcpError("INVALID_REQUEST", message, field=field) from None
    return _Reference(ctx.auth_info.principal, kind, url, given["list_id"], token)


def _read(reply: Json) -> _Page:
    try:
        return msgspec.convert(reply, _Page)
    except msgspec.ValidationError as error:
        raise Unreachable(f"that is not a list: {error}") from None


def _entries_of(page: _Page, kind: Kind) -> Iterator[Iterable[str]]:
    if kind == "property" and page.identifiers is not None:
        return ([_key(each.type, each.value)] for each in page.identifiers)
    if kind == "collection" and page.collections is not None:
        return map(_keys_of_entry, page.collections)
    # Read as empty, a list of what to exclude would exclude nothing.
    raise Unreachable("it gave the list without its entries")


def _key(type: str, value: str) -> str:
    if type not in ("domain", "subdomain"):
        return f"{type} {value}"
    host = value.strip().lower().removesuffix(".")
    label, _, rest = host.partition(".")
    return f"domain {rest if label in ('www', 'm') and '.' in rest else host}"


def _keys_of_property(item: Mapping[str, Any]) -> Iterator[str]:
    for each in item["identifiers"]:
        yield _key(each["type"], each["value"])
        if each["type"] in ("domain", "subdomain"):
            labels = each["value"].lower().split(".")
            yield from (f"domain *.{'.'.join(labels[n:])}" for n in range(1, len(labels)))


def _keys_of_collection(item: Mapping[str, Any]) -> Iterator[str]:
    identifiers = [
        _Identifier(each["type"], each["value"])
        for place in item.get("distribution", ())
        for each in place.get("identifiers", ())
    ]
    rid, domain = item.get("collection_rid"), item.get("publisher_domain")
    return _keys_of_entry(_Collection(rid, domain, item["collection_id"], identifiers))


def _keys_of_entry(entry: _Collection) -> Iterator[str]:
    if entry.collection_rid:
        yield f"rid {entry.collection_rid}"
    if entry.publisher_domain and entry.collection_id:
        yield f"at {entry.publisher_domain.lower()} {entry.collection_id}"
    yield from (_key(each.type, each.value) for each in entry.distribution_ids)
