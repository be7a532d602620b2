"""Changes to the books: issuing drafts, crediting an invoice, and noting that it is paid."""

from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal

from msgspec.structs import replace

from adcp_http import Documents, round_money, to_decimal
from adcp_http.seller import credit
from adcp_http.seller.agent import Seller
from adcp_http.seller.delivery import spend
from adcp_http.seller.delivery.orders import read_order
from adcp_http.seller.invoices import ledger
from adcp_http.seller.invoices.drafts import Draft, Drafting, credit_note, drafts
from adcp_http.seller.invoices.ledger import Balance, Billed, Invoice, Line, Numbers
from adcp_http.seller.media_buys import buys

_CHANGED = "has been issued, or has changed since it was shown: look at the drafts again"


async def issue(
    seller: Seller, month: str, draft_ids: Sequence[str] | None, buyer: str | None = None
) -> list[Invoice]:
    """Issues these drafts, exactly as they were shown, or else every draft that has a line.

    All are checked first. Each then lands with its number, or not at all. With a `buyer`, only its
    buys are read.
    """
    ready = {each.id: each for each in await drafts(seller, month, buyer) if each.invoice.lines}
    for id in set(draft_ids or ()) - ready.keys():
        raise LookupError(f"Draft {id} has nothing to bill, {_CHANGED}")
    chosen = [each for each in ready.values() if draft_ids is None or each.id in draft_ids]
    if obstacles := dict.fromkeys(fix for each in chosen for fix in each.obstacles):
        raise ValueError(f"Nothing was issued. {'. '.join(obstacles)}")
    issued: list[Invoice] = []
    for draft in chosen:
        try:
            issued.append(await _issue(seller, month, draft))
        except LookupError as error:
            done = ", ".join(each.number or "" for each in issued) or "Nothing"
            raise LookupError(f"{error}. Issued before it: {done}") from None
    return issued


async def credit_invoice(
    seller: Seller,
    number: str,
    reason: str,
    *,
    amount: Decimal | float | None = None,
    bill_again: bool = False,
) -> Invoice:
    """Issues a credit note for `amount` before tax, or for all that is left of the invoice.

    With `bill_again`, its lines come on the next draft, as for a wrong address or rate of tax.
    """
    async with seller.transaction() as work:
        numbers = await ledger.hold_numbers(work.shared)
        original = await ledger.invoice(work.shared, number)
        balance = await _balance_of_invoice(work.shared, number)
        net = amount_to_credit(balance, reason, amount, bill_again=bill_again)
        if net == original.net:
            lines = list(map(_reversed, original.lines))
        else:
            amount = round_money(-net, balance.currency)
            lines = [Line(description=f"Credit on {balance.number}", amount=amount)]
        if bill_again:
            await _unbill(work.store_for(original.buyer), work.shared, original)
        else:
            balance.waived += net
        note = credit_note(original, balance, lines, reason.strip())
        note = await _add(work.shared, note, numbers, await seller.catalogue.today())
        await _apply_credit(work.shared, balance, note)
    await _record(seller, note)
    return note


def amount_to_credit(
    balance: Balance, reason: str, amount: Decimal | float | None, *, bill_again: bool
) -> Decimal:
    """What `credit_invoice` would credit before tax. It raises why that would refuse."""
    if not reason.strip():
        raise ValueError("A credit note needs a reason, which the buyer will read")
    if bill_again and amount is not None:
        raise ValueError("Only a whole invoice can be billed again: leave the amount out")
    if not (left := balance.net_left):
        raise ValueError(f"{balance.number} has been credited in full")
    net = left if amount is None else to_decimal(amount)
    if not (net.is_finite() and 0 < net <= left and net == round_money(net, balance.currency)):
        raise ValueError(f"Give an amount up to {left:,} {balance.currency}, before tax")
    if bill_again and balance.waived:
        raise ValueError(f"Some of {balance.number} was waived, and would be billed again")
    return net


async def mark_paid(
    seller: Seller, number: str, *, on: date | None = None, paid: bool = True
) -> Balance:
    """Frees that much of the buyer's credit. `paid=False` takes a mistake back."""
    today = await seller.catalogue.today()
    if on and on > today:
        raise ValueError(f"{on} has not come yet")
    async with seller.transaction() as work:
        await ledger.hold_numbers(work.shared)
        balance = await _balance_of_invoice(work.shared, number)
        if paid and balance.status == "credited":
            raise ValueError(f"{balance.number} has been credited in full: there is nothing to pay")
        before = balance.paid_on
        balance.paid_on = (on or before or today) if paid else None
        await _save(work.shared, balance)
    if balance.paid_on != before:
        action = "invoices.paid" if paid else "invoices.unpaid"
        await seller.actions.record(action, balance.number, buyer=balance.buyer)
    return balance


