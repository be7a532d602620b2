"""The CPU time and heap of the reference seller's features, at one size and at ten times that.

python -m benchmarks.features [--size 20] [--rounds 3] [--stores SQLite Redis] [--only REGEX]
"""

import argparse
import asyncio
import gc
import io
import itertools
import json
import os
import re
import sys
import tempfile
import time
import tracemalloc
from contextlib import AsyncExitStack, ExitStack, redirect_stderr, redirect_stdout
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

from adcp_http import HttpTransportOptions, cli, create_app
from adcp_http.seller import Seller, SellerOptions, agreements, commands
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from benchmarks.shopping import PAGES, shopper
from tests.seller.buyer import DISPLAY, GUARANTEED, OTHER_ACCOUNT, Buyer, banner, in_days
from tests.seller.pages.selling import approve_creatives
from tests.seller.test_governance import Governed
from tests.support.console import Desk, add_operators
from tests.support.governance import GovernanceAgent
from tests.support.receiver import Receiver
from tests.support.rpc import Rpc
from tests.support.samples import ACCOUNT
from tests.support.services import PostgresServer, RedisServer

MOST_GROWTH = 12
SERVERS = {"SQLite": None, "Redis": RedisServer, "PostgreSQL": PostgresServer}
BILLED = (datetime.now(UTC) - timedelta(70)).replace(day=1, hour=0, minute=0)
MONTH = f"{BILLED:%Y-%m}"
serial = itertools.count(1)


class Meter:
    """What the last block cost. A feature prepares what it needs, and ends with what is timed."""

    def __enter__(self):
        tracemalloc.reset_peak()
        self.heap, self.seconds = tracemalloc.get_traced_memory()[0], time.process_time()

    def __exit__(self, *_):
        self.seconds = time.process_time() - self.seconds
        self.heap = tracemalloc.get_traced_memory()[1] - self.heap


meter = Meter()


