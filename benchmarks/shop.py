"""The reference seller with records of every kind, and all that a buyer or an operator can do."""

import asyncio
import io
import itertools
import json
import os
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from datetime import UTC, datetime, timedelta
from functools import partial
from string import Formatter
from types import SimpleNamespace
from unittest.mock import patch

from adcp_http import cli
from adcp_http.console import urls
from adcp_http.seller import Seller, SellerOptions, agreements, commands
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.creatives import verdicts
from benchmarks.contenders import OURS, Setup
from benchmarks.stage import Server
from tests.seller.buyer import DISPLAY, GUARANTEED, OTHER_ACCOUNT, banner, in_days
from tests.seller.proposals.negotiator import Negotiator
from tests.seller.test_governance import Governed
from tests.support.a2a import A2a, data_of
from tests.support.console import add_operators
from tests.support.governance import BUYER_URL, CREDENTIALS
from tests.support.samples import ACCOUNT

BILLED = (datetime.now(UTC) - timedelta(70)).replace(day=1, hour=0, minute=0)
serial = itertools.count(1)


class Shop:
    """It has `size` of each kind of record, and its requests have a tenth as many items."""

    def __init__(self, stage, size, store="SQLite", keywords=lambda number: []):
        self.stage, self.size, self.items, self.folder = stage, size, size // 10, stage.folder()
        self.governor, self.first_calls, self._held = stage.service("governor"), {}, []
        self._days = itertools.count(2)
        url = store != "SQLite" and stage.service(store.lower()).fresh_url()
        self.settings = {
            "MCP_STORE_URL": url or f"sqlite:///{self.folder}/store.db",
            "MCP_CATALOGUE": str(catalogue := self.folder / "catalogue.toml"),
            "MCP_OUTBOUND_LOOPBACK_ONLY": "true",
        }
        billing = '\n[publisher]\naddress = "1 Press Street"\npayment_instructions = "By transfer"'
        text = EXAMPLE_CATALOGUE.read_text().replace("\n[publisher]", billing)
        model = text.split("\n[[products]]")[1]
        model = model.replace("video_preroll", "video_%d") + "keywords = %s\n"
        copies = (model % (n, keywords(n)) for n in range(size))
        catalogue.write_text("\n[[products]]".join([text, *copies]))
        options = SellerOptions(catalogue=catalogue)
        self.seller = Seller(options, store=self.settings["MCP_STORE_URL"])
        self.buyer = Negotiator(self.seller, "nike")

    def worker(self):
        setup = Setup(server="adcp_http.seller:server", prepare="report_blocks")
        return self.stage.enter_context(Server(self.stage, OURS, setup, **self.settings)).wait()

    async def fill(self):
        """With buyers, and with orders that have run since the month that is billed."""
        seller, now, self.buys = self.seller, time.time, []
        self.token = (await seller.buyers.add("nike", limit="100000/minute")).token
        await agreements.agree(seller, "nike", billing_address="2 Road", trusts_creatives=True)
        await add_operators(seller.operators)
        ago = now() - BILLED.timestamp()
        with patch("time.time", lambda: now() - ago):
            for n in range(self.size):
                await seller.buyers.add(f"buyer{n}")
                self.buys.append(await self.buyer.buy(DISPLAY | {"creatives": [banner(f"b{n}")]}))
        known = {"domain": self.governor.domain, "agent_url": BUYER_URL}
        await agreements.agree(seller, "nike", trusts_creatives=False, **known)
        await Governed(seller, "nike", OTHER_ACCOUNT).register(self.governor)
        self.task, self.proposal = await self.waiting_order(), await self.buyer.held("Video")
        return self

    async def waiting_order(self, buyer=None, **more):
        """Each takes the stock of a day of its own."""
        day = datetime.now(UTC).date() + timedelta(next(self._days))
        flight = {"start_time": f"{day}T00:00:00Z", "end_time": f"{day}T23:59:59Z"}
        return (await (buyer or self.buyer).buy(GUARANTEED, **flight, **more))["task_id"]

    def shopper(self, rpc, protocol="MCP"):
        """A buyer who goes through `rpc`. It notes how long each tool took the first time."""
        a2a = A2a(rpc.http)
        a2a.headers["Authorization"] = rpc.headers["authorization"]

        async def invoke(tool, request, _):
            began = time.perf_counter()
            reply = await (rpc.call if protocol == "MCP" else a2a.send)(tool, request)
            self.first_calls.setdefault(tool, time.perf_counter() - began)
            reply = reply if protocol == "MCP" else data_of(reply)
            return SimpleNamespace(structured_content=reply)

        return Negotiator(SimpleNamespace(tools=self.seller.tools, invoke=invoke))

    def tools(self, rpc, protocol="MCP"):
        """By name, all that a buyer does. Each prepares what it needs, and ends with that call."""
        buyer, items = self.shopper(rpc, protocol), self.items
        call, packages, page = buyer.call, [DISPLAY] * items, {"max_results": min(items, 100)}
        ids = [buy["media_buy_id"] for buy in self.buys[:items]]
        governed = Governed(buyer.seller, account=OTHER_ACCOUNT)
        governed.agent = self.governor

        async def buy_products():
            feed = (await call("list_products"))["feed_version"]
            flight = {"start_time": "asap", "end_time": in_days(5)}
            await call("buy_products", purchases=packages, feed_version=feed, **flight)

        async def change(tool):
            buy = await buyer.buy(*packages)
            changes = [{"package_id": x["package_id"], "budget": 900} for x in buy["packages"]]
            await call(tool, media_buy_id=buy["media_buy_id"], revision=1, packages=changes)

        async def propose(*steps):
            while self._held:  # A buyer may hold only so many.
                await buyer.decline(self._held.pop())
            brief = f"Video for ${12_000 + next(serial)}"  # The same would get the same proposal.
            reply = await buyer.draft(brief, *(f"video_{n}" for n in range(min(items, 20))))
            for step in steps:
                reply = await step(reply)
                assert "adcp_error" not in reply, reply
            self._held += [reply] * (reply.get("proposal_status") == "committed")

        async def governed_buy():
            order = governed.signed("create_media_buy", 1000 * items, governed.order(*packages))
            await governed.call("create_media_buy", **order)

        async def search_by_list():
            """A new list each time, so that it is fetched."""
            sites = ["news.example", *(f"site{n}.example" for n in range(5 * self.size))]
            entries = [{"type": "domain", "value": site} for site in sites]
            self.governor.lists[id := str(next(serial))] = entries, 20
            named = {"agent_url": self.governor.url, "list_id": id, "auth_token": CREDENTIALS}
            assert await buyer.found("video", property_list=named, pagination=page)
            del self.governor.lists[id]

        def sync(kind, make):
            return call(f"sync_{kind}", **{kind: [make(next(serial)) for _ in packages]})

        entry = ACCOUNT | {"billing": "operator"}
        period = {"start": in_days(-2), "end": in_days(-1)}
        feedback = {"media_buy_id": ids[0], "measurement_period": period, "performance_index": 1}
        manifest = {"format_kind": "image", "assets": banner()["assets"]}
        targets = [{"kind": "product", "id": each["product_id"]} for each in packages]
        requests = {
            "get_adcp_capabilities": {"account": None},
            "get_products": {"buying_mode": "brief", "brief": "video", "pagination": page},
            "list_products": page,
            "list_creative_formats": {"account": None},
            "get_media_buys": {"status_filter": ["active"], "pagination": page},
            "get_media_buy_delivery": {"media_buy_ids": ids},
            "list_creatives": {"pagination": page},
            "validate_input": {"manifest": manifest, "targets": targets},
            "list_tasks": {"pagination": page},
            "get_task_status": {"task_id": self.task},
            "provide_performance_feedback": feedback,
            "sync_governance": {"account": None, **self.governor.registration(OTHER_ACCOUNT)},
            "sync_agent_notification_configs": {"account": None, "notification_configs": []},
        }
        return {tool: partial(call, tool, **request) for tool, request in requests.items()} | {
            "get_products, with a list": search_by_list,
            "sync_accounts": partial(sync, "accounts", lambda n: entry | {"operator": f"{n}.a"}),
            "list_accounts": partial(call, "list_accounts", pagination=page),
            "sync_creatives": partial(sync, "creatives", lambda n: banner(f"c{n}")),
            "create_media_buy": partial(buyer.buy, *packages),
            "create_media_buy, governed": governed_buy,
            "update_media_buy": partial(change, "update_media_buy"),
            "buy_products": buy_products,
            "control_media_buy": partial(change, "control_media_buy"),
            "request_proposals": propose,
            "refine_proposals": partial(propose, buyer.finalized),
            "decline_proposals": partial(propose, buyer.decline),
            "accept_proposal": partial(propose, buyer.finalized, buyer.accept),
        }


