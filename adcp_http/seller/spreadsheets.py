"""CSV as spreadsheets and ad servers save it, and CSV that is safe to open in one."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache, partial
from itertools import islice
from typing import Any, Literal

from adcp_http.seller.currencies import is_sign_of

MOST_BYTES = 64 * 1024 * 1024
BOM = "\ufeff"
"""Without it at the start of a file, Excel does not read UTF-8."""

DecimalMark = Literal[".", ","]


class SheetError(ValueError):
    """Says which cell is wrong, and what to do."""


@dataclass(frozen=True)
class Column:
    """A heading is found whatever its case, spaces and punctuation."""

    name: str
    kind: Literal["text", "count", "amount", "date", "flag"] = "text"
    """Its cells become `str`, `int`, `Decimal`, `date` or `bool`, and an empty one None."""
    also: Sequence[str] = ()
    """Other headings that it may have, the likeliest first."""
    required: bool = False
    """Whether the sheet must have it, and every row fill it in."""
    heading: str | None = None
    """The one heading to take, where the user has named it."""


@dataclass(frozen=True, slots=True)
class Row:
    number: int
    """As a spreadsheet numbers it."""
    cells: list[str]
    _sheet: "Sheet"
    values: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)

    def written(self, name: str) -> str:
        return self.cells[self._sheet.places[name]]

    def problem(self, name: str, message: str) -> SheetError:
        """To raise about one of its cells."""
        if (place := self._sheet.places.get(name)) is None:
            return SheetError(f"Row {self.number}, {name}: {message}")
        heading = self._sheet.headings[place]
        return SheetError(f"Cell {_letters(place)}{self.number} ({heading}): {message}")

    def require_currency(self, name: str, currency: str, advice: str = "") -> None:
        """Refuses an amount if it, or its heading, has the sign of another currency."""
        if self[name] is None:
            return
        for text in (self.written(name), self._sheet.headings[self._sheet.places[name]]):
            if (sign := _sign_in(text)) and not is_sign_of(sign, currency):
                raise self.problem(name, f"it is in {sign}, and must be in {currency}{advice}")


@dataclass
class Sheet:
    headings: list[str]
    places: dict[str, int]
    """Where each column that the sheet has is."""
    rows: list[Row] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    """The numbers of the rows below the headings that hold totals or notes."""

    @property
    def unknown_headings(self) -> list[str]:
        known = set(self.places.values())
        return [text for place, text in enumerate(self.headings) if text and place not in known]


def read(
    data: bytes,
    columns: Sequence[Column],
    *,
    decimal_mark: DecimalMark | None = None,
    day_first: bool | None = None,
    progress: Callable[[list[Row]], Iterable[Row]] = iter,
) -> Sheet:
    """Reads every cell, or raises `SheetError`.

    What 1.234 and 01/02/2027 mean is taken from `decimal_mark` and `day_first`, or else from
    the sheet's other cells. It is never guessed.
    """
    sheet, lines = _find_headings(_decode(data), columns)
    present = [column for column in columns if column.name in sheet.places]
    _gather_rows(sheet, lines, present)
    marks = {decimal_mark} if decimal_mark else _marks_shown(sheet, present)
    readers = [
        (column, sheet.places[column.name], cache(_reader(column, sheet, marks, day_first)))
        for column in present
    ]
    for row in progress(sheet.rows):
        for column, place, convert in readers:
            try:
                value = convert(text) if (text := row.cells[place]) else None
            except ValueError as error:
                raise row.problem(column.name, f'"{text[:60]}" {error}') from None
            if value is None and column.required:
                raise row.problem(column.name, "it is empty: fill it in, or delete the row")
            row.values[column.name] = value
    return sheet


def require_no_subtotal(rows: Sequence[Row]) -> None:
    """Of rows that are to be added up, none may say "Total" where another says something else."""
    for cells in zip(*(row.cells for row in rows), strict=False):
        totals = [row for row, cell in zip(rows, cells, strict=True) if _says_total(cell)]
        if 0 < len(totals) < len(rows):
            raise SheetError(
                f"Row {totals[0].number} is a total of other rows, which would count twice: "
                "delete it, or export the report without subtotals"
            )


def write(rows: Iterable[Iterable[object]]) -> str:
    """A whole file, to be saved as UTF-8."""
    return BOM + "".join(map(line, rows))


def line(cells: Iterable[object]) -> str:
    """One row. Numbers stay numbers, and text never becomes a formula."""
    text = io.StringIO()
    csv.writer(text).writerow(map(_cell, cells))
    return text.getvalue()


# A spreadsheet that is set to semicolons or tabs starts a new cell in the middle of ours.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_FORMULA = r"""(?=[ \u00a0'"]*+[=+\-@\uff1d\uff0b\uff0d\uff20])"""
_NEEDS_QUOTE = re.compile(rf"{_CELL_START}{_FORMULA}|^(?=[\t\r\n])")
_HAS_QUOTE = re.compile(rf"{_CELL_START}'{_FORMULA}")


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Decimal):
        return f"{value:f}"
    if value is None or isinstance(value, int | float):
        return value
    return _NEEDS_QUOTE.sub("'", str(value))


def _decode(data: bytes) -> str:
    from charset_normalizer import from_bytes

    if len(data) > MOST_BYTES:
        raise SheetError(f"The file is larger than {MOST_BYTES >> 20} MiB: split it")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SheetError("This is a workbook, not CSV: use Save As or Download, and choose CSV")
    possible = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10)
    # Nearly any bytes are valid Windows-1252, so it comes last however well it scores.
    found = min(possible, key=lambda each: each.encoding == "cp1252", default=None)
    if found is None:
        raise SheetError('The file is not text that can be read: save it as "CSV UTF-8"')
    return str(found).lstrip(BOM).rstrip("\x1a")


