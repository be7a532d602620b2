"""The publisher's commands. Run them with the settings, and in the folder, of the server."""

import argparse
import asyncio
import json
import math
import sys
from datetime import date

from adcp_http import AdcpError, ConfigError, DocumentChanged, Json, StoreUnavailable
from adcp_http.seller import clock, publishing
from adcp_http.seller.agent import Seller

_OPEN = ["pending_creatives", "pending_start", "active", "paused"]
_FIGURES = ("impressions", "clicks", "completed_views", "spend")


def count(text: str) -> int:
    if (number := int(text)) < 0:
        raise ValueError(text)
    return number


def amount(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise ValueError(text)
    return number


def day(text: str) -> str:
    return date.fromisoformat(text).isoformat()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m adcp_http.seller", description=__doc__)
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("pending", help="list the requests that wait for approval")
    add("approve", help="carry out a request").add_argument("task_id")
    reject = add("reject", help="decline a request")
    reject.add_argument("task_id")
    reject.add_argument("reason", help="what the buyer is told")
    orders = add("orders", help="list the media buys to run, with their creatives")
    orders.add_argument("--status", nargs="+", choices=[*_OPEN, "completed", "canceled"])
    review = add("review-creative", help="take a creative off, or let it run again")
    review.add_argument("media_buy_id")
    review.add_argument("creative_id")
    review.add_argument("status", choices=["approved", "rejected"])
    review.add_argument("reason", nargs="?")
    record = add("record-delivery", help="set what a package delivered on one day")
    record.add_argument("package_id")
    record.add_argument("--date", type=day, help="YYYY-MM-DD, in UTC; today if left out")
    record.add_argument("--impressions", type=count, required=True)
    record.add_argument("--clicks", type=count)
    record.add_argument("--completed-views", type=count)
    record.add_argument("--spend", type=amount, help="needed unless the price is fixed")
    record.add_argument("--final", action="store_true", help="the package's figures can be billed")
    return parser


async def _run(seller: Seller, given: argparse.Namespace) -> list[Json]:
    match given.command:
        case "pending":
            return await publishing.pending(seller)
        case "approve":
            return [await publishing.approve(seller, given.task_id)]
        case "reject":
            await publishing.reject(seller, given.task_id, given.reason)
        case "orders":
            return [order async for order in publishing.orders(seller, given.status or _OPEN)]
        case "review-creative":
            verdict = given.creative_id, given.status, given.reason
            await publishing.review_creative(seller, given.media_buy_id, *verdict)
        case "record-delivery":
            figures = {name: n for name in _FIGURES if (n := getattr(given, name)) is not None}
            if given.final:
                figures["finalized_at"] = clock.now()
            on = given.date or clock.now()[:10]
            return [await publishing.record_delivery(seller, given.package_id, on, figures)]
    return []


async def _main(given: argparse.Namespace) -> None:
    seller = Seller()
    if (file := seller.store.file) and not file.exists():
        raise LookupError(f"There is no store at {file}: run this from the seller's folder")
    try:
        for line in await _run(seller, given):
            # As JSON, so that a buyer's text cannot steer the terminal.
            print(json.dumps(line))
    finally:
        await seller.close()


if __name__ == "__main__":
    try:
        asyncio.run(_main(_parser().parse_args()))
    except DocumentChanged:
        sys.exit("adcp-http: a buyer changed the same data just then. Run the command again")
    except (AdcpError, ConfigError, LookupError, StoreUnavailable, ValueError) as error:
        sys.exit(f"adcp-http: {error}")
