"""A creative's record, and how it is stored."""

from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Self

from adcp_http import Context, Documents, Json, each_item
from adcp_http.seller import allowance
from adcp_http.seller.allowance import Allowance
from adcp_http.seller.records import Record
from adcp_http.seller.visibility import scope_of

CREATIVES = "creatives"
ALL_ACCOUNTS = "all"
"""The scope of the listing that has all of a caller's creatives."""


class Creative(Record, kw_only=True):
    """Its format, assets and tags are in `given`."""

    key: str
    creative_id: str
    name: str
    account_id: str | None
    sandbox: bool
    status: str
    rejection_reason: str | None = None
    created_date: str
    updated_date: str
    review_id: str | None = None
    """Its entry in the queue, while it waits for review."""
    replaced_unseen: bool = False
    """Whether its content has changed since it came, or since a verdict last named it."""
    audit_observations: list[Json] | None = None
    """What a provenance verifier has noted, for the publisher."""

    @classmethod
    def new(cls, content: Json, ctx: Context, now: str) -> Self:
        ours = {
            "key": key_of(ctx, content["creative_id"]),
            "account_id": ctx.account_id,
            "sandbox": ctx.sandbox,
            "created_date": now,
            "updated_date": now,
        }
        return cls.from_json({"status": "approved"} | content | ours)


def key_of(ctx: Context, creative_id: str) -> str:
    return key_in(scope_of(ctx), creative_id)


def key_in(account_id: str | None, creative_id: str) -> str:
    """Creative ids are the buyer's own, and each account has its own set."""
    return f"{account_id or ''}/{creative_id}"


def account_scope(account_id: str | None) -> str:
    return f"account {account_id or ''}"


async def read(store: Documents, key: str, within: Allowance | None = None) -> Creative | None:
    return (await read_many(store, [key], within))[key]


async def read_many(
    store: Documents, keys: Iterable[str], within: Allowance | None = None
) -> dict[str, Creative | None]:
    found: dict[str, Creative | None] = {}
    for some in allowance.in_batches(keys):
        for key, stored in zip(some, await store.get_many(CREATIVES, some), strict=True):
            if within:
                within.spend(allowance.CREATIVE_READ, stored)
            found[key] = Creative.from_json(stored) if stored else None
    return found


async def put(store: Documents, creative: Creative) -> None:
    fields = creative.to_json()
    await store.put(
        CREATIVES,
        creative.key,
        fields,
        index={},
        sandbox=creative.sandbox,
        listing={
            "scopes": [ALL_ACCOUNTS, account_scope(creative.account_id)],
            "facets": {"status": creative.status, "sandbox": creative.sandbox},
            "sort": {name: fields[name] for name in ("created_date", "updated_date", "name")},
        },
    )


async def list_older_records(store: Documents) -> None:
    """Call it before a search: the first release stored its creatives in no listing."""
    await store.backfill(CREATIVES, lambda to, old: put(to, Creative.from_json(old)))


def each(store: Documents, scope: str, where: Json) -> AsyncIterator[Json]:
    return each_item(
        partial(store.search, CREATIVES, scope, sort="created_date", where=where, limit=500)
    )


async def with_status(store: Documents, status: str) -> AsyncIterator[Creative]:
    """Those of all a caller's live accounts."""
    await list_older_records(store)
    async for stored in each(store, ALL_ACCOUNTS, {"status": status, "sandbox": False}):
        yield Creative.from_json(stored)
