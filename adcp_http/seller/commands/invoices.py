"""Commands for invoices."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import get_args

from msgspec import to_builtins

from adcp_http import Json, each_item
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser, amount, day
from adcp_http.seller.invoices import drafts, exports, issuing, ledger, settling
from adcp_http.seller.invoices.ledger import Invoice


def add_commands(add: AddParser) -> None:
    draft = add("draft-invoices", help="show what would be billed for a month, and what would not")
    draft.add_argument("month", help="as YYYY-MM")
    draft.add_argument("--buyer")
    draft.set_defaults(run=_draft)

    issue = add("issue-invoices", help="give drafts their numbers, for good")
    issue.add_argument("month", help="as YYYY-MM")
    which = issue.add_mutually_exclusive_group(required=True)
    which.add_argument("--draft", nargs="+", metavar="ID", help="only these, as they were shown")
    which.add_argument("--all", action="store_true")
    issue.set_defaults(run=_issue)

    listing = add("invoices", help="list invoices and credit notes, newest first")
    listing.add_argument("--buyer")
    listing.add_argument("--status", choices=get_args(ledger.Status))
    listing.set_defaults(run=_list)

    export = add("export-invoices", help="save invoices as CSV, and each as a page to print")
    export.add_argument("folder", type=Path)
    export.add_argument("number", nargs="*", help="by default, all")
    export.add_argument("--month", help="only those for this month, as YYYY-MM")
    export.set_defaults(run=_export)

    paid = add("mark-paid", help="note that an invoice is paid, which frees the buyer's credit")
    paid.add_argument("number")
    paid.add_argument("--date", type=day, help="YYYY-MM-DD; today if left out")
    paid.add_argument("--undo", action="store_true", help="it is not paid after all")
    paid.set_defaults(run=_mark_paid)

    note = add("credit-invoice", help="issue a credit note")
    note.add_argument("number")
    note.add_argument("reason", help="what the buyer reads")
    note.add_argument("--amount", type=amount, help="before tax; by default all of it")
    note.add_argument("--bill-again", action="store_true", help="put its lines on the next draft")
    note.set_defaults(run=_credit)

    again = add("reopen-billing", help="have drafts ask the ad server about settled buys again")
    again.add_argument("media_buy_id", nargs="+")
    again.set_defaults(run=_reopen)


async def _draft(seller: Seller, given: Namespace) -> list[Json]:
    return list(map(to_builtins, await drafts.drafts(seller, given.month, given.buyer)))


async def _issue(seller: Seller, given: Namespace) -> list[Json]:
    return list(map(_brief, await issuing.issue(seller, given.month, given.draft)))


async def _reopen(seller: Seller, given: Namespace) -> list[Json]:
    for id in given.media_buy_id:
        await settling.reopen(seller, id)
    return [{"media_buy_id": id, "reopened": True} for id in given.media_buy_id]


async def _list(seller: Seller, given: Namespace) -> list[Json]:
    today = await seller.catalogue.today()
    read = partial(
        ledger.balances, seller.shared, buyer=given.buyer, status=given.status, limit=500
    )
    return [_standing(each) | {"overdue": each.is_overdue(today)} async for each in each_item(read)]


async def _export(seller: Seller, given: Namespace) -> list[Json]:
    chosen = [await ledger.invoice(seller.shared, number) for number in given.number]
    chosen = chosen or [each async for each in ledger.each_invoice(seller.shared)]
    if not (chosen := [each for each in chosen if given.month in (None, each.month)]):
        raise LookupError("No such invoice has been issued")
    files = {f"{each.number}.html": exports.as_page(each) for each in chosen}
    files["invoices.csv"] = exports.as_csv(chosen)
    try:
        given.folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (given.folder / name).write_bytes(text.encode())
    except OSError as error:
        raise ValueError(f"{error.filename} cannot be written: {error.strerror}") from None
    return [{"file": str(given.folder / name)} for name in files]


async def _mark_paid(seller: Seller, given: Namespace) -> list[Json]:
    balance = await issuing.mark_paid(seller, given.number, on=given.date, paid=not given.undo)
    return [_standing(balance)]


async def _credit(seller: Seller, given: Namespace) -> list[Json]:
    note = await issuing.credit_invoice(
        seller, given.number, given.reason, amount=given.amount, bill_again=given.bill_again
    )
    return [_brief(note)]


def _brief(invoice: Invoice) -> Json:
    fields = to_builtins(invoice) | {"billed_to": invoice.billed_to.name}
    names = "number", "buyer", "billed_to", "currency", "net", "tax", "total", "due_on", "corrects"
    return {name: fields[name] for name in names}


def _standing(balance: ledger.Balance) -> Json:
    inner = "net_left", "tax_left", "waived", "credit_freed", "position"
    shown = {name: value for name, value in to_builtins(balance).items() if name not in inner}
    return shown | {"owed": str(balance.owed)}
