import csv
import io
from datetime import date
from decimal import Decimal

import pytest

from adcp_http.seller.spreadsheets import Column, SheetError, read, write

COLUMNS = [
    Column("line", required=True, also=["line item"]),
    Column("date", "date", required=True),
    Column("impressions", "count"),
    Column("spend", "amount"),
]
CLEAN = "line,date,impressions,spend\nCafé,2027-01-31,1234,1200.50\nZoë €,2027-02-01,7,0.5\n"
EXPECTED = [
    ["Café", date(2027, 1, 31), 1234, Decimal("1200.50")],
    ["Zoë €", date(2027, 2, 1), 7, Decimal("0.5")],
]


def values(text, encoding="utf-8", **options):
    sheet = read(text.encode(encoding), COLUMNS, **options)
    return [list(row.values.values()) for row in sheet.rows]


def cell(kind, *texts, **options):
    sheet = read(write([["a"], *([t] for t in texts)]).encode(), [Column("a", kind)], **options)
    return sheet.rows[0]["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "Report\r\nJanuary, 2027\r\n\r\n" + CLEAN + ",,,\nTotal,,1241,1201\n\nMade by an ad server",
        'sep=;\n LINE ITEM ;Date;Impressions;Spend (€);\nCafé;31.01.2027;1.234;"1.200,50 €";\n\n'
        "Zoë €;01.02.27;7;0,5;\nSumme;;1.241;1.201,00;\n",
        'line,date,impressions,spend\nCafé,1/31/2027,"1,234", "$1,200.50"\n'
        "Zoë €,2/1/2027 0:00,7.0,.5",
        "line;date;impressions;spend\nCafé;31 Jan 2027;1\u00a0234;CHF 1'200.5\nZoë €;46419;7;0.50",
    ],
    ids=["clean", "tabs", "title and total", "German", "American", "Swiss"],
)
def test_a_file_as_spreadsheets_save_it_reads_like_a_clean_one(text, encoding):
    assert values(text, encoding) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("2027-01-31", "01/02/2027", r'Cell B2 \(date\): "01/02/2027" could have the day or'),
        ("2027-01-31", "January 2027", "Cell B2 .* is not a date"),
        ("2027-01-31", "2027-02-31", "Cell B2 .* is not a date"),
        ("2027-02-01", "", "Cell B3 .* is empty"),
        ("1234", "1.23E+05", "Cell C2 .* has lost digits"),
        ("1234", "12.5", "Cell C2 .* whole number"),
        ("1234", "(12)", "Cell C2 .* not negative"),
        ("1200.50", "5k", "Cell D2 .* is not a number"),
        ("1200.50", "1200,50", "Row 2 has more cells"),
        ("Café", '"Café', "Row 2 cannot be read .* check its quotes"),
        ("date,", "day,", "No column is headed date. The headings are: line, day, impressions"),
        ("spend", "Date", "Two columns are headed"),
        ("line,", "PK\x03\x04", "a workbook"),
    ],
)
def test_a_wrong_cell_is_named(old, new, words):
    with pytest.raises(SheetError, match=words):
        values(CLEAN.replace(old, new))


def test_what_is_ambiguous_is_settled_by_other_cells_or_by_the_user():
    with pytest.raises(SheetError, match=r"Cell A2 .* could be 1\.234 or 1234"):
        cell("amount", "1.234", "5")
    assert cell("amount", "1.234", "4,50") == cell("amount", "1.234", decimal_mark=",") == 1234
    assert cell("amount", "1.234", "4.50") == Decimal("1.234")
    assert cell("amount", "-$4.50") == cell("amount", "(4,50 €)") == Decimal("-4.5")
    assert cell("count", "1,000") == cell("count", "1.000") == 1000
    first_of_february = date(2027, 2, 1)
    assert cell("date", "01/02/2027", "13/02/2027") == first_of_february
    assert cell("date", "02/01/2027", day_first=False) == first_of_february
    assert cell("date", "2027/02/01", "13/02/2027") == first_of_february
    with pytest.raises(SheetError, match="some dates have the day first"):
        cell("date", "13/02/2027", "02/14/2027")


def test_a_stray_quote_cannot_swallow_rows_and_does_no_harm_in_a_title():
    assert values('"Spring" report\n' + CLEAN) == EXPECTED
    with pytest.raises(SheetError, match="Row 2 cannot be read"):
        values('line,date,note\na,2027-01-31,"Red\nb,2027-02-01,"Blue, large"\n')


def test_a_line_that_is_called_total_is_kept():
    assert values(CLEAN.replace("Café", "Total"))[0][:3] == ["Total", date(2027, 1, 31), 1234]


def test_the_sign_of_another_currency_is_refused():
    euros, dollars = read(b"a\n4.50 EUR\n$5\n", [Column("a", "amount")]).rows
    euros.require_currency("a", "EUR")
    dollars.require_currency("a", "CAD")
    with pytest.raises(SheetError, match=r"Cell A3 \(a\): it is in \$, and must be in GBP"):
        dollars.require_currency("a", "GBP")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "a;=1", "a\n=1", "'=1"])
def test_text_is_never_a_formula_and_is_read_back_as_it_was(text):
    written = write([["a", "b"], [text, Decimal("-4.50")]])
    assert written.endswith(",-4.50\r\n")
    for delimiter in ",;":
        cells = [c for row in csv.reader(io.StringIO(written), delimiter=delimiter) for c in row]
        assert {c for c in cells if c.startswith(("=", "+", "-", "@"))} <= {"-4.50"}
    assert read(written.encode(), [Column("a"), Column("b")]).rows[0]["a"] == text
