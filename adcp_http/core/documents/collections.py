"""JSON documents in named collections: `ctx.store`, `ctx.shared` and `server.transaction()`."""

import asyncio
import math
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from functools import lru_cache, wraps
from itertools import product
from typing import Any, TypeVar, cast
from urllib.parse import unquote

import msgspec

from adcp_http import json
from adcp_http.core.documents.listings import Entry, Listing, Results, Search, group_sizes, together
from adcp_http.core.documents.records import DOCUMENTS, MAX_INDEXED_FIELDS, index_prefix, key_part
from adcp_http.core.documents.transaction import DocumentChanged, Transaction, Write
from adcp_http.core.paging import (
    DEFAULT_PAGE_SIZE,
    MAX_PAGE_BYTES,
    Page,
    PageFiller,
    cursor_at,
    position_in,
)
from adcp_http.json import Json
from adcp_http.store import Put, Store

SHARED = "shared"
"""The owner of the seller's own documents."""

Where = Mapping[str, Any]
"""Indexed fields and the value that each must have; a list means any of its values."""

_Step = TypeVar("_Step", bound=Callable[..., Coroutine[Any, Any, Any]])

_BATCH = 500
_READ_AT_ONCE = 64
_BACKFILL_BATCH = 100
_BACKFILLED = b"done"
_MOST_SCANS = 100
_LONGEST_TTL = 100 * 365 * 86_400

_collection_part = lru_cache(maxsize=256)(key_part)


class _Digest(str):
    """Stands for a principal that is too long to be read back from a key."""


def private(principal: str) -> str:
    """The owner of a caller's documents."""
    return f"caller:{principal if type(principal) is _Digest else key_part(principal)}"


async def callers_with_documents(store: Store) -> AsyncIterator[str]:
    """Reads one row for each, however many documents it has."""
    prefix, after = DOCUMENTS + private(""), None
    while rows := await store.scan(prefix, after=after, limit=1):
        part = rows[0][0].removeprefix(prefix).partition("/")[0]
        yield _Digest(part) if part.startswith("%%") else unquote(part, errors="surrogatepass")
        after = f"{prefix}{part}0"  # "0" is the character after "/".


def _step(method: _Step) -> _Step:
    """Notes the coroutine, so that the transaction can tell if it was never awaited."""

    @wraps(method)
    def noted(self: "Documents", *args: Any, **kwargs: Any) -> Any:
        step = method(self, *args, **kwargs)
        if not self._at_once:
            self._transaction().steps.append(step)
        elif self._note:
            self._note(step)
        return step

    return cast(_Step, noted)