async def _issue(seller: Seller, month: str, shown: Draft) -> Invoice:
    """Drafts it again in the commit, which then fails if anything that it rests on has changed."""
    ids = dict.fromkeys(line.media_buy_id for line in shown.invoice.lines if line.media_buy_id)
    async with seller.transaction() as work:
        numbers, store = await ledger.hold_numbers(work.shared), work.store_for(shown.invoice.buyer)
        drafting = Drafting(await seller.catalogue.current(), work.shared, month)
        for id in ids:
            if order := await read_order(seller, id, work.shared, work.store_for):
                await drafting.add(order, store)
                await buys.unsettle(work.shared, order.buy)
                if order.from_ad_server:
                    await spend.keep_final_costs(store, order.buy, order.packages)
        if shown.id not in [each.id for each in await drafting.drafts()]:
            raise LookupError(f"Draft {shown.id} {_CHANGED}")
        invoice = await _add(work.shared, shown.invoice, numbers, await seller.catalogue.today())
        for line in invoice.lines:
            if line.package_id:
                await _note_billed(store, invoice, line)
        if invoice.corrects:
            balance = await ledger.balance(work.shared, invoice.corrects)
            balance.waived -= sum(line.amount for line in invoice.lines if not line.package_id)
            await _apply_credit(work.shared, balance, invoice)
    await _record(seller, invoice)
    return invoice


async def _add(shared: Documents, draft: Invoice, numbers: Numbers, today: date) -> Invoice:
    days = 0 if draft.payment_terms == "prepay" else int(draft.payment_terms.removeprefix("net_"))
    due_on = today + timedelta(days) if draft.kind == "invoice" else None
    invoice = replace(draft, number=numbers.take(draft.kind), issued_on=today, due_on=due_on)
    await ledger.add(shared, invoice, numbers)
    return invoice


async def _note_billed(store: Documents, invoice: Invoice, line: Line) -> None:
    id, number = line.media_buy_id or "", invoice.corrects or invoice.number or ""
    entries = {(e.invoice, e.package_id, e.month): e for e in await ledger.billed(store, id)}
    key = number, line.package_id or "", line.month or ""
    entry = entries.setdefault(key, Billed(*key, Decimal(0), 0))
    entry.amount += line.amount
    entry.quantity += line.quantity or 0
    await ledger.save_billed(store, id, list(entries.values()))


async def _unbill(store: Documents, shared: Documents, invoice: Invoice) -> None:
    for id in {line.media_buy_id or "" for line in invoice.lines}:
        if entries := await ledger.billed(store, id):
            await ledger.save_billed(store, id, [e for e in entries if e.invoice != invoice.number])
        if (buy := await buys.read(store, id)) is None:
            raise ValueError(f"{invoice.buyer} has been erased, so nothing can be billed again")
        await buys.unsettle(shared, buy)


async def _apply_credit(shared: Documents, balance: Balance, note: Invoice) -> None:
    balance.net_left += note.net
    balance.tax_left += note.tax
    balance.credit_notes = [*balance.credit_notes, note.number or ""]
    await _save(shared, balance)


async def _save(shared: Documents, balance: Balance) -> None:
    """What has been paid or waived no longer counts against the buyer's credit."""
    balance.status = "paid" if balance.paid_on else "unpaid" if balance.net_left else "credited"
    freed = balance.waived + (balance.net_left if balance.paid_on else 0)
    if more := freed - balance.credit_freed:
        await credit.settle(shared, balance.buyer, balance.currency, more)
    balance.credit_freed = freed
    await ledger.save_balance(shared, balance)


async def _balance_of_invoice(shared: Documents, number: str) -> Balance:
    if (balance := await ledger.balance(shared, number)).corrects:
        raise ValueError(f"{balance.number} is a credit note: its invoice is {balance.corrects}")
    return balance


def _reversed(line: Line) -> Line:
    return replace(line, amount=-line.amount, quantity=line.quantity and -line.quantity)


async def _record(seller: Seller, invoice: Invoice) -> None:
    action = "invoices.credit" if invoice.corrects else "invoices.issue"
    total = f"{invoice.total} {invoice.currency}"
    await seller.actions.record(action, invoice.number or "", buyer=invoice.buyer, total=total)