class Shop:
    """A seller with `size` of each kind of record, whose requests have a tenth as many items."""

    def __init__(self, size, folder, store, governor, receiver):
        self.size, self.items, self.folder = size, size // 10, Path(folder)
        self.store, self.governor, self.receiver = store, governor, receiver
        self.catalogue = self.folder / "catalogue.toml"
        billing = '\n[publisher]\naddress = "1 Press Street"\npayment_instructions = "By transfer"'
        text = EXAMPLE_CATALOGUE.read_text().replace("\n[publisher]", billing)
        model = text.split("\n[[products]]")[1]
        copies = (model.replace("video_preroll", f"video_{n}") for n in range(size))
        self.catalogue.write_text("\n[[products]]".join([text, *copies]))

    async def open(self, stack):
        self.seller = seller = Seller(SellerOptions(catalogue=self.catalogue), store=self.store)
        options = {"call_log": False, "rate_limit_max": 10**7, "outbound_loopback_only": True}
        app = create_app(seller, HttpTransportOptions(auth_tokens="unused:token", **options))
        stack.push_async_callback(app.close)

        async def metered(*request):
            with meter:
                await app(*request)

        token = (await seller.buyers.add("nike", limit="100000/minute")).token
        self.rpc = await stack.enter_async_context(Rpc(app=metered, token=token))
        self.rpc.http.base_url, self.rpc.http.follow_redirects = "http://localhost", True
        await agreements.agree(seller, "nike", billing_address="2 Agency Road")
        self.buyer, real = Buyer(seller, "nike"), time.time
        ago = real() - BILLED.timestamp()
        with patch("time.time", lambda: real() - ago):
            self.buys = [await self._running_buy(n) for n in range(self.size)]
        await self.buyer.call("sync_governance", account=None, **self._registration())
        return self

    async def _running_buy(self, n):
        await self.seller.buyers.add(f"buyer{n}")
        buy = await self.buyer.buy(DISPLAY | {"creatives": [banner(f"stored{n}")]})
        await approve_creatives(self.seller)
        return buy

    def _registration(self):
        return self.governor.registration(OTHER_ACCOUNT)

    async def open_office(self):
        await self.import_delivery(BILLED, "--final")
        for n in range(self.size):
            await self.buyer.call("sync_creatives", creatives=[banner(f"waits{n}")])
            await self.buyer.buy(GUARANTEED, start_time=in_days(n + 2), end_time=in_days(n + 3))
        await add_operators(self.seller.operators)
        self.desk = Desk(self.rpc.http, "")
        await self.desk.sign_in()

    async def command(self, *words, main=commands.main):
        """In this process, so that Python's own start does not hide the rest."""
        settings = {"MCP_STORE_URL": self.store, "MCP_CATALOGUE": str(self.catalogue)}
        settings |= {"MCP_SERVER": f"{__name__}:served"}
        out = io.TextIOWrapper(io.BytesIO(), write_through=True)
        with (
            patch.dict(os.environ, settings),
            patch.object(sys, "argv", ["", *map(str, words)]),
            redirect_stdout(out),
            redirect_stderr(io.StringIO()) as errors,
            meter,
        ):
            globals()["served"] = Seller()
            try:
                status = await asyncio.to_thread(main)
            except SystemExit as stopped:
                status = stopped.code
        assert not status, (words, status, errors.getvalue())
        self.printed = out.buffer.getvalue().decode()
        return [json.loads(line) for line in self.printed.splitlines() if line.startswith("{")]

    async def page(self, path):
        assert (await self.desk.go(path)).status == 200, path

    async def import_delivery(self, first, *flags):
        """Ten days for each order."""
        file, figure = self.folder / "report.csv", 1000 + next(serial)
        ids = [buy["packages"][0]["package_id"] for buy in self.buys]
        rows = (f"{first + timedelta(n):%F},{id},{figure}\n" for id in ids for n in range(10))
        file.write_text("Date,Line item,Impressions\n" + "".join(rows))
        shown = await self.command("import-delivery", file, *flags)
        applied = await self.command("import-delivery", file, *flags, "--apply", shown[-1]["id"])
        assert applied[-1]["packages_changed"] == self.size, applied[-1]

    async def import_rate_card(self):
        """Every video gets a new name. This is the preview, which does all but the one write."""
        await self.command("export-rate-card")
        (file := self.folder / "rates.csv").write_text(self.printed.replace("Pre-roll", "New"))
        assert len(await self.command("import-rate-card", file)) > self.size

    async def issue_invoice(self):
        for unpaid in await self.command("invoices", "--status", "unpaid"):
            await self.command("credit-invoice", unpaid["number"], "Again", "--bill-again")
        assert await self.command("issue-invoices", MONTH, "--all")

    async def approve(self):
        day = self.size + 5 + next(serial)
        task = await self.buyer.buy(GUARANTEED, start_time=in_days(day), end_time=in_days(day + 1))
        await self.command("approve", task["task_id"])

    async def webhooks(self):
        """The receiver's own work is counted too."""
        count = len(self.receiver.accepted) + self.size
        with meter:
            async with self.seller.transaction() as work:
                for _ in range(self.size):
                    await work.send_webhook({"url": self.receiver.url}, {"hello": "buyer"})
            while len(self.receiver.accepted) < count:
                await self.seller.webhooks.drain()

    def office(self):
        """By name, all that an operator does."""
        lines = ["orders", "pending", "creatives", "stock", "catalogue", "export-rate-card"]
        lines += [f"export-orders {self.folder}/orders.csv", f"draft-invoices {MONTH}"]
        found = {f"seller {x.split()[0]}": partial(self.command, *x.split()) for x in lines}
        found |= {
            "seller approve": self.approve,
            "seller import-rate-card": self.import_rate_card,
            "seller import-delivery": partial(self.import_delivery, BILLED + timedelta(35)),
            "seller issue-invoices": self.issue_invoice,
            "seller export-invoices": lambda: self.command(
                "export-invoices", self.folder / str(next(serial)), "INV-000001"
            ),
            "webhooks": self.webhooks,
        }
        lines = ["buyers list", "tasks list", "calls", "calls --media-buy none", "actions"]
        for line in lines:
            found[f"adcp-http {line}"] = partial(self.command, *line.split(), main=cli.main)
        more = ("/invoices/INV-000001", f"/invoices/drafts?month={MONTH}")
        return found | {f"/console{x.split('?')[0]}": partial(self.page, x) for x in PAGES + more}

    def tools(self, protocol):
        """By name, all that a buyer does."""
        buyer, items = shopper(self.seller, self.rpc, protocol), self.items
        call, packages, page = buyer.call, [DISPLAY] * items, {"max_results": min(items, 100)}
        ids = [buy["media_buy_id"] for buy in self.buys[:items]]
        brief = "Video", *(f"video_{n}" for n in range(min(max(items // 5, 1), 20)))
        governed = Governed(buyer.seller, account=OTHER_ACCOUNT)
        governed.agent = self.governor

        async def buy_products():
            feed = (await call("list_products"))["feed_version"]
            flight = {"start_time": "asap", "end_time": in_days(5)}
            await call("buy_products", purchases=packages, feed_version=feed, **flight)

        async def change(tool):
            buy = await self.buyer.buy(*packages)
            changes = [{"package_id": x["package_id"], "budget": 900} for x in buy["packages"]]
            await call(tool, media_buy_id=buy["media_buy_id"], revision=1, packages=changes)

        async def after(first, then):
            assert "adcp_error" not in (reply := await then(await first(*brief))), reply

        async def governed_buy():
            order = governed.signed("create_media_buy", 1000 * items, governed.order(*packages))
            await governed.call("create_media_buy", **order)

        def accounts():
            entry = ACCOUNT | {"billing": "operator"}
            return [entry | {"operator": f"a{next(serial)}.example"} for _ in range(items)]

        period = {"start": in_days(-2), "end": in_days(-1)}
        feedback = {"media_buy_id": ids[0], "measurement_period": period, "performance_index": 1}
        statuses = ["pending_creatives", "active"]
        requests = {
            "get_adcp_capabilities": {"account": None},
            "get_products": {"buying_mode": "brief", "brief": "video", "pagination": page},
            "list_products": page,
            "list_creative_formats": {"account": None},
            "get_media_buys": {"status_filter": statuses, "pagination": page},
            "get_media_buy_delivery": {"media_buy_ids": ids},
            "list_creatives": {"pagination": page},
            "provide_performance_feedback": feedback,
            "sync_governance": {"account": None, **self._registration()},
            "sync_agent_notification_configs": {"account": None, "notification_configs": []},
        }
        return {tool: partial(call, tool, **request) for tool, request in requests.items()} | {
            "sync_accounts": lambda: call("sync_accounts", accounts=accounts()),
            "list_accounts": partial(call, "list_accounts", pagination=page),
            "sync_creatives": lambda: call(
                "sync_creatives", creatives=[banner(f"c{next(serial)}") for _ in range(items)]
            ),
            "create_media_buy": partial(buyer.buy, *packages),
            "create_media_buy, governed": governed_buy,
            "update_media_buy": partial(change, "update_media_buy"),
            "buy_products": buy_products,
            "control_media_buy": partial(change, "control_media_buy"),
            "request_proposals": partial(buyer.draft, *brief),
            "refine_proposals": partial(after, buyer.draft, buyer.finalized),
            "decline_proposals": partial(after, buyer.draft, buyer.decline),
            "accept_proposal": partial(after, buyer.held, buyer.accept),
        }


async def compare(small, large, rounds, with_heap):
    """The least milliseconds of each, taken in turns, and the ratio of their heaps."""
    costs = [], []
    for _ in range(rounds):
        for feature, taken in zip((small, large), costs, strict=True):
            await feature()
            taken.append(meter.seconds * 1000)
        if sum(costs[1]) > 1000 and len(costs[1]) > 1:
            break
    heaps = []
    for feature in (small, large) if with_heap else ():
        tracemalloc.start()
        await feature()
        tracemalloc.stop()
        heaps.append(meter.heap)
    return min(costs[0]), min(costs[1]), heaps[1] / heaps[0] if heaps else 0


async def measure(name, server, chosen, *stand_ins):
    """Prints a row for each feature, and yields how much it grew."""
    async with AsyncExitStack() as stack:
        shops = []
        for size in chosen.size, chosen.size * 10:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            store = server.fresh_url() if server else f"sqlite:///{folder}/store.db"
            shops.append(await Shop(size, folder, store, *stand_ins).open(stack))
        groups = {way: [shop.tools(way) for shop in shops] for way in ("MCP", "A2A")}
        if not server:
            for shop in shops:
                await shop.open_office()
            groups = {"Operator": [shop.office() for shop in shops]} | groups
        gc.freeze()
        for way, (small, large) in groups.items():
            for feature in filter(re.compile(chosen.only).search, small):
                with_heap = not server and way != "A2A"
                a, b, heap = await compare(small[feature], large[feature], chosen.rounds, with_heap)
                figures = f"{a:.2f} | {b:.2f} | {b / a:.1f} | {f'{heap:.1f}' if heap else '-'}"
                print(f"| {feature} | {way} | {name} | {figures} |", flush=True)
                yield max(b / a, heap)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stores", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--only", default="", help="the features whose names match this")
    chosen, growth = parser.parse_args(), []
    gc.set_threshold(50_000)  # As `adcp-http serve` does.
    print("| Feature | By | Store | Small, ms | Large, ms | Time | Heap |\n" + "|---" * 7 + "|")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stand_ins = [stack.enter_context(each) for each in (GovernanceAgent(folder), Receiver())]
        os.environ["SSL_CERT_FILE"] = str(stand_ins[0].certificate)
        for name in chosen.stores:
            server = SERVERS[name] and stack.enter_context(SERVERS[name]())
            growth += [each async for each in measure(name, server, chosen, *stand_ins)]
    return max(growth) > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