class Documents:
    """One owner's documents.

    In a call or a transaction, writes are gathered and land together at its end. Otherwise
    `at_once` is set, and each lands before it returns.
    """

    def __init__(
        self,
        owner: str,
        transaction: Callable[[], Transaction],
        *,
        at_once: bool = False,
        note: Callable[[Coroutine[Any, Any, Any]], object] | None = None,
    ) -> None:
        self._owner = owner
        self._transaction = transaction
        self._at_once = at_once
        self._note = note

    @_step
    async def get(self, collection: str, id: str) -> Any:
        """The document, or None."""
        (text,) = await self._transaction().texts([self._key(collection, id)])
        return text and json.decode(text)

    @_step
    async def get_many(self, collection: str, ids: Iterable[str]) -> Sequence[Any]:
        """Each document, or None in its place, in one trip to the store."""
        texts = await self._transaction().texts([self._key(collection, id) for id in ids])
        return [text and json.decode(text) for text in texts]

    @_step
    async def read_ahead(self, collection: str, ids: Iterable[str]) -> None:
        """Has the next read of this call or transaction bring these too, in the same trip."""
        self._transaction().read_next += [self._key(collection, id) for id in ids]

    @_step
    async def hold(self, collection: str, id: str) -> Any:
        """Like `get`, but nobody else can change the document until this call ends."""
        if self._at_once:
            raise RuntimeError("hold() works in a call or in `async with server.transaction()`")
        await self._transaction().hold(self._key(collection, id))
        return await self.get(collection, id)

    @_step
    async def put(
        self,
        collection: str,
        id: str,
        value: Any,
        *,
        index: Mapping[str, str | int | bool | None] | None = None,
        ttl: float | None = None,
        sandbox: bool | None = None,
        listing: Listing | None = None,
    ) -> None:
        """Stores a document, for `ttl` seconds if given.

        `index` gives the fields that `list` can filter by. Without it the document keeps
        the index that it has. `sandbox` says whether it is test data, which a reset removes,
        where the call's own account does not tell. `listing` says where `search` finds it, and
        is kept like the index.
        """
        if ttl is not None and not 0 < ttl <= _LONGEST_TTL:
            raise ValueError(f"ttl is a positive number of seconds, or None for ever, not {ttl}")
        text = msgspec.Raw(json.encode_exactly(value))
        fields = None if index is None else {name: _indexed(v) for name, v in _few(index).items()}
        write = Write(id, text, fields, None if ttl is None else float(ttl), sandbox)
        if listing is not None:
            write.listing = msgspec.convert(listing, Entry)
            write.listing.scopes = sorted(set(listing["scopes"]))
        await self._write(self._key(collection, id), write)

    @_step
    async def delete(self, collection: str, id: str) -> None:
        await self._write(self._key(collection, id), None)

    async def each(self, collection: str, *, where: Where | None = None) -> AsyncIterator[Any]:
        """Every matching document, read a batch at a time."""
        async for _, document in self.items(collection, where=where):
            yield document

    async def items(
        self, collection: str, *, where: Where | None = None
    ) -> AsyncIterator[tuple[str, Any]]:
        """Like `each`, but gives each document's id before it."""
        cursor = None
        while True:
            page = await self.list(
                collection, where=where, limit=_BATCH, cursor=cursor, max_bytes=math.inf
            )
            for pair in zip(page.ids, page, strict=True):
                yield pair
            if (cursor := page.cursor) is None:
                return

    @_step
    async def list(
        self,
        collection: str,
        *,
        where: Where | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
        max_bytes: float = MAX_PAGE_BYTES,
        convert: Callable[[Any], Any] = lambda document: document,
    ) -> Page[Any]:
        """A page of documents in order of id. Its cost does not grow with the collection.

        `convert` makes each into what the page holds, before the next is decoded.
        """
        filler = PageFiller(limit, max_bytes)
        transaction, prefix = self._transaction(), self._key(collection, "")
        after = position_in(cursor) if cursor else ""
        choices = {name: _choices(wanted) for name, wanted in _few(where or {}).items()}
        written = {key.removeprefix(prefix) for key in transaction.writes if key.startswith(prefix)}
        enough = limit + 1 + len(written)

        scans = await together([
            transaction.store.scan(source, after=source + after, limit=enough)
            for source in _sources(prefix, choices)
        ])  # fmt: skip
        stored = {key.rpartition("/")[2] for rows in scans for key, _ in rows}
        names = sorted(name for name in stored | written if name > after)[:enough]
        # A page that ends early for its size has not read all the rest for nothing.
        step = enough if max_bytes == math.inf else _READ_AT_ONCE
        found, size = [], 0
        for start in range(0, len(names), step):
            some = names[start : start + step]
            records = await transaction.read(*[prefix + name for name in some])
            for name, record in zip(some, records, strict=True):
                if record and _matches(record.index, choices):
                    found.append((name, record))
                    size += len(record.value)
            if size > max_bytes and len(found) > 1:
                break

        for _, record in found:
            if not filler.add(record.value, len(record.value)):
                break
        items = [convert(json.decode(value)) for value in filler.items]
        ids = [record.id for _, record in found[: len(items)]]
        if len(found) > len(items):
            return Page(items, cursor_at(found[len(items) - 1][0]), ids=ids)
        return Page(items, cursor_at(names[-1]) if len(names) == enough else None, ids=ids)

    @_step
    async def search(
        self,
        collection: str,
        scope: str,
        *,
        sort: str,
        descending: bool = False,
        first_by: str | None = None,
        where: Where | None = None,
        between: tuple[str | None, str | None] = (None, None),
        keep: Callable[[Any], Awaitable[bool]] | None = None,
        show: Callable[[Any], Awaitable[Any]] | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
        max_bytes: int = MAX_PAGE_BYTES,
    ) -> Results:
        """A page of the committed documents that were put with this scope in their `listing`.

        They are in order of the facet `first_by`, if given, and then of the text `sort`. `where`
        selects by facets. `between` is the lowest and highest beginning of the sort text. `keep`
        is any other filter, and `show` makes a document into what the page holds.
        """
        transaction, prefix = self._transaction(), self._key(collection, "")
        choices = {name: _choices(wanted) for name, wanted in (where or {}).items()}
        groups = [
            (facets, size)
            for facets, size in await self.counts(collection, scope)
            if _matches(facets, choices)
        ]

        async def load(names: Sequence[str]) -> Sequence[tuple[Any, int] | None]:
            texts = await transaction.texts([prefix + name for name in names])
            return [(json.decode(text), len(text)) if text else None for text in texts]

        listed = prefix.removeprefix(DOCUMENTS)
        search = Search(
            transaction.store, listed, load, groups, scope, sort, descending, first_by, between
        )
        return await search.page(
            keep=keep, show=show, limit=limit, cursor=cursor, max_bytes=max_bytes
        )

    @_step
    async def counts(self, collection: str, scope: str) -> Sequence[tuple[Json, int]]:
        """Each combination of facets in a scope, and how many documents have it."""
        listed = self._key(collection, "").removeprefix(DOCUMENTS)
        return await group_sizes(self._transaction().store, listed, scope)

    @_step
    async def backfill(
        self,
        collection: str,
        save: Callable[["Documents", Any], Awaitable[None]],
        *,
        where: Where | None = None,
    ) -> None:
        """Has `save(documents, document)` put each document that has no `listing` yet.

        It commits a batch at a time, apart from the call, and goes on from there if it is cut
        short. Once it has reached the end, it costs one read.
        """
        prefix, store = self._key(collection, ""), self._transaction().store
        [source] = _sources(prefix, {name: _choices(v) for name, v in (where or {}).items()})
        marker = f"backfill/{source}"
        while (reached := (await store.get(marker))[0] or b"") != _BACKFILLED:
            rows = await store.scan(source, after=reached.decode() or None, limit=_BACKFILL_BATCH)
            reached = rows[-1][0].encode() if len(rows) == _BACKFILL_BATCH else _BACKFILLED
            batch = self._transaction().another()
            documents = Documents(self._owner, lambda batch=batch: batch)  # type: ignore[misc]
            try:
                records = await batch.read(*(prefix + key.rpartition("/")[2] for key, _ in rows))
                await asyncio.gather(*(
                    save(documents, json.decode(record.value))
                    for record in records
                    if record and record.listing is None
                ))  # fmt: skip
                await batch.commit([Put(marker, reached)], durable=False)
            except DocumentChanged:
                continue
            finally:
                await batch.end()

    def _key(self, collection: str, id: str) -> str:
        if not isinstance(id, str):
            raise TypeError(f"A document's id is a string, not {type(id).__name__}")
        return f"{DOCUMENTS}{self._owner}/{_collection_part(collection)}/{key_part(id)}"

    async def _write(self, key: str, write: Write | None) -> None:
        if write and not write.id:
            raise ValueError("A document's id cannot be empty")
        transaction = self._transaction()
        transaction.write(key, write)
        if self._at_once:
            async with transaction:
                await transaction.commit()


