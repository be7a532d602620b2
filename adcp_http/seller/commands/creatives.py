"""Commands for reviewing creatives."""

from argparse import Namespace

from adcp_http import Json
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser
from adcp_http.seller.creatives import verdicts


def add_commands(add: AddParser) -> None:
    review = add("review-creative", help="take a creative off, or let it run again")
    review.add_argument("media_buy_id")
    review.add_argument("creative_id")
    review.add_argument("status", choices=["approved", "rejected"])
    review.add_argument("reason", nargs="?")
    review.set_defaults(run=_review)


async def _review(seller: Seller, given: Namespace) -> list[Json]:
    verdict = given.creative_id, given.status, given.reason
    await verdicts.review_creative(seller, given.media_buy_id, *verdict)
    return []
