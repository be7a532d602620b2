import re

from adcp_http.seller import Seller
from adcp_http.seller.catalogue import rate_card
from adcp_http.seller.delivery.importing import import_report
from tests.seller.billing.publisher import Publisher
from tests.support.docs import examples
from tests.support.programs import ROOT


def test_each_button_and_label_that_the_guide_names_is_in_the_console():
    folders = ROOT / "adcp_http/console", ROOT / "adcp_http/seller/pages"
    files = (file for at in folders for file in at.rglob("*") if file.suffix in (".py", ".html"))
    console = "".join(file.read_text() for file in files)
    named = re.findall(r"\*\*(.+?)\*\*", (ROOT / "docs/ad-operations.md").read_text())
    assert len(named) > 40
    assert [name for name in named if name not in console] == []


async def test_the_rate_card_replaces_the_examples():
    seller, (sheet, _) = Seller(), examples("docs/ad-operations.md", "csv")
    shown = await rate_card.preview(seller, sheet.encode())
    needed = "\n".join(",".join(line.split(",")[:5]) for line in sheet.splitlines())
    assert len((await rate_card.preview(seller, needed.encode())).added) == 2
    await seller.close()
    home, preroll = shown.added
    assert (home["delivery_type"], home["daily_impressions"]) == ("guaranteed", 50_000)
    assert (preroll["channels"], preroll["formats"]) == (["olv"], ["video_30s"])
    assert len(shown.removed) == 4


async def test_the_report_is_read_as_shown(monkeypatch):
    publisher = Publisher(monkeypatch)
    _, id = await publisher.sell()
    _, report = examples("docs/ad-operations.md", "csv")
    shown = await import_report(publisher.seller, report.replace("mb_0123456789.1", id).encode())
    await publisher.seller.close()
    assert [each.impressions_after for each in shown.changes] == [20_000]
    assert "House ads" in shown.left_out[0]