def _few(fields: Where) -> Where:
    if len(fields) > MAX_INDEXED_FIELDS:
        raise ValueError(f"A document can have {MAX_INDEXED_FIELDS} indexed fields at most")
    return fields


def _indexed(value: Any) -> Any:
    """The value as it comes back from the store: an enum, date or UUID is its JSON form."""
    plain = value if type(value) is str else msgspec.to_builtins(value, enc_hook=_json_of)
    if not isinstance(plain, str | int | None):
        kind = type(value).__name__
        raise TypeError(f"An indexed field is a string, integer, boolean or None, not {kind}")
    return plain


def _json_of(model: Any) -> Any:
    return json.decode(json.encode(model))


def _choices(wanted: Any) -> dict[Any, None]:
    several = isinstance(wanted, list | tuple | set | frozenset)
    return dict.fromkeys(map(_indexed, wanted if several else [wanted]))


def _sources(prefix: str, choices: dict[str, dict[Any, None]]) -> list[str]:
    if not choices:
        return [prefix]
    # Long lists would multiply. The longest are left to `_matches`, at the price of short pages.
    names = sorted(choices, key=lambda name: len(choices[name]))
    while len(names) > 1 and math.prod(len(choices[name]) for name in names) > max(
        _MOST_SCANS, len(choices[names[-1]])
    ):
        names.pop()
    return [
        index_prefix(prefix, dict(zip(names, values, strict=True)))
        for values in product(*(choices[name] for name in names))
    ]


def _matches(fields: Json, choices: dict[str, dict[Any, None]]) -> bool:
    for name, values in choices.items():
        if name not in fields or fields[name] not in values:
            return False
    return True


class Workspace:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def store_for(self, principal: str) -> Documents:
        return Documents(private(principal), lambda: self._transaction)

    @property
    def shared(self) -> Documents:
        return Documents(SHARED, lambda: self._transaction)


@asynccontextmanager
async def committing(transaction: Transaction) -> AsyncIterator[Workspace]:
    async with transaction:
        yield Workspace(transaction)
        await transaction.commit()
