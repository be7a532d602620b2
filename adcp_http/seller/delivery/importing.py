"""Delivery from the CSV report that an ad server exports: shown first, then applied whole."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from adcp_http import Documents, Json, nearest, round_money
from adcp_http.seller import credit, spreadsheets
from adcp_http.seller.agent import Seller
from adcp_http.seller.allowance import read_all
from adcp_http.seller.delivery import figures
from adcp_http.seller.delivery.orders import Order, read_order
from adcp_http.seller.delivery.recording import (
    ENTERED_COUNTS,
    Entry,
    require_own_figures,
    rows_with,
)
from adcp_http.seller.delivery.spend import spend_of
from adcp_http.seller.fingerprints import fingerprint
from adcp_http.seller.media_buys import buys
from adcp_http.seller.spreadsheets import Column, DecimalMark, Row, Sheet, SheetError

COLUMNS = (
    Column("package", also=("package id", "line item", "line item name", "campaign",
                            "campaign name", "flight", "flight name", "Dimension.LINE_ITEM_NAME"),
           required=True),
    Column("date", "date", ("day", "Dimension.DATE"), required=True),
    Column("impressions", "count", ("ad server impressions", "total impressions", "imps",
                                    "Column.AD_SERVER_IMPRESSIONS"), required=True),
    Column("clicks", "count", ("ad server clicks", "total clicks", "Column.AD_SERVER_CLICKS")),
    Column("completed_views", "count", ("completes", "complete", "video completes")),
    Column("spend", "amount", ("revenue", "cost", "total revenue", "total CPM and CPC revenue")),
)  # fmt: skip

_LAYOUT = ("settings", "delivery_report")
_ID = re.compile(r"(mb_[0-9a-f]{6,})(\.\d+)?")

Progress = Callable[[list[Any], str], Iterable[Any]]
"""Given the items of a stage and its name, as `tqdm` is."""


class Layout(Struct, frozen=True, omit_defaults=True):
    """How to read the report. What is left unset is as it was in the last import."""

    headings: dict[str, str] = {}
    """By the name of the column. An empty one goes back to the usual headings."""
    day_first: bool | None = None
    decimal_mark: DecimalMark | None = None


class DayChange(Struct, frozen=True):
    date: str
    before: Json | None
    after: Json
    was_final: bool

    @property
    def is_replaced(self) -> bool:
        return self.before not in (None, self.after)


class PackageChange(Struct, frozen=True, kw_only=True):
    package_id: str
    buyer: str
    order_name: str | None
    product_id: str | None
    currency: str
    impressions_before: int
    impressions_after: int
    spend_before: Decimal
    spend_after: Decimal
    over_budget: Decimal
    """What was delivered beyond the budget, and is not billed."""
    final_through: str | None
    days: list[DayChange]


class Import(Struct, frozen=True, kw_only=True):
    id: str
    """Stands for exactly these changes."""
    applied: bool
    headings: dict[str, str]
    """The one that each column was read from."""
    rows: int
    changes: list[PackageChange]
    left_out: list[str]


def _no_progress(items: list[Any], stage: str) -> list[Any]:
    return items


async def import_report(
    seller: Seller,
    data: bytes,
    layout: Layout | None = None,
    *,
    final: bool = False,
    correction: str | None = None,
    apply: str | None = None,
    progress: Progress = _no_progress,
) -> Import:
    """Says what the report would change. Given that answer's id in `apply`, it changes it."""
    require_own_figures(seller)
    layout = await _completed(seller.shared, layout or Layout())
    sheet = await asyncio.to_thread(_read, data, layout, progress)
    by_buy, left_out = _rows_by_buy(sheet)
    async with seller.transaction() as work:
        read = partial(read_order, seller, shared=work.shared, store_for=work.store_for)
        orders = await read_all(read, by_buy)
        entered: list[tuple[Order, list[Entry]]] = []
        changes: list[PackageChange] = []
        for id in progress(sorted(by_buy), "Checking orders"):
            if (order := orders[id]) is None:
                raise by_buy[id][0][1].problem("package", f"there is no media buy {id}")
            entries = _enter(order, by_buy[id], left_out, final=final, correct=bool(correction))
            changes += (_change(order, entry) for entry in entries)
            entered.append((order, entries))
            await asyncio.sleep(0)
        id = fingerprint(changes)[:12]
        if apply is not None:
            if changes and apply != id:
                raise ValueError(
                    "Nothing was imported: the file, the options or the recorded figures are not "
                    "as they were when the changes were shown. Look at the changes again"
                )
            await work.shared.put(*_LAYOUT, msgspec.to_builtins(layout))
            for order, entries in entered:
                if entries:
                    rows = rows_with([r for each in order.packages for r in each.rows], entries)
                    await figures.replace(work.store_for(order.principal), order.buy, rows)
                    await buys.unsettle(work.shared, order.buy)
                if any(each.is_correction for each in entries):
                    await credit.count_again(work.shared, order.principal)
    if apply is not None and changes:
        days = sum(len(each.days) for each in changes)
        details = {"packages": len(changes), "days": days, "final": final, "reason": correction}
        await seller.actions.record("delivery.import", id, **details)
    return Import(
        id=id,
        applied=apply is not None,
        headings={name: sheet.headings[place] for name, place in sheet.places.items()},
        rows=len(sheet.rows),
        changes=changes,
        left_out=left_out,
    )


