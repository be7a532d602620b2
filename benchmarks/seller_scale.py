"""How a page of the reference seller's results grows with ten times the products and buys.

python -m benchmarks.seller_scale [--products 10000] [--buys 100000]
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from adcp_http import AdcpServer, AuthInfo, HttpTransportOptions, Json, new_id
from adcp_http.core.paging import cursor_at
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.media_buys import buys
from tests.support.samples import ACCOUNT, buy_request

BUYER = AuthInfo("buyer")
TOPICS = ["sport", "news", "travel", "food", "finance", "music", "cars", "health"]
ROUNDS = 200
MOST_GROWTH = 2


def write_catalogue(path: Path, size: int) -> None:
    file, chance = tomllib.loads(EXAMPLE_CATALOGUE.read_text()), random.Random(1)
    file["products"] = [
        file["products"][number % 3]
        | {"product_id": f"product_{number}", "keywords": [*chance.sample(TOPICS, 2), f"k{number}"]}
        for number in range(size)
    ]
    path.write_text(json.dumps(file))


async def call(seller: AdcpServer, tool: str, request: Json) -> Json:
    response = await seller.invoke(tool, request, BUYER)
    assert not response.is_error, response.body
    return response.structured_content


async def add_buys(seller: Seller, size: int) -> str:
    """Makes one buy and stores copies of it, one in ten active. Returns the middle one's id."""
    package = {"product_id": "product_0", "pricing_option_id": "cpm", "budget": 1000}
    made = await call(seller, "create_media_buy", buy_request(packages=[package]))
    model = await seller.store_for(BUYER.principal).get(buys.BUYS, made["media_buy_id"])
    ids = [new_id("mb") for _ in range(size - 1)]
    for first in range(0, len(ids), 1000):
        async with seller.transaction() as work:
            for number, id in enumerate(ids[first : first + 1000]):
                copy = model | {
                    "media_buy_id": id,
                    "status": "completed" if number % 10 else "active",
                }
                await buys.save(work.store_for(BUYER.principal), buys.Buy.from_json(copy))
    return ids[len(ids) // 2]


async def prepare(folder: Path, products: int, media_buys: int) -> tuple[Seller, dict[str, tuple]]:
    folder.mkdir()
    write_catalogue(folder / "catalogue.json", products)
    seller = Seller(SellerOptions(catalogue=folder / "catalogue.json"))
    seller.bind(HttpTransportOptions(store_url=f"sqlite:///{folder}/store.db"))
    middle = await add_buys(seller, media_buys)
    brief = {"buying_mode": "brief", "brief": "video about sport and travel"}
    deep = {"buying_mode": "wholesale", "pagination": {"cursor": cursor_at(str(products // 2))}}
    later = {"account": ACCOUNT, "pagination": {"cursor": cursor_at(middle)}}
    return seller, {
        "products by brief": ("get_products", brief),
        "products by brief and filter": (
            "get_products",
            brief | {"filters": {"channels": ["olv"]}},
        ),
        "products, a middle page": ("get_products", deep),
        "active buys": ("get_media_buys", {"account": ACCOUNT}),
        "buys of a status, a middle page": (
            "get_media_buys",
            later | {"status_filter": "completed"},
        ),
    }


async def compare(products: int, media_buys: int) -> dict[str, tuple[float, float]]:
    """The median seconds for a page of 50 at a tenth of the size, and at the full size."""
    with tempfile.TemporaryDirectory() as scratch:
        small = await prepare(Path(scratch, "small"), products // 10, media_buys // 10)
        large = await prepare(Path(scratch, "large"), products, media_buys)
        medians = {}
        for name in small[1]:
            samples: tuple[list[float], list[float]] = [], []
            for _ in range(ROUNDS):
                # In turns, so that a busy moment weighs on both sizes alike.
                for (seller, requests), taken in zip((small, large), samples, strict=True):
                    began = time.perf_counter()
                    response = await seller.invoke(*requests[name], BUYER)
                    taken.append(time.perf_counter() - began)
                    reply = response.structured_content
                    assert len(reply.get("products") or reply["media_buys"]) == 50
            medians[name] = statistics.median(samples[0]), statistics.median(samples[1])
        await small[0].close()
        await large[0].close()
    return medians


def report(medians: dict[str, tuple[float, float]], share: str, most_growth: float) -> bool:
    """Prints the table, and says whether any page has grown too much."""
    print(f"| A page of 50 | {share}, ms | Full size, ms | Ratio |\n|---|---|---|---|")
    for name, (small, large) in medians.items():
        print(f"| {name} | {small * 1000:.2f} | {large * 1000:.2f} | {large / small:.2f} |")
    return any(large > most_growth * small for small, large in medians.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--products", type=int, default=10_000)
    parser.add_argument("--buys", type=int, default=100_000)
    given = parser.parse_args()
    return report(asyncio.run(compare(given.products, given.buys)), "A tenth", MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
