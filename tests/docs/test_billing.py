import asyncio
import csv
import json
import shlex
import sys
from pathlib import Path

import pytest

from adcp_http.seller import commands
from tests.seller.billing.publisher import Publisher
from tests.support.docs import examples

MONTH, BY_HAND = examples("docs/billing.md", "sh")
[REPORT] = examples("docs/billing.md", "csv")
[AD_SERVER] = examples("docs/billing.md", "python")


def finish(work, seller):
    async def then_close():
        try:
            return await work
        finally:
            await seller.close()

    return asyncio.run(then_close())


@pytest.fixture
def sold(monkeypatch):
    monkeypatch.setenv("MCP_CATALOGUE", "catalogue.toml")
    publisher = Publisher(monkeypatch, store=None)
    buy, id = finish(publisher.sell(), publisher.seller)
    publisher.go_to("03-05 12:00")
    return {"MONTH": "2027-03", "DAY": "2027-03-05", "BUY": buy["media_buy_id"], "PACKAGE": id}


@pytest.fixture
def run(sold, monkeypatch, capsys):
    """Runs each line of a script, and gives the last thing that each printed."""

    def run(script):
        printed = []
        for line in script.splitlines():
            words = [sold[w[1:]] if w.startswith("$") else w for w in shlex.split(line)]
            monkeypatch.setattr(sys, "argv", words[2:])
            commands.main()
            printed.append(json.loads(capsys.readouterr().out.splitlines()[-1]))
            sold.setdefault("IMPORT", printed[0].get("id"))
        return printed

    return run


def test_a_month_goes_from_a_report_to_a_paid_invoice(sold, run):
    Path("report.csv").write_text(REPORT.replace("mb_0123456789.1", sold["PACKAGE"]))
    shown, applied, draft, issued, _, paid = run(MONTH)
    assert (shown["applied"], applied["applied"], applied["packages_changed"]) == (False, True, 1)
    assert (draft["invoice"]["net"], issued["total"], paid["status"]) == (
        "112.50",
        "122.48",
        "paid",
    )
    with Path("to-send/invoices.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["amount"] for row in csv.DictReader(file)] == ["112.50", "9.98"]
    assert "$122.48" in Path("to-send/INV-000001.html").read_text()


def test_figures_are_entered_closed_and_corrected(run):
    recorded, pace, closed, corrected = run(BY_HAND)
    assert (recorded["spend"], pace["spend"]) == (112.5, "112.50")
    assert (closed["final_through"], corrected["spend"]) == ("2027-03-05", 108)


def test_an_ad_servers_figures_are_billed(run, monkeypatch, tmp_path):
    Path("billed_publisher.py").write_text(AD_SERVER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MCP_SERVER", "billed_publisher:server")
    [draft] = run(MONTH.splitlines()[2])
    assert draft["invoice"]["net"] == "450.00"
