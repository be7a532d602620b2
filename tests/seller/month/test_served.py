"""A publisher who starts from the samples, and a buyer on the official Python client."""

import csv
import json
import re
import shlex
import subprocess
import sys
import time
import uuid
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path

import pytest

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.media_buys import orders
from tests.seller.buyer import GUARANTEED, Buyer, banner
from tests.support.official_client import official_client
from tests.support.samples import ACCOUNT, buy_request
from tests.support.worker import Worker, environment

# The server and the commands both load this, so both are on the day that the test says.
SELLER = """
import os
import time

from adcp_http.seller import Seller

real = time.time
time.time = lambda: real() + float(os.environ["SECONDS_AHEAD"])
server = Seller()
"""
MARCH = {"start_time": "2031-03-01T00:00:00-05:00", "end_time": "2031-04-01T00:00:00-04:00"}
TWO_DAYS = {"start_time": "2031-03-10T00:00:00-04:00", "end_time": "2031-03-12T00:00:00-04:00"}


def sample_with_every_setting():
    return re.sub(r"(?m)^# (?=\w+ = |[\[\] ])", "", EXAMPLE_CATALOGUE.read_text())


class Office:
    def __init__(self):
        Path("catalogue.toml").write_text(sample_with_every_setting())
        Path("publisher.py").write_text(SELLER)
        self.settings = {
            "MCP_CATALOGUE": "catalogue.toml",
            "MCP_SERVER": "publisher:server",
            "MCP_AUTH_TOKENS": "acme:secret",
        }

    @asynccontextmanager
    async def open_on(self, day):
        """Yields the buyer's `call`."""
        ahead = datetime.fromisoformat(f"{day}T15:00:00Z").timestamp() - time.time()
        self.settings["SECONDS_AHEAD"] = ahead
        with Worker(".", flags=["--timeout-keep-alive", "600"], **self.settings) as worker:
            async with official_client(f"{worker.url}/mcp", "mcp", "secret") as (_, call):
                yield call

    def text(self, line):
        command = [sys.executable, "-m", "adcp_http.seller", *shlex.split(line)]
        ran = subprocess.run(command, env=environment(**self.settings), capture_output=True)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout.decode()

    def run(self, line):
        return list(map(json.loads, self.text(line).splitlines()))


def rows_of(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_month_from_a_rate_card_to_an_invoice():
    office = Office()
    async with office.open_on("2031-02-27") as call:
        Path("rates.csv").write_text(office.text("export-rate-card --sample"))
        code = office.run("import-rate-card rates.csv")[-1]["confirm"]
        office.run(f"import-rate-card rates.csv --confirm {code}")
        office.run("terms acme --billing-address '2 Agency Road' --rate run_of_site cpm 4.25")

        found = await call("get_products", {"buying_mode": "wholesale", "account": ACCOUNT})
        prices = {each["product_id"]: each["pricing_options"][0] for each in found["products"]}
        assert [each["fixed_price"] for each in prices.values()] == [4.25, 12, 2400, 6000]
        upload = {"account": ACCOUNT, "idempotency_key": str(uuid.uuid4())}
        creative = banner(format_kind="image")
        del creative["format_id"]
        await call("sync_creatives", upload | {"creatives": [creative]})
        for product, budget, flight in (
            ("run_of_site", 1000, MARCH),
            ("home_page_day", 5000, TWO_DAYS),
        ):
            package = {"product_id": product, "budget": budget}
            package["pricing_option_id"] = prices[product]["pricing_option_id"]
            package["creative_assignments"] = [{"creative_id": "banner"}]
            await call("create_media_buy", buy_request(packages=[package], **flight))

        order, creative = office.run("pending")
        assert (order["billed_to"], order["packages"][0]["fee"]) == (ACCOUNT["operator"], 4800)
        office.run(f"approve {order['task_id']}")
        office.run(f"approve-creative {creative['review_id']}")
        office.run("export-orders orders.csv")
    banners, takeover = rows_of("orders.csv")
    assert (banners["status"], banners["creative_ids"]) == ("pending_start", "banner")
    assert (takeover["start"], takeover["end"]) == ("2031-03-10 00:00:00", "2031-03-12 00:00:00")

    report = ["Delivery in March", "", "Date;Line item;Impressions"]
    report += (f"{n:02}.03.2031;Spring {banners['package_id']};7001" for n in range(1, 32))
    report += [f"10.03.2031;{takeover['package_id']};90000", "Total;;307031"]
    Path("report.csv").write_text("\r\n".join(report), encoding="utf-8-sig")
    async with office.open_on("2031-04-02") as call:
        shown = office.run("import-delivery report.csv --final")[-1]
        office.run(f"import-delivery report.csv --final --apply {shown['id']}")
        [draft] = office.run("draft-invoices 2031-03")
        [invoice] = office.run(f"issue-invoices 2031-03 --draft {draft['id']}")
        assert office.run("issue-invoices 2031-03 --all") == []
        office.run("export-invoices to-send")
        ids = [each["media_buy_id"] for each in (banners, takeover)]
        told = await call("get_media_buy_delivery", {"account": ACCOUNT, "media_buy_ids": ids})

        # 217,031 impressions at 4.25, two days at 2,400, and 8.875% of both.
        assert [each["totals"]["spend"] for each in told["media_buy_deliveries"]] == [922.38, 4800]
        sums = [invoice[name] for name in ("number", "net", "tax", "total", "due_on")]
        assert sums == ["INV-000001", "5722.38", "507.86", "6230.24", "2031-05-02"]
        amounts = [row["amount"] for row in rows_of("to-send/invoices.csv")]
        assert amounts == ["922.38", "4800.00", "507.86"]
        page = Path("to-send/INV-000001.html").read_text()
        assert all(text in page for text in ("$6,230.24", "2 Agency Road", "1 Press Street"))

        office.run("mark-paid INV-000001")
        [terms] = office.run("terms acme")
        assert terms["credit"] == [{"currency": "USD", "limit": "50000.0", "owed": "0.00"}]


async def test_the_sample_does_not_sell_a_takeovers_day_twice(reviewing):
    day = MARCH | {"end_time": "2031-03-01T19:00:00-05:00"}
    ann, bob = Buyer(reviewing), Buyer(reviewing, "bob")
    task = await ann.buy(package := GUARANTEED | {"budget": 5000}, **day)
    await orders.approve(reviewing, task["task_id"])
    refusal = await bob.refusal("create_media_buy", **bob.order(package, **day))
    assert refusal == ("PRODUCT_UNAVAILABLE", "packages")


async def test_what_the_sample_suggests_is_a_catalogue():
    Path("catalogue.toml").write_text(sample_with_every_setting())
    seller = Seller(SellerOptions(catalogue="catalogue.toml"), store="memory://")
    assert await Buyer(seller).found(filters={"exclusivity": "exclusive"}) == ["sport_sponsor"]
    assert seller.catalogue.latest.publisher.timezone == "America/New_York"
    await seller.close()
