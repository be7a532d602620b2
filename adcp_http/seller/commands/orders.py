"""Commands for orders, and for the requests that wait for approval."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from adcp_http import Json, each_item
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands import creatives
from adcp_http.seller.commands.arguments import AddParser
from adcp_http.seller.media_buys import export, orders


def add_commands(add: AddParser) -> None:
    pending = add("pending", help="list the requests and creatives that wait for you")
    pending.add_argument("--buyer", help="only this buyer's")
    pending.set_defaults(run=_pending)

    approve = add("approve", help="carry out a request")
    approve.add_argument("task_id")
    _add_revision(approve)
    approve.set_defaults(run=_approve)

    reject = add("reject", help="decline a request")
    reject.add_argument("task_id")
    reject.add_argument("reason", help="what the buyer is told")
    reject.set_defaults(run=_reject)

    listing = add("orders", help="list the media buys to run, with their creatives")
    exporting = add("export-orders", help="write the media buys as CSV, for the ad server")
    exporting.add_argument("file", type=Path)
    for parser, run in (listing, _orders), (exporting, _export):
        parser.add_argument("--status", nargs="+", choices=orders.STATUSES, default=orders.OPEN)
        parser.add_argument("--buyer", help="only this buyer's")
        parser.set_defaults(run=run)

    for name, purpose, act in (
        ("pause", "stop a media buy until you resume it", _pause),
        ("resume", "lift your pause of a media buy", _resume),
        ("cancel", "end a media buy for good", _cancel),
    ):
        parser = add(name, help=purpose)
        parser.add_argument("media_buy_id")
        if name != "resume":
            parser.add_argument(
                "reason", nargs="?", default="No reason was given", help="what the buyer is told"
            )
        _add_revision(parser)
        parser.set_defaults(run=act)


def _add_revision(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", type=int, help="do nothing if the buy is at another one")


async def _pending(seller: Seller, given: Namespace) -> list[Json]:
    found = [each async for each in each_item(partial(orders.pending, seller, buyer=given.buyer))]
    unreviewed = await creatives.waiting(seller, given)
    return found + [each for each in unreviewed if given.buyer in (None, each["buyer"])]


async def _approve(seller: Seller, given: Namespace) -> list[Json]:
    return [await orders.approve(seller, given.task_id, revision=given.revision)]


async def _reject(seller: Seller, given: Namespace) -> list[Json]:
    await orders.reject(seller, given.task_id, given.reason)
    return []


async def _orders(seller: Seller, given: Namespace) -> list[Json]:
    return [order async for order in orders.orders(seller, given.status, buyer=given.buyer)]


async def _export(seller: Seller, given: Namespace) -> list[Json]:
    lines = [line async for line in export.as_csv(seller, given.status, buyer=given.buyer)]
    try:
        given.file.write_text("".join(lines), encoding="utf-8", newline="")
    except OSError as error:
        raise ValueError(f"{given.file} cannot be written: {error.strerror}") from None
    return [{"file": str(given.file), "packages": len(lines) - 1}]


async def _pause(seller: Seller, given: Namespace) -> list[Json]:
    return [await orders.pause(seller, given.media_buy_id, given.reason, revision=given.revision)]


async def _resume(seller: Seller, given: Namespace) -> list[Json]:
    return [await orders.resume(seller, given.media_buy_id, revision=given.revision)]


async def _cancel(seller: Seller, given: Namespace) -> list[Json]:
    return [await orders.cancel(seller, given.media_buy_id, given.reason, revision=given.revision)]
