"""Commands for reviewing creatives."""

from argparse import Namespace
from functools import partial

from adcp_http import Json, each_item
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser
from adcp_http.seller.creatives import verdicts

_REASON = "what the buyer is told"


def add_commands(add: AddParser) -> None:
    add("creatives", help="list the creatives that wait for review").set_defaults(run=waiting)

    approve = add("approve-creative", help="let creatives that wait run")
    approve.add_argument("review_id", nargs="+", help="as `creatives` shows it")
    approve.set_defaults(run=_decide, status="approved", reason=None)

    reject = add("reject-creative", help="turn down a creative that waits")
    reject.add_argument("review_id", nargs=1, help="as `creatives` shows it")
    reject.add_argument("reason", help=_REASON)
    reject.set_defaults(run=_decide, status="rejected")

    review = add("review-creative", help="take a buy's creative off, or let it run again")
    review.add_argument("media_buy_id")
    review.add_argument("creative_id")
    review.add_argument("status", choices=["approved", "rejected"])
    review.add_argument("reason", nargs="?", help=_REASON)
    review.add_argument("--content", help="refuse unless the creative still has this `content`")
    review.set_defaults(run=_review)


async def waiting(seller: Seller, given: Namespace) -> list[Json]:
    return [each async for each in each_item(partial(verdicts.waiting, seller, limit=200))]


async def _decide(seller: Seller, given: Namespace) -> list[Json]:
    """A stale id among several stops the command before it decides any."""
    ids = list(dict.fromkeys(given.review_id))
    if len(ids) > 1 and (stale := [id for id in ids if not await verdicts.find(seller, id)]):
        ids = stale
    return [await verdicts.decide(seller, id, given.status, given.reason) for id in ids]


async def _review(seller: Seller, given: Namespace) -> list[Json]:
    verdict = given.creative_id, given.status, given.reason
    await verdicts.review_creative(seller, given.media_buy_id, *verdict, content=given.content)
    return []
