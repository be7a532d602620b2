"""Which of a caller's buys and creatives one call sees."""

from typing import Protocol

from adcp_http import Context, Json


class Owned(Protocol):
    account_id: str | None
    sandbox: bool


def scope_of(ctx: Context) -> str | None:
    """The account whose buys and creatives a call sees, or None for all of the caller's.

    The accounts of a caller with test credentials share theirs, as test suites expect.
    """
    return None if ctx.sandbox_caller else ctx.account_id


def where_visible(ctx: Context) -> Json:
    """What `is_visible` checks, as a filter for `list`."""
    if scope := scope_of(ctx):
        return {"account_id": scope}
    return sandbox_mark(ctx)


def is_visible(record: Owned, ctx: Context) -> bool:
    return all(getattr(record, name) == value for name, value in where_visible(ctx).items())


def sandbox_mark(ctx: Context) -> Json:
    return {"sandbox": True} if ctx.sandbox else {}