_MOST_ROWS_ABOVE = 50
_Lines = Iterator[tuple[int, list[str]]]


def _lines(file: io.StringIO, delimiter: str, *, after: int = 0) -> _Lines:
    """Strict `after` the headings' row, since a stray quote would swallow the rows below it."""
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=after > 0)
    number = after
    try:
        for number, cells in enumerate(reader, after + 1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise SheetError(f"Row {number + 1} cannot be read ({error}): check its quotes") from None


def _find_headings(text: str, columns: Sequence[Column]) -> tuple[Sheet, _Lines]:
    """The first row that has every required heading, with the delimiter that finds the most."""
    needed = [column for column in columns if column.required or column.heading]
    found: list[tuple[Sheet, _Lines]] = []
    nearest = Sheet([], {})
    for delimiter in ",;\t|":
        file = io.StringIO(text, newline="")
        for number, cells in islice(_lines(file, delimiter), _MOST_ROWS_ABOVE):
            sheet = Sheet(cells, _places(cells, columns))
            if sheet.places and all(column.name in sheet.places for column in needed):
                found.append((sheet, _lines(file, delimiter, after=number)))
                break
            nearest = max(nearest, sheet, key=lambda each: (len(each.places), len(each.headings)))
        if found and len(found[-1][0].places) > 1:
            break
    if not found:
        missing = (c.heading or c.name for c in needed or columns if c.name not in nearest.places)
        has = ", ".join(heading[:40] for heading in nearest.headings[:30] if heading) or "none"
        raise SheetError(f"No column is headed {' or '.join(missing)}. The headings are: {has}")
    sheet, lines = found[-1]
    keys = list(map(_key, sheet.headings))
    for place in sheet.places.values():
        if keys.count(keys[place]) > 1:
            raise SheetError(f"Two columns are headed {sheet.headings[place]}: keep one")
    return sheet, lines


def _places(cells: list[str], columns: Sequence[Column]) -> dict[str, int]:
    keys = {_key(cell): place for place, cell in enumerate(cells[:1000]) if len(cell) < 200}
    places = {}
    for column in columns:
        names = map(_key, [column.heading] if column.heading else [column.name, *column.also])
        if (name := next((each for each in names if each in keys), None)) is not None:
            places[column.name] = keys[name]
    return places


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", _SIGN_IN_HEADING.sub("", heading).casefold())


_TOTAL = re.compile(
    r"((grand|report|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt(summe|ergebnis)?)\b", re.I
)
_NOTHING = ("", "-", "--", "\u2013", "\u2014")


def _gather_rows(sheet: Sheet, lines: _Lines, columns: Sequence[Column]) -> None:
    width = max(place for place, heading in enumerate(sheet.headings) if heading) + 1
    naming = [sheet.places[c.name] for c in columns if c.required and c.kind in ("text", "date")]
    after_gap, notes = False, 0
    for number, cells in lines:
        filled = [cell for cell in cells if cell]
        if not filled or cells == sheet.headings:
            after_gap = True
            continue
        cells += [""] * (width - len(cells))
        if _is_total(filled[0], [cells[place] for place in naming]):
            sheet.skipped.append(number)
            after_gap = True
            continue
        if any(cells[width:]):
            raise SheetError(
                f"Row {number} has more cells than there are headings: give each column a "
                "heading, and put quotes round a number or a text that has a comma"
            )
        is_note = after_gap and len(filled) == 1 and len(columns) > 1
        after_gap, notes = is_note, notes + 1 if is_note else 0
        sheet.rows.append(Row(number, cells, sheet))
    for _ in range(notes):
        sheet.skipped.append(sheet.rows.pop().number)


def _is_total(first: str, names: list[str]) -> bool:
    """A row that is called "Total", and has nothing else in the cells that say what a row is."""
    return bool(_TOTAL.match(first)) and (
        all(name in _NOTHING or _says_total(name) for name in names)
    )


def _says_total(cell: str) -> bool:
    return bool(_TOTAL.fullmatch(cell.rstrip(":")))


def _letters(place: int) -> str:
    return (_letters(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)


def _reader(
    column: Column, sheet: Sheet, marks: set[DecimalMark], day_first: bool | None
) -> Callable[[str], Any]:
    mark = next(iter(marks)) if len(marks) == 1 else None
    match column.kind:
        case "amount":
            return partial(_amount, mark=mark)
        case "count":
            return partial(_count, mark=mark)
        case "date":
            orders = {day_first} if day_first is not None else _orders_shown(sheet, column)
            return partial(_date, orders=orders)
        case "flag":
            return _flag
    return _text


def _distinct(sheet: Sheet, column: Column) -> set[str]:
    place = sheet.places[column.name]
    return {row.cells[place] for row in sheet.rows}


def _text(text: str) -> str:
    if text.startswith('="') and text.endswith('"'):  # How exports keep an id's leading zeros.
        text = text[2:-1]
    return unicodedata.normalize("NFC", _HAS_QUOTE.sub("", text).replace("\r\n", "\n"))


_YES = ("yes", "y", "true", "1", "x", "ja", "wahr", "oui", "vrai", "sí", "verdadero")
_NO = ("no", "n", "false", "0", "nein", "falsch", "non", "faux", "falso")


def _flag(text: str) -> bool:
    if text.casefold() not in _YES + _NO:
        raise ValueError("must be yes or no")
    return text.casefold() in _YES


_SIGN = r"(?:[A-Z]{0,2}[$¢-¥\u20a0-\u20c0\uffe5]|[A-Z]{3}|kr\.?|zł|Kč|Fr\.|Ft|lei)"
_SIGN_IN_HEADING = re.compile(rf"[(\[]({_SIGN})[)\]]$")
_SIGN_IN_CELL = re.compile(rf"^[-(]?\s*({_SIGN})(?=[\s\d(.,-])|(?<=[\d\s])({_SIGN})\)?$")
_NUMBER = r"(?=.?\d)(\d*|[1-9]\d?\d?(?:{group}\d\d\d?)*{group}\d\d\d)(?:{mark}(\d+))?"
_NUMBERS: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(_NUMBER.format(mark="[.]", group="[,' ]")),
    ",": re.compile(_NUMBER.format(mark=",", group="[.' ]")),
}
_LONGEST_NUMBER = 40


def _sign_in(text: str) -> str | None:
    found = _SIGN_IN_HEADING.search(text) or _SIGN_IN_CELL.search(text)
    return found and found[found.lastindex or 0]


def _readings(text: str) -> dict[DecimalMark, Decimal]:
    """What the text means with each decimal mark that it could have."""
    if len(text) > _LONGEST_NUMBER:
        return {}
    bare = unicodedata.normalize("NFKC", text).replace("\u2019", "'").replace("\u2212", "-")
    minus = "-" if "-" in bare[:5] or bare.endswith(")") else ""
    bare = re.sub(r"^[-+(]\s*|\)$", "", _SIGN_IN_CELL.sub("", bare.removeprefix("'")).strip())
    return {
        mark: Decimal(minus + re.sub(r"\D", "", "0" + found[1]) + "." + (found[2] or ""))
        for mark, pattern in _NUMBERS.items()
        if (found := pattern.fullmatch(bare))
    }


def _marks_shown(sheet: Sheet, columns: Sequence[Column]) -> set[DecimalMark]:
    """The marks of the cells that can be read in one way only."""
    marks: set[DecimalMark] = set()
    for column in columns:
        if column.kind in ("amount", "count"):
            for text in _distinct(sheet, column):
                fitting = {} if text.isdecimal() else _readings(text)
                if column.kind == "count":
                    fitting = {mark: n for mark, n in fitting.items() if n == int(n)}
                if len(fitting) == 1:
                    marks.update(fitting)
    return marks


def _amount(text: str, mark: DecimalMark | None) -> Decimal | None:
    if text in _NOTHING:
        return None
    readings = _readings(text)
    if not readings:
        if re.fullmatch(r"[\d.,]+E[+-]?\d+", text, re.I):
            raise ValueError("has lost digits: format the column as a number, and save again")
        raise ValueError("is not a number")
    if mark in readings:
        return readings[mark]
    if len(values := set(readings.values())) > 1:
        raise ValueError(
            f"could be {min(values).normalize():f} or {max(values):f}: write it with two or four "
            "decimal places, or say which decimal mark the file has"
        )
    return values.pop()


def _count(text: str, mark: DecimalMark | None) -> int | None:
    if text.isdecimal() and len(text) < _LONGEST_NUMBER:
        return int(text)
    # Nobody writes a count with three decimal places, so 1,000 is a thousand.
    readings = _readings(text)
    number = max(readings.values()) if readings and not mark else _amount(text, mark)
    if number is not None and (number < 0 or number != int(number)):
        raise ValueError("must be a whole number, and not negative")
    return None if number is None else int(number)


_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?) ?([/.-]) ?(\d\d?) ?\2 ?(\d{4}|\d\d)\b")
_DEFAULTS = (datetime(2004, 1, 1, tzinfo=UTC), datetime(2008, 3, 3, tzinfo=UTC))
_EXCEL_DAY_ZERO = date(1899, 12, 30)


