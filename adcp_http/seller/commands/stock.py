"""Commands for stock."""

from argparse import Namespace
from datetime import timedelta
from functools import partial

from msgspec import to_builtins

from adcp_http import Json, each_item
from adcp_http.seller import clock
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser, count, day
from adcp_http.seller.stock import calendar


def add_commands(add: AddParser) -> None:
    stock = add("stock", help="show what is sold and what is left, day by day")
    stock.add_argument("product_id", nargs="?")
    stock.add_argument("--from", dest="first", type=day, help="YYYY-MM-DD; today if left out")
    stock.add_argument("--to", dest="last", type=day, help="30 days later if left out")
    stock.set_defaults(run=_stock)

    block = add("block", help="take days or impressions off sale")
    block.add_argument("product_id")
    block.add_argument("first", type=day, help="YYYY-MM-DD")
    block.add_argument("last", type=day, nargs="?", help="the same day if left out")
    block.add_argument("--daily-impressions", type=count, help="whole days if left out")
    block.add_argument("--note", help="for you alone")
    block.set_defaults(run=_block)

    unblock = add("unblock", help="put what a block took on sale again")
    unblock.add_argument("product_id")
    unblock.add_argument("block_id")
    unblock.set_defaults(run=_unblock)


async def _stock(seller: Seller, given: Namespace) -> list[Json]:
    first = given.first or await seller.catalogue.today()
    last = given.last or clock.clamped(first) + timedelta(30)
    read = partial(calendar.calendar, seller, first, last, product_id=given.product_id, limit=100)
    return [to_builtins(each) async for each in each_item(read)]


async def _block(seller: Seller, given: Namespace) -> list[Json]:
    first, last = given.first, given.last or given.first
    more = {"daily_impressions": given.daily_impressions, "note": given.note}
    return [{"block_id": await calendar.block(seller, given.product_id, first, last, **more)}]


async def _unblock(seller: Seller, given: Namespace) -> list[Json]:
    await calendar.unblock(seller, given.product_id, given.block_id)
    return []