# Each step of a line is run, and the last is the one that counts. `Office` fills in the blanks.
SELLERS_COMMANDS = """
catalogue | export-rate-card | import-rate-card {rates} | terms nike --payment-terms net_30
import-rate-card {rates}; import-rate-card {rates} --confirm {confirm}
import-rate-card {rates}; import-rate-card {rates} --confirm {confirm}; revert-catalogue products
pending | approve {task} | reject {task} No | orders | export-orders {file}
pause {buy} Why | pause {buy} Why; resume {buy} | cancel {buy} Why
creatives | approve-creative {review} | reject-creative {review} No
review-creative {old} b0 approved | record-delivery {old}.1 --impressions {number}
import-delivery {report}; import-delivery {report} --apply {id} | delivery {old}
record-delivery {buy}.1 --impressions 9; finalize-delivery {today} {buy}.1
draft-invoices {month} | invoices | export-invoices {file} INV-000001
mark-paid {invoice}; mark-paid {invoice} --undo | credit-invoice {invoice} Again --bill-again
credit-invoice {invoice} Again --bill-again; issue-invoices {month} --all
stock | block homepage_takeover {day}
block homepage_takeover {day}; unblock homepage_takeover {block_id}
accounts nike | set-account nike {account} active
"""
COMMANDS = """
check | calls | calls --media-buy none | actions | store copy {store} sqlite:///{file} --backup
buyers list | buyers add {name} | buyers change buyer0 --limit {number}/hour | buyers rotate buyer0
buyers add {name}; buyers suspend {name} | buyers add {name}; buyers revoke {name}
buyers add {name}; buyers suspend {name}; buyers resume {name} | buyers export nike
buyers add {name}; buyers revoke {name}; buyers erase {name} --yes
tasks list | tasks approve {task} | tasks reject {task} No | jobs list | jobs run settle_buys
unsettled list | webhooks list | webhooks drain | operators list
"""
PAGES = """
/ | /tasks | /tasks/{waiting} | /orders | /orders/{old} | /creatives | /creatives/nike/{creative}
/stock | /stock/homepage_takeover | /proposals | /proposals/{proposal} | /rate-card | /delivery
/delivery/{old} | /invoices | /buyers | /buyers/nike | /buyers/nike/terms | /settings | /jobs
/settings/formats | /unsettled | /webhooks | /calls | /activity | /password
"""
PAGES_OF_EVERY_ORDER = """
/orders/export | /rate-card/export | /invoices/drafts?month={month} | /invoices/export
/invoices/INV-000001 | /invoices/INV-000001/print | /invoices/INV-000001/export
"""