async def remembered_layout(shared: Documents) -> Layout:
    return msgspec.convert(await shared.get(*_LAYOUT) or {}, Layout)


async def _completed(shared: Documents, given: Layout) -> Layout:
    names, last = [column.name for column in COLUMNS], await remembered_layout(shared)
    for name in given.headings.keys() - names:
        raise ValueError(f"There is no column {name}: did you mean {nearest(name, names, 0)}?")
    return Layout(
        {name: heading for name, heading in (last.headings | given.headings).items() if heading},
        last.day_first if given.day_first is None else given.day_first,
        given.decimal_mark or last.decimal_mark,
    )


def _read(data: bytes, layout: Layout, progress: Progress) -> Sheet:
    columns = [replace(each, heading=layout.headings.get(each.name)) for each in COLUMNS]
    try:
        return spreadsheets.read(
            data,
            columns,
            decimal_mark=layout.decimal_mark,
            day_first=layout.day_first,
            progress=lambda rows: progress(rows, "Reading rows"),
        )
    except SheetError as error:
        if str(error).startswith("No column"):
            raise SheetError(f"{error}. Say which heading that column has") from None
        raise


def _rows_by_buy(sheet: Sheet) -> tuple[dict[str, list[tuple[str, Row]]], list[str]]:
    """Each buy's rows, with the id that they name; and a word on the rows that name none."""
    by_buy: dict[str, list[tuple[str, Row]]] = defaultdict(list)
    others: Counter[str] = Counter()
    seen: dict[tuple[str, ...], int] = {}
    for row in sheet.rows:
        if not (found := list(_ID.finditer(row["package"].lower()))):
            others[row["package"]] += 1
            continue
        if len(found) > 1 and len({each[0] for each in found}) > 1:
            raise row.problem("package", "it has two ids: keep one")
        cells = tuple(row.cells)
        if row["impressions"] and (first := seen.setdefault(cells, row.number)) != row.number:
            raise SheetError(f"Row {row.number} repeats row {first}: delete it, or add them up")
        by_buy[found[0][1]].append((found[0][0], row))
    if not by_buy:
        raise SheetError(
            f"No row has a package's id under {sheet.headings[sheet.places['package']]}: put the "
            "id in each line item's name, or say which column has it"
        )
    left_out = [
        f'"{name}" has no package id ({n:,} row{"s" * (n > 1)})' for name, n in others.items()
    ]
    return by_buy, left_out


def _enter(
    order: Order, rows: list[tuple[str, Row]], left_out: list[str], *, final: bool, correct: bool
) -> list[Entry]:
    """The packages that the rows change. Rows for one package and day are added up."""
    packages = {each.package.package_id: each for each in order.packages}
    only = {order.buy.media_buy_id: next(iter(packages))} if len(packages) == 1 else {}
    days: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for id, row in rows:
        if (id := only.get(id, id)) not in packages:
            raise row.problem("package", f"name one of the packages {', '.join(packages)}")
        days[id][row["date"].isoformat()].append(row)
    entries = []
    for id in sorted(days):
        entry, idle = Entry(packages[id]), []
        for day, of_day in sorted(days[id].items()):
            metrics = _metrics(entry, of_day)
            if why := entry.why_not_run(day):
                idle += [f"Row {of_day[0].number}: {why}"] * any(metrics.values())
                continue
            try:
                entry.set(day, metrics, final=final, correct=correct)
            except ValueError as error:
                raise SheetError(f"Row {of_day[0].number}: {error}") from None
        if idle:
            left_out.append(idle[0] + f". Days like it: {len(idle) - 1:,} more" * (len(idle) > 1))
        if entry.changed:
            entries.append(entry)
    return entries


def _metrics(entry: Entry, rows: list[Row]) -> Json:
    """An agreed price is what is billed, whatever the ad server makes of the revenue."""
    if len(rows) > 1:
        spreadsheets.require_no_subtotal(rows)
    is_auction = "fixed_price" not in entry.before.package.terms.price
    metrics: Json = {}
    for row in rows:
        for name in ENTERED_COUNTS:
            if row[name] is not None:
                metrics[name] = metrics.get(name, 0) + row[name]
        if is_auction and row["spend"] is not None:
            row.require_currency("spend", entry.before.buy.currency)
            metrics["spend"] = metrics.get("spend", 0) + row["spend"]
        elif is_auction and row["impressions"] and not entry.why_not_run(row["date"].isoformat()):
            raise row.problem("spend", "an auction's spend must be given")
    return metrics


def _change(order: Order, entry: Entry) -> PackageChange:
    before, after, currency = entry.before, entry.after, order.buy.currency
    cost, was_final_through = spend_of(after.charged), before.final_through
    was = {day: row.given for day, row in entry.recorded.items()}
    return PackageChange(
        package_id=before.package.package_id,
        buyer=order.principal,
        order_name=order.buy.given.get("name"),
        product_id=before.package.product_id,
        currency=currency,
        impressions_before=figures.total(before.rows)["impressions"],
        impressions_after=figures.total(after.rows)["impressions"],
        spend_before=round_money(spend_of(before.charged), currency),
        spend_after=round_money(cost, currency),
        over_budget=round_money(after.over_budget, currency),
        final_through=after.final_through or None,
        days=[
            DayChange(day, was.get(day), row.given, day <= was_final_through)
            for day, row in entry.changed.items()
        ],
    )
