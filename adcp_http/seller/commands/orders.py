"""Commands for orders, and for the requests that wait for approval."""

from argparse import Namespace

from adcp_http import Json
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser
from adcp_http.seller.media_buys import orders

_OPEN = ["pending_creatives", "pending_start", "active", "paused"]


def add_commands(add: AddParser) -> None:
    add("pending", help="list the requests that wait for approval").set_defaults(run=_pending)

    approve = add("approve", help="carry out a request")
    approve.add_argument("task_id")
    approve.set_defaults(run=_approve)

    reject = add("reject", help="decline a request")
    reject.add_argument("task_id")
    reject.add_argument("reason", help="what the buyer is told")
    reject.set_defaults(run=_reject)

    listing = add("orders", help="list the media buys to run, with their creatives")
    listing.add_argument("--status", nargs="+", choices=[*_OPEN, "completed", "canceled"])
    listing.set_defaults(run=_orders)


async def _pending(seller: Seller, given: Namespace) -> list[Json]:
    return await orders.pending(seller)


async def _approve(seller: Seller, given: Namespace) -> list[Json]:
    return [await orders.approve(seller, given.task_id)]


async def _reject(seller: Seller, given: Namespace) -> list[Json]:
    await orders.reject(seller, given.task_id, given.reason)
    return []


async def _orders(seller: Seller, given: Namespace) -> list[Json]:
    return [order async for order in orders.orders(seller, given.status or _OPEN)]
