"""Commands for recording delivery."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from adcp_http import Json
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser, amount, contents, count, day
from adcp_http.seller.delivery import importing, pacing, recording

_FIGURES = (*recording.ENTERED_COUNTS, "spend")


def add_commands(add: AddParser) -> None:
    record = add("record-delivery", help="set what a package delivered on one day")
    record.add_argument("package_id")
    record.add_argument("--date", type=day, help="YYYY-MM-DD, in your time zone; today if left out")
    record.add_argument("--impressions", type=count, required=True)
    record.add_argument("--clicks", type=count)
    record.add_argument("--completed-views", type=count)
    record.add_argument("--spend", type=amount, help="needed for an auction")
    _add_finality(record)
    record.set_defaults(run=_record)

    report = add("import-delivery", help="read delivery from an ad server's CSV report")
    report.add_argument("file", type=Path)
    names = ", ".join(each.name for each in importing.COLUMNS)
    report.add_argument(
        "--column", type=column, action="append", default=[], metavar="NAME=HEADING",
        help=f"the heading of one of {names}. It is remembered",
    )  # fmt: skip
    report.add_argument("--day-first", action=BooleanOptionalAction, help="01/02 is 1 February")
    report.add_argument("--decimal-mark", choices=[".", ","])
    _add_finality(report)
    report.add_argument("--apply", metavar="ID", help="make the changes that were shown as ID")
    report.set_defaults(run=_import)

    close = add("finalize-delivery", help="make figures final, so that they can be billed")
    close.add_argument("through", type=day, help="the last day, as YYYY-MM-DD")
    close.add_argument("package_id", nargs="*", help="by default, all with provisional figures")
    close.set_defaults(run=_finalize)

    show = add("delivery", help="show a buy's delivery by day, against its goal")
    show.add_argument("media_buy_id")
    show.set_defaults(run=_show)


def column(text: str) -> tuple[str, str]:
    name, heading = text.split("=", 1)
    return name.strip(), heading.strip()


def _add_finality(parser: ArgumentParser) -> None:
    parser.add_argument("--final", action="store_true", help="this and earlier days can be billed")
    parser.add_argument("--correct", metavar="REASON", help="change figures that are final")


async def _record(seller: Seller, given: Namespace) -> list[Json]:
    figures = {name: n for name in _FIGURES if (n := getattr(given, name)) is not None}
    on = str(given.date) if given.date else None
    row = await recording.record_delivery(
        seller, given.package_id, on, figures, final=given.final, correction=given.correct
    )
    return [row]


async def _import(seller: Seller, given: Namespace) -> list[Json]:
    from tqdm import tqdm

    def progress(items: list[Any], stage: str) -> Any:
        return tqdm(items, stage, leave=False, disable=None)

    outcome = await importing.import_report(
        seller,
        contents(given.file),
        importing.Layout(dict(given.column), given.day_first, given.decimal_mark),
        final=given.final,
        correction=given.correct,
        apply=given.apply,
        progress=progress,
    )
    summary = to_builtins(outcome)
    changes = summary.pop("changes")
    for shown, change in zip(changes, outcome.changes, strict=True):
        del shown["days"]
        shown["days_added"] = sum(day.before is None for day in change.days)
        shown["days_replaced"] = to_builtins([day for day in change.days if day.is_replaced])
    if changes and not outcome.applied:
        print(f"Nothing has changed yet. Run it again with --apply {outcome.id}", file=sys.stderr)
    return [*changes, summary | {"packages_changed": len(changes)}]


async def _finalize(seller: Seller, given: Namespace) -> list[Json]:
    through = str(given.through)
    ids = given.package_id or await recording.provisional(seller, through)
    return [await recording.finalize(seller, id, through) for id in ids]


async def _show(seller: Seller, given: Namespace) -> list[Json]:
    return list(map(to_builtins, await pacing.pace(seller, given.media_buy_id)))