def _orders_shown(sheet: Sheet, column: Column) -> set[bool]:
    """For each date that can be read in one way only, whether its day comes first."""
    found = filter(None, map(_DAY_AND_MONTH.search, _distinct(sheet, column)))
    pairs = ((int(each[1]), int(each[3])) for each in found)
    return {first > 12 for first, second in pairs if (first > 12) != (second > 12)}


def _date(text: str, orders: set[bool]) -> date:
    from dateutil.parser import parse

    if re.fullmatch(r"[3-6]\d{4}", text):
        return _EXCEL_DAY_ZERO + timedelta(int(text))
    day_first = False
    if numeric := _DAY_AND_MONTH.search(text):
        first, second = int(numeric[1]), int(numeric[3])
        if len(orders) > 1:
            raise ValueError(
                "is in a column where some dates have the day first and some the month: "
                "write them all as 2027-01-31"
            )
        if not orders and first != second and numeric[2] != "." and max(first, second) <= 12:
            raise ValueError(
                "could have the day or the month first: say which, or write dates as 2027-01-31"
            )
        day_first = False not in orders
        if (second if day_first else first) > 12:
            raise ValueError(f"is not a date with the {'day' if day_first else 'month'} first")
    try:
        # Whatever the text leaves out comes from the default, so two defaults give two dates.
        [day] = {
            parse(text[:100], default=default, dayfirst=day_first, ignoretz=True).date()
            for default in _DEFAULTS
        }
    except (ValueError, OverflowError):
        raise ValueError("is not a date: write it as 2027-01-31") from None
    return day
