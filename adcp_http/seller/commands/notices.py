"""The command that tries the settings for notices."""

from argparse import Namespace

from adcp_http import Json
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser


def add_commands(add: AddParser) -> None:
    add("test-notice", help="send a notice by email and chat, as set").set_defaults(run=_send)


async def _send(seller: Seller, given: Namespace) -> list[Json]:
    return [await seller.notices.send_test()]
