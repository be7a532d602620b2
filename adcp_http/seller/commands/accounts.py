"""Commands for the accounts that buyers have opened."""

from argparse import Namespace
from functools import partial

from adcp_http import Json, each_item
from adcp_http.seller import accounts
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser


def add_commands(add: AddParser) -> None:
    listing = add("accounts", help="list a buyer's accounts")
    listing.add_argument("buyer")
    listing.set_defaults(run=_list)

    status = add("set-account", help="set an account's status, and tell its subscribers")
    status.add_argument("buyer")
    status.add_argument("account_id")
    status.add_argument("status", choices=accounts.STATUSES)
    status.set_defaults(run=_set)


async def _list(seller: Seller, given: Namespace) -> list[Json]:
    if not await seller.buyers.is_known(given.buyer):
        raise LookupError(f"No buyer is known as {given.buyer!r}: see `adcp-http buyers list`")
    return [each async for each in each_item(partial(accounts.of_buyer, seller, given.buyer))]


async def _set(seller: Seller, given: Namespace) -> list[Json]:
    return [await accounts.set_status(seller, given.buyer, given.account_id, given.status)]