def lines(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split("|")]


class Office:
    """The operator's side of a shop. `meter` is entered around each command."""

    def __init__(self, shop, meter=None):
        self.shop, self.meter, self.seller, self.printed = shop, meter, shop.seller, ""
        old = shop.buys[0]["media_buy_id"]
        self.known = {"old": old, "month": f"{BILLED:%Y-%m}", "today": in_days(0)[:10]}
        self.known |= {"waiting": shop.task, "proposal": shop.proposal["proposal_id"]}
        self.known["store"] = shop.settings["MCP_STORE_URL"]

    async def fill(self):
        """With work that waits, and with an invoice that has a line for each order."""
        for _ in range(self.shop.size):
            await self.shop.waiting_order()
            await self._blank("review")
        importing = f"import-delivery {self._report(BILLED)} --final"
        await self.run(f"{importing}; {importing} --apply {{id}}")
        await self._blank("invoice")

    async def filled_in(self, step, blanks):
        for name in (name for _, name, _, _ in Formatter().parse(step) if name):
            blanks[name] = blanks.get(name) or self.known.get(name) or await self._blank(name)
        return step.format(**blanks)

    async def _blank(self, name):
        """A new thing of that kind, or else that field of what the last command printed."""
        buyer, number = self.shop.buyer, next(serial)
        match name:
            case "task":
                return await self.shop.waiting_order()
            case "buy":
                return (await buyer.buy(DISPLAY | {"creatives": [banner("b0")]}))["media_buy_id"]
            case "review":
                await buyer.call("sync_creatives", creatives=[banner(f"waits{number}")])
                return (await verdicts.waiting(self.seller, limit=1)).items[0]["review_id"]
            case "account":
                return (await self.seller.store_for("nike").list("accounts")).ids[0]
            case "creative":
                key = (await self.seller.store_for("nike").list("creatives")).ids[0]
                return urls.fill("{key}", {"key": key})
            case "invoice":
                await self.run("issue-invoices {month} --all; invoices --status unpaid")
                return json.loads(self.printed.partition("\n")[0])["number"]
            case "rates":
                await self.run("export-rate-card")
                return self._file(self.printed.replace("Pre-roll", f"Pre-roll {number}"))
            case "report":
                return self._report(BILLED + timedelta(35))
        made = {"file": self.shop.folder / str(number), "day": in_days(4000 + number)[:10]}
        made |= {"number": number, "name": f"new{number}"}
        return made.get(name) or json.loads(self.printed.splitlines()[-1])[name]

    def _file(self, text):
        (file := self.shop.folder / f"{next(serial)}.csv").write_text(text)
        return file

    def _report(self, first):
        """Ten days for each order."""
        ids, figure = [f"{buy['media_buy_id']}.1" for buy in self.shop.buys], 1000 + next(serial)
        rows = (f"{first + timedelta(n):%F},{id},{figure}\n" for id in ids for n in range(10))
        return self._file("Date,Line item,Impressions\n" + "".join(rows))

    async def run(self, line, main=commands.main):
        """In this process, so that Python's own start does not hide the rest."""
        blanks, settings = {}, self.shop.settings | {"MCP_SERVER": f"{__name__}:served"}
        for step in line.split(";"):
            words = (await self.filled_in(step, blanks)).split()
            with (
                patch.dict(os.environ, settings),
                patch.object(sys, "argv", ["", *words]),
                redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as out,
                redirect_stderr(io.StringIO()) as errors,
                self.meter,
            ):
                globals()["served"] = Seller()
                try:
                    status = await asyncio.to_thread(main)
                except SystemExit as stopped:
                    status = stopped.code
            assert not status, (words, status, errors.getvalue())
            self.printed = out.buffer.getvalue().decode()

    def commands(self):
        """By name."""
        found = {}
        for text, main in (SELLERS_COMMANDS, commands.main), (COMMANDS, cli.main):
            for line in lines(text):
                words = line.rpartition(";")[2].split()
                name = ["adcp-http", *words[:2]] if main is cli.main else words[:1]
                name += {"--confirm", "--apply"}.intersection(words)
                found[f"`{' '.join(name)}`"] = partial(self.run, line, main)
        return found

    async def visit(self, browser, path):
        response = await browser.get("/console" + await self.filled_in(path.rstrip("/"), {}))
        assert response.status_code == 200, (path, response.status_code)
