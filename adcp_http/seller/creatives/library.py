"""A creative's record, and how it is stored."""

from typing import Self

from adcp_http import Context, Documents, Json
from adcp_http.seller import allowance, clock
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

    @classmethod
    def new(cls, content: Json, ctx: Context) -> Self:
        ours = {
            "key": key_of(ctx, content["creative_id"]),
            "account_id": ctx.account_id,
            "sandbox": ctx.sandbox,
            "created_date": clock.now(),
            "updated_date": clock.now(),
        }
        return cls.from_json({"status": "approved"} | content | ours)


def key_of(ctx: Context, creative_id: str) -> str:
    """Creative ids are the buyer's own, and each account has its own set."""
    return f"{scope_of(ctx) or ''}/{creative_id}"


def account_scope(account_id: str | None) -> str:
    return f"account {account_id or ''}"


async def read(store: Documents, key: str, within: Allowance | None = None) -> Creative | None:
    stored = await store.get(CREATIVES, key)
    if within:
        within.spend(allowance.CREATIVE_READ, stored)
    return Creative.from_json(stored) if stored else None


async def put(store: Documents, creative: Creative) -> None:
    fields = creative.to_json()
    await store.put(
        CREATIVES,
        creative.key,
        fields,
        index={"account_id": creative.account_id, "sandbox": creative.sandbox},
        sandbox=creative.sandbox,
        listing={
            "scopes": [ALL_ACCOUNTS, account_scope(creative.account_id)],
            "facets": {"status": creative.status, "sandbox": creative.sandbox},
            "sort": {name: fields[name] for name in ("created_date", "updated_date", "name")},
        },
    )
