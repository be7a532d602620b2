"""How a document and its index lie in the store."""

import re
import secrets
import time
from collections.abc import Mapping
from functools import lru_cache
from itertools import combinations
from typing import Any

import msgspec

from adcp_http import json
from adcp_http.core.documents.listings import Entry, digest, relisting
from adcp_http.store import Delete, Operation, Put, key_of
from adcp_http.store.counters import ttl_until

DOCUMENTS = "doc/"
MAX_INDEXED_FIELDS = 4

_LONGEST_PART = 300
_is_plain = re.compile(r"[A-Za-z0-9_./-]*").fullmatch


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    value: msgspec.Raw
    index: dict[str, Any] = {}
    sandbox: bool = False
    """Whether only sandbox accounts have written it, so that a reset may remove it."""
    listing: Entry | None = None


class _Value(msgspec.Struct, gc=False):
    value: msgspec.Raw


read_record = msgspec.json.Decoder(Record).decode
_read_value = msgspec.json.Decoder(_Value).decode


def value_in(stored: bytes) -> msgspec.Raw:
    """A record's document. Its index and listing, which may be as long, are not decoded."""
    return _read_value(stored).value


def key_part(text: str) -> str:
    """Any text as one step of a key. Quoting never yields "%%", so a digest is no one's name."""
    part = text.replace("/", "%2F") if _is_plain(text) else key_of(text)
    return part if len(part) <= _LONGEST_PART else "%%" + digest(part.encode())


def index_prefix(collection_prefix: str, where: Mapping[str, Any]) -> str:
    """Under this lies one empty row for each document of the collection with these values."""
    selector = digest(json.encode(sorted(where.items())))
    return f"idx/{collection_prefix.removeprefix(DOCUMENTS)}{selector}/"


def replacing(
    key: str, old: Record | None, new: Record | None, ttl: float | None
) -> list[Operation]:
    listed, to_list = old.listing if old else None, new.listing if new else None
    if to_list:
        ttl = ttl_until(to_list.expiry)
    operations: list[Operation] = [Delete(key) if new is None else Put(key, json.encode(new), ttl)]
    if listed != to_list:
        collection, _, name = key.removeprefix(DOCUMENTS).rpartition("/")
        operations += relisting(collection + "/", name, listed, to_list)
    if not ((old and old.index) or (new and new.index)):
        return operations
    rows = _index_rows(key, new)
    stale = [Delete(row) for row in _index_rows(key, old) if row not in rows]
    return [*stale, *[Put(row, b"", ttl) for row in rows], *operations]


def _index_rows(key: str, record: Record | None) -> list[str]:
    if not (record and record.index):
        return []
    collection, _, name = key.rpartition("/")
    fields = json.encode(record.index)
    prefixes = _index_prefixes if len(fields) <= _LONGEST_PART else _index_prefixes.__wrapped__
    return [prefix + name for prefix in prefixes(collection + "/", fields)]


@lru_cache(maxsize=256)
def _index_prefixes(collection_prefix: str, index: bytes) -> list[str]:
    """One for every combination of fields, so that any filter reads just its own page."""
    fields = json.decode(index).items()
    return [
        index_prefix(collection_prefix, dict(chosen))
        for size in range(1, len(fields) + 1)
        for chosen in combinations(fields, size)
    ]


def new_id(prefix: str) -> str:
    """Ids sort by time, so lists come in the order things were made, and an index grows at one end.

    Each shows the microsecond in which it was made. Its other 80 bits are random.
    """
    return f"{prefix}_{time.time_ns() // 1000:014x}{secrets.token_hex(10)}"
