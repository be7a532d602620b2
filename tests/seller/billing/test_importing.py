from decimal import Decimal

import pytest

from adcp_http.seller.delivery.importing import Layout, import_report
from tests.seller.billing.publisher import package

REPORT = """\
Date,Line item,Creative,Ad server impressions,Ad server clicks,Revenue
2027-03-01,Spring ({fixed}),a,1000,2,99.00
2027-03-01,Spring ({fixed}),b,234,1,99.00
2027-03-13,Spring ({fixed}),a,2000,0,99.00
2027-03-13,{auction},a,1500,0,4.25
2027-03-13,House ads,a,77,0,0
2027-03-16,{auction},a,3,0,0.01
"""
FROM_EXCEL = """\ufeffDelivery report;;;;;\r
;;;;;\r
Date;Line item;Creative;Ad server impressions;Ad server clicks;Revenue\r
01.03.2027;Spring ({fixed});a;1.000;2;99,00 $\r
01.03.2027;Spring ({fixed});b;234;1;99,00 $\r
13.03.2027;Spring ({fixed});a;2.000;0;99,00 $\r
13.03.2027;{auction};a;1.500;0;4,25 $\r
Total;;;4.734;3;301,25 $\r
"""


class Report:
    def __init__(self, publisher, buy):
        self.publisher, self.buy = publisher, buy
        self.fixed, self.auction = (each["package_id"] for each in buy["packages"])

    async def show(self, text=REPORT, layout=None, **more):
        data = text.format(fixed=self.fixed, auction=self.auction).encode()
        return await import_report(self.publisher.seller, data, layout, **more)

    async def apply(self, text=REPORT, layout=None, **more):
        shown = await self.show(text, layout, **more)
        return await self.show(text, layout, apply=shown.id, **more)

    async def spent(self):
        report = await self.publisher.buyer.delivery(self.buy)
        return [each["spend"] for each in report["by_package"]]


@pytest.fixture
async def report(publisher):
    buy, _ = await publisher.sell(package(budget=20), package("auction"), end="03-15")
    publisher.go_to("03-20")
    return Report(publisher, buy)


async def test_an_import_shows_its_changes_and_then_makes_them_once(report):
    shown = await report.show()
    assert [each.spend_after for each in shown.changes] == [Decimal("14.55"), Decimal("4.25")]
    assert shown.left_out[0] == '"House ads" has no package id (1 row)'
    assert shown.left_out[1].startswith(f"Row 7: {report.auction} has not run on 2027-03-16")
    assert await report.spent() == [0, 0]
    assert (await report.show(apply=shown.id)).changes == shown.changes
    assert (await report.show(apply=shown.id)).changes == []
    assert await report.spent() == [14.55, 4.25]


async def test_a_report_as_excel_saves_it_gives_the_same(report):
    assert (await report.show(FROM_EXCEL)).changes == (await report.show()).changes


async def test_an_advertiser_that_is_called_total_is_no_subtotal(report):
    named = REPORT.replace("\n2027", "\nTotal,2027").replace("Date,", "Advertiser,Date,")
    assert (await report.show(named)).changes == (await report.show()).changes


async def test_only_what_was_shown_is_applied(report, publisher):
    id = (await report.show()).id
    with pytest.raises(ValueError, match="Nothing was imported"):
        await report.show(REPORT.replace(",2000,", ",2001,"), apply=id)
    with pytest.raises(ValueError, match="Nothing was imported"):
        await report.show(final=True, apply=id)
    await publisher.record(report.fixed, "03-13", 1000)
    with pytest.raises(ValueError, match="Nothing was imported"):
        await report.show(apply=id)
    assert await report.spent() == [4.5, 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2027-03-02,{fixed},a,many,0,0", r"Cell D8 \(Ad server impressions\)"),
        ("2027-03-02,mb_0123456789.1,a,1,0,0", "Cell B8.*no media buy"),
        ("2027-03-02,{fixed}9,a,1,0,0", "Cell B8.*name one of the packages"),
        ("2027-03-02,{auction},a,1,0,", "Cell F8.*spend must be given"),
        ("2027-03-02,{auction},a,1,0,-1.00", "Row 8: spend cannot be"),
        ("2027-03-02,{auction},a,1,0,€1.00", "Cell F8.*must be in USD"),
        ("02/03/2027,{fixed},a,1,0,0", "Cell A8.*day or the month first"),
        ("2027-03-13,{auction},a,1500,0,4.25", "Row 8 repeats row 5"),
        ("2027-03-01,Spring ({fixed}),Total,1234,3,198.00", "Row 8 is a total of other rows"),
        ('2027-03-02,{fixed},a,1,0,"0\n2027-03-03,{fixed},a,1,0,0', "Row 8 .* check its quotes"),
    ],
)
async def test_one_wrong_row_stops_it_all(report, row, message):
    with pytest.raises(ValueError, match=message):
        await report.show(REPORT + row, apply=(await report.show()).id)
    assert await report.spent() == [0, 0]


async def test_the_names_of_columns_are_remembered(report):
    german = "Tag,Kampagne,Einblendungen\n02/03/2027,{fixed},1000\n"
    with pytest.raises(ValueError, match="The headings are: Tag, Kampagne, Einblendungen"):
        await report.show(german)
    headings = {"date": "Tag", "package": "Kampagne", "impressions": "Einblendungen"}
    await report.apply(german, Layout(headings, day_first=True))
    [change] = (await report.apply(german.replace("02/", "04/"))).changes
    assert ([day.date for day in change.days], change.spend_after) == (["2027-03-04"], 9)
    assert (await report.show(layout=Layout(dict.fromkeys(headings, "")))).changes


async def test_final_figures_change_only_as_a_correction(report):
    await report.apply(final=True)
    assert (await report.show()).changes == (await report.show(final=True)).changes == []
    fewer = REPORT.replace(",2000,", ",1000,")
    with pytest.raises(ValueError, match=r"Row 4: .* final through 2027-03-13"):
        await report.show(fewer)
    [change] = (await report.apply(fewer, correction="Invalid traffic")).changes
    assert [(day.before["impressions"], day.was_final) for day in change.days] == [(2000, True)]
    assert await report.spent() == [10.05, 4.25]


async def test_delivery_beyond_the_budget_is_kept_and_not_charged(report):
    change, _ = (await report.apply(REPORT.replace(",2000,", ",4000,"))).changes
    assert (change.impressions_after, change.over_budget) == (5234, Decimal("3.55"))
    assert await report.spent() == [20, 4.25]
