import re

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


async def test_the_report_is_read_as_shown(monkeypatch):
    publisher = Publisher(monkeypatch)
    _, id = await publisher.sell()
    [report] = examples("docs/ad-operations.md", "csv")
    shown = await import_report(publisher.seller, report.replace("mb_0123456789.1", id).encode())
    await publisher.seller.close()
    assert [each.impressions_after for each in shown.changes] == [20_000]
    assert "House ads" in shown.left_out[0]
