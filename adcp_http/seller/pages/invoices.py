"""Invoices: drafting and issuing a month's, and what becomes of each."""

from datetime import date, timedelta
from functools import partial
from typing import get_args

from starlette.responses import HTMLResponse, Response

from adcp_http import each_item, paginate
from adcp_http.console import Need, Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.invoices import drafts, exports, issuing, ledger
from adcp_http.seller.invoices.ledger import Balance, Invoice
from adcp_http.seller.pages import TEMPLATES, fields

pages = Pages(TEMPLATES)

_STATUSES: dict[str, ledger.Status] = {each: each for each in get_args(ledger.Status)}
_MONTHS_OFFERED = 24
_OVERDUE_ON_HOME = 5


@pages.page("/invoices", nav="Invoices", icon="invoice")
async def invoices(visit: Visit[Seller]) -> Response:
    status, buyer = _STATUSES.get(visit.query.get("status", "")), visit.query.get("buyer")
    found = await ledger.balances(visit.server.shared, buyer=buyer, status=status, **visit.paging)
    today = await visit.server.catalogue.today()
    return visit.render("seller/invoices.html", balances=found, today=today, months=_months(today))


@pages.page("/invoices/export")
async def export(visit: Visit[Seller]) -> Response:
    month = visit.query.get("month")
    every = ledger.each_invoice(visit.server.shared)
    chosen = [each async for each in every if not month or each.month == month]
    if not chosen:
        raise LookupError(f"No invoice has been issued{' for that month' if month else ''}")
    return visit.download(f"invoices-{month or 'all'}.csv", exports.as_csv(chosen))


@pages.page("/invoices/drafts")
async def month_drafts(visit: Visit[Seller]) -> Response:
    months = _months(await visit.server.catalogue.today())
    month, buyer = visit.query.get("month") or list(months)[1], visit.query.get("buyer", "").strip()
    found = await drafts.drafts(visit.server, month, buyer or None)
    return visit.render(
        "seller/drafts.html", drafts=paginate(found, **visit.paging), month=month, months=months
    )


@pages.page("/invoices/drafts/{month}/{buyer}/{id}")
async def draft_to_print(visit: Visit[Seller], month: str, buyer: str, id: str) -> Response:
    for draft in await drafts.drafts(visit.server, month, buyer):
        if draft.id == id:
            return _printable(draft.invoice)
    raise LookupError("That draft has been issued, or has changed: look at the drafts again")


@pages.action("/invoices/drafts/{month}")
async def issue(visit: Visit[Seller], month: str) -> Response:
    """The form carries the drafts as they were shown, and an id stands for a draft's content."""
    shown = visit.shown
    visit.confirm(
        "Issue this draft?" if len(shown) == 1 else f"Issue these {len(shown)} drafts?",
        visit.fragment("seller/drafts_chosen.html", chosen=shown),
        button="Yes, issue",
    )
    buyer = shown[0]["buyer"] if len({each["buyer"] for each in shown}) == 1 else None
    issued = await issuing.issue(visit.server, month, [each["id"] for each in shown], buyer)
    numbers = ", ".join(each.number or "" for each in issued)
    to = _url(visit, issued[0]) if len(issued) == 1 else visit.url("/invoices")
    return visit.done(f"Issued {numbers}. Nothing is sent for you: print it, or export it", to)


@pages.page("/invoices/{number}")
async def invoice(visit: Visit[Seller], number: str) -> Response:
    seller = visit.server
    balance = await ledger.balance(seller.shared, number)
    issued = await ledger.invoice(seller.shared, number)
    return visit.render(
        "seller/invoice.html",
        invoice=issued,
        lines=paginate(issued.lines, **visit.paging),
        balance=balance,
        shown=_state(balance),
        today=await visit.server.catalogue.today(),
        past=await seller.actions.list(target=balance.number, limit=10),
    )


@pages.page("/invoices/{number}/print")
async def to_print(visit: Visit[Seller], number: str) -> Response:
    return _printable(await ledger.invoice(visit.server.shared, number))


@pages.page("/invoices/{number}/export")
async def export_one(visit: Visit[Seller], number: str) -> Response:
    issued = await ledger.invoice(visit.server.shared, number)
    return visit.download(f"{issued.number}.csv", exports.as_csv([issued]))


@pages.action("/invoices/{number}/paid")
async def mark_paid(visit: Visit[Seller], number: str) -> Response:
    await _as_shown(visit, number)
    balance = await issuing.mark_paid(visit.server, number, on=fields.day(visit, "paid_on"))
    return visit.done(f"{balance.number} is marked as paid")


@pages.action("/invoices/{number}/unpaid")
async def mark_unpaid(visit: Visit[Seller], number: str) -> Response:
    await _as_shown(visit, number)
    balance = await issuing.mark_paid(visit.server, number, paid=False)
    return visit.done(f"{balance.number} is no longer marked as paid")


@pages.action("/invoices/{number}/credit")
async def credit(visit: Visit[Seller], number: str) -> Response:
    balance = await _as_shown(visit, number)
    reason, amount = visit.field("reason", required=True), fields.amount(visit, "amount")
    again = bool(visit.field("bill_again"))
    net = issuing.amount_to_credit(balance, reason, amount, bill_again=again)
    visit.confirm(
        f"Issue a credit note for {visit.formats.money(net, balance.currency)} and its tax?",
        f"It goes to {balance.billed_to}, for {balance.number}, with the reason: {reason}\n"
        + ("Its lines come on the next draft." if again else "This will not be billed again."),
        button="Yes, issue the credit note",
    )
    note = await issuing.credit_invoice(
        visit.server, number, reason, amount=amount, bill_again=again
    )
    return visit.done(f"Issued {note.number}", _url(visit, note))


@pages.needs
async def overdue(visit: Visit[Seller]) -> list[Need]:
    today, formats = await visit.server.catalogue.today(), visit.formats
    unpaid = partial(
        ledger.balances, visit.server.shared, status="unpaid", newest_first=False, limit=500
    )
    late = [each async for each in each_item(unpaid) if each.is_overdue(today)]
    return [
        Need(
            f"{each.billed_to} owes {formats.money(each.owed, each.currency)}",
            _url(visit, each),
            str(each.due_on),
            kind="Overdue invoice",
            tone="danger",
            detail=f"{each.number} was due on {formats.date(each.due_on)}",
        )
        for each in sorted(late, key=lambda each: str(each.due_on))[:_OVERDUE_ON_HOME]
    ]


async def _as_shown(visit: Visit[Seller], number: str) -> Balance:
    balance = await ledger.balance(visit.server.shared, number)
    visit.require_unchanged(_state(balance))
    return balance


def _state(balance: Balance) -> list[object]:
    return [balance.status, len(balance.credit_notes)]


def _printable(invoice: Invoice) -> Response:
    policy = {"content-security-policy": exports.content_security_policy()}
    return HTMLResponse(exports.as_page(invoice), headers=policy)


def _url(visit: Visit[Seller], document: Invoice | Balance) -> str:
    return visit.url("/invoices/{number}", number=document.number)


def _months(day: date) -> dict[str, str]:
    """This month and those before it, with their names."""
    months = {}
    for _ in range(_MONTHS_OFFERED):
        months[f"{day:%Y-%m}"] = f"{day:%B %Y}"
        day = day.replace(day=1) - timedelta(1)
    return months
