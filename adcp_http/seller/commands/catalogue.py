"""Commands for the catalogue and the rate card."""

import asyncio
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from adcp_http import Json
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue import editing, rate_card
from adcp_http.seller.catalogue.live import STALE_SECONDS
from adcp_http.seller.commands.arguments import AddParser, contents


def add_commands(add: AddParser) -> None:
    add("catalogue", help="show the catalogue in force").set_defaults(run=_status)

    export = add("export-rate-card", help="print the products as CSV")
    export.add_argument("--sample", action="store_true", help="print an example instead")
    export.set_defaults(run=_export)

    load = add("import-rate-card", help="show what a CSV file would change, and then change it")
    load.add_argument("file", type=Path)
    load.add_argument("--confirm", metavar="CODE", help="make the changes that showed this code")
    load.add_argument("--keep-others", action="store_true", help="keep products that it lacks")
    load.add_argument("--decimal-mark", choices=[".", ","], help="if its numbers do not tell")
    load.set_defaults(run=_import)

    revert = add("revert-catalogue", help="let the file decide a part that the store has")
    revert.add_argument("part", help="products, formats, or a field of the publisher")
    revert.set_defaults(run=_revert)


async def _status(seller: Seller, given: Namespace) -> list[Json]:
    return [asdict(await editing.status(seller))]


async def _export(seller: Seller, given: Namespace) -> list[Json]:
    if given.sample:
        sys.stdout.buffer.write(rate_card.SAMPLE.read_bytes())
    else:
        sys.stdout.buffer.write((await rate_card.export(seller)).encode())
    return []


async def _import(seller: Seller, given: Namespace) -> list[Json]:
    data = contents(given.file)
    options = {"decimal_mark": given.decimal_mark, "keep_others": given.keep_others}
    if given.confirm:
        plan = await rate_card.apply(seller, data, given.confirm, **options)
        outcome = {"outcome": "imported"}
        await asyncio.sleep(STALE_SECONDS)  # So that every worker has it when the command ends.
    else:
        plan = await rate_card.preview(seller, data, **options)
        outcome = {
            "outcome": f"not imported yet: run it again with --confirm {plan.confirmation}",
            "confirm": plan.confirmation,
        }
    return [
        *({"added": product} for product in plan.added),
        *({"changed": asdict(change)} for change in plan.changed),
        *({"removed": id} for id in plan.removed),
        *([{"reordered": True}] if plan.reordered else []),
        *({"note": note} for note in plan.notes),
        {"unchanged": plan.unchanged} | ({"outcome": "no change"} if plan.is_empty else outcome),
    ]


async def _revert(seller: Seller, given: Namespace) -> list[Json]:
    given_up = await editing.revert(seller, given.part)
    await asyncio.sleep(STALE_SECONDS)
    return [{"given_up": given_up}]
