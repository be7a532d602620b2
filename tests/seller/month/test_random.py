"""Random months of a publisher's whole business, played on the seller and on a model."""

import csv
import io
import json
import random
import time
from collections import Counter
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest

from adcp_http import AdcpError
from adcp_http.seller import Seller, SellerOptions, agreements
from adcp_http.seller.catalogue import rate_card
from adcp_http.seller.creatives import verdicts
from adcp_http.seller.delivery import importing, recording
from adcp_http.seller.invoices import issuing, ledger
from adcp_http.seller.media_buys import export, orders
from tests.seller.billing.publisher import CATALOGUE, ZONE, check_against_every_buy
from tests.seller.buyer import Buyer, banner
from tests.seller.month import model
from tests.seller.month.model import Buy, Creative, Package, Request, days, rounded
from tests.support.clock import Clock

FIRST_DAY = date(2027, 3, 11)  # The clocks change on the 14th.
MINOR = {"USD": 100, "JPY": 1}
LIMITS = {"USD": 4_000, "JPY": 400_000}
PRODUCTS = {
    "display": "Non-guaranteed,no,",
    "sport": "Guaranteed,no,30000",
    "skin": "Guaranteed,yes,",
}
MODELS = {"cpm": "CPM,", "flat": "Flat rate,", "day": "Time,day"}
PRICES = {
    ("display", "cpm"): 450, ("display", "flat"): 10_000, ("display", "day"): 1_999,
    ("sport", "cpm"): 1_233, ("skin", "flat"): 50_000, ("skin", "day"): 7_777,
}  # fmt: skip
REFUSALS = ("PRODUCT_UNAVAILABLE", "ACCOUNT_PAYMENT_REQUIRED", "BUDGET_TOO_LOW")


def at(day, hour=0):
    return datetime(day.year, day.month, day.day, hour, tzinfo=ZONE)


def major(amount, currency):
    return Decimal(amount) / MINOR[currency]


def minor(amount, currency):
    whole = amount * MINOR[currency]
    assert whole == int(whole)
    return int(whole)


class Month:
    def __init__(self, seller, clock, seed):
        self.seller, self.clock, self.dice, self.today = (
            seller,
            clock,
            random.Random(seed),
            FIRST_DAY,
        )
        self.buyers = {name: Buyer(seller, name) for name in ("ann", "bob")}
        self.prices = {(p, f"{o}_{c}"): n for (p, o), n in PRICES.items() for c in MINOR}
        self.agreed, self.creatives, self.shown = {}, {}, []
        self.buys, self.requests, self.issued, self.billed = [], [], [], Counter()
        self.seen = Counter()

    async def play(self, length):
        await self.import_rate_card()
        for name in self.buyers:
            await agreements.agree(self.seller, name, billing_address="2 Agency Road")
            for id in "ab":
                await self.sync(name, id)
        await agreements.agree(self.seller, "bob", credit_limits=LIMITS)
        steps = {
            self.order: 5, self.change: 5, self.decide: 6, self.change_creative: 1, self.review: 5,
            self.pause: 2, self.cancel: 1, self.change_price: 1, self.import_delivery: 3,
            self.invoice: 1, self.settle: 1,
        }  # fmt: skip
        for _ in range(length):
            for step in self.dice.choices(list(steps), list(steps.values()), k=7):
                await step()
                self.note_what_runs()
                assert not model.oversold(self.buys, self.today)
            await self.check_the_export()
            await self.settled_buys()
            self.next_day()
        await self.close_the_books()

    def next_day(self):
        self.today += timedelta(1)
        self.clock.advance(at(self.today, 12).timestamp() - time.time())
        self.note_what_runs()

    def note_what_runs(self):
        for buy in self.buys:
            for package in buy.running(self.today):
                package.ran.add(self.today)

    def pick(self, items):
        return self.dice.choice(items) if (items := list(items)) else None

    def open_buy(self):
        return self.pick(buy for buy in self.buys if self.today < buy.end and not buy.canceled)

    def price_for(self, buyer, product, option):
        return self.agreed.get((buyer, product, option)) or self.prices[product, option]

    async def import_rate_card(self):
        rows = [
            "Product ID,Name,Channels,Formats,Delivery type,Exclusive,Daily impressions,"
            "Pricing option ID,Pricing model,Time unit,Currency,Price"
        ]
        for (product, option), price in self.prices.items():
            kind, currency = option.split("_")
            rows.append(
                f"{product},{product},display,display_300x250,{PRODUCTS[product]},"
                f"{option},{MODELS[kind]},{currency},{major(price, currency)}"
            )
        data = "\n".join(rows).encode()
        shown = await rate_card.preview(self.seller, data)
        await rate_card.apply(self.seller, data, shown.confirmation)

    async def change_price(self):
        product = self.pick(PRODUCTS)
        options = [option for each, option in self.prices if each == product]
        if self.dice.random() < 0.3:
            buyer, option = self.pick(self.buyers), self.pick(options)
            self.agreed[buyer, product, option] = rate = self.prices[product, option] - 37
            rates = {product: {option: major(rate, option[-3:])}}
            await agreements.agree(self.seller, buyer, rates=rates)
        else:
            for option in options:
                self.prices[product, option] += self.dice.randrange(-20, 60)
            await self.import_rate_card()

    async def order(self):
        dice, buyer, currency = self.dice, self.pick(self.buyers), self.pick(MINOR)
        first = self.today + timedelta(dice.choice([0, 0, 1, 3]))
        buy, asked = Buy(buyer, currency, first, first + timedelta(dice.randint(1, 16)), []), []
        for product, kind in dice.sample(list(PRICES), dice.choice([1, 1, 2])):
            option, id = f"{kind}_{currency}", self.pick("ab")
            price = self.price_for(buyer, product, option)
            units = {"cpm": dice.randint(5, 150), "flat": 1, "day": len(buy.flight) + 2}[kind]
            budget = price * units + dice.randrange(300)
            buy.packages.append(Package(product, option, price, budget, self.creatives[buyer, id]))
            chosen = {"product_id": product, "pricing_option_id": option}
            chosen["budget"] = float(major(budget, currency))
            asked.append(chosen | {"creative_assignments": [{"creative_id": id}]})
        buy.is_asap = first == self.today
        start = "asap" if buy.is_asap else at(first).isoformat()
        order = self.buyers[buyer].order(*asked, start_time=start, end_time=at(buy.end).isoformat())
        reply = await self.buyers[buyer].send("create_media_buy", **order)
        if any(each.creative.status == "rejected" for each in buy.packages):
            assert reply["adcp_error"]["code"] == "CREATIVE_REJECTED"
        else:
            await self.answered(Request(buy, "order"), reply)

    async def change(self):
        if not (buy := self.open_buy()):
            return
        if self.dice.random() < 0.6:
            package = self.pick(buy.open_packages)
            budget = package.budget * self.dice.choice([6, 9, 12, 20]) // 10
            request, more = Request(buy, package, budget), [package] * (budget > package.budget)
            amount = float(major(budget, buy.currency))
            asked = {"packages": [{"package_id": package.id, "budget": amount}]}
        else:
            end = buy.end + timedelta(self.dice.choice([-2, -1, 1, 2, 5]))
            if end <= max(self.today, buy.first):
                return
            request, asked = Request(buy, "end", end), {"end_time": at(end).isoformat()}
            more = [p for p in buy.open_packages if p.option.startswith("day") and end > buy.end]
        reply = await self.update(buy, **asked)
        code = reply.get("adcp_error", {}).get("code")
        if any(self.price_for(buy.buyer, p.product, p.option) > p.price for p in more):
            assert code in ("REQUOTE_REQUIRED", "BUDGET_TOO_LOW")
            self.seen[code] += 1
            return
        if not code:
            self.end_requests(buy, request.subject)
        await self.answered(request, reply)

    async def update(self, buy, **changes):
        return await self.buyers[buy.buyer].update({"media_buy_id": buy.id}, **changes)

    def end_requests(self, buy, subject=None):
        for each in self.requests:
            each.has_ended |= each.buy is buy and subject in (None, each.subject)

    async def answered(self, request, reply):
        if error := reply.get("adcp_error"):
            assert error["code"] in REFUSALS, error
            self.seen[error["code"]] += 1
        elif request.must_wait:
            end = min(request.buy.end, request.value if request.subject == "end" else date.max)
            request.lapses_at = min(time.time() + 14 * 86_400, at(end).timestamp())
            request.task_id = reply["task_id"]
            self.requests.append(request)
        else:
            await self.carried_out(request, reply)

    async def carried_out(self, request, reply):
        buy, subject = request.buy, request.subject
        is_more = subject == "order" or (
            subject != "end" and not subject.has_fee and request.value > subject.budget
        )
        if subject == "order":
            buy.id = reply["media_buy_id"]
            for package, booked in zip(buy.packages, reply["packages"], strict=True):
                package.id = booked["package_id"]
            self.buys.append(buy)
        request.carry_out(self.today)
        for each in (each for each in self.requests if each.buy is buy):
            each.lapses_at = min(each.lapses_at, at(buy.end).timestamp())
        budget = sum(each.budget for each in buy.open_packages)
        assert reply["total_budget"] == float(major(budget, buy.currency))
        if buy.buyer == "bob" and is_more:
            assert (await self.seller.credit.owed("bob"))[buy.currency] <= LIMITS[buy.currency]

    async def decide(self):
        if not (request := self.pick(self.requests)):
            return
        if request.has_ended or request.lapses_at <= time.time():
            with pytest.raises(LookupError, match="has already ended"):
                await orders.approve(self.seller, request.task_id)
            self.seen["too late"] += 1
        elif self.dice.random() < 0.15:
            await orders.reject(self.seller, request.task_id, "No")
        else:
            try:
                reply = await orders.approve(self.seller, request.task_id)
            except AdcpError as error:
                is_past = request.subject == "end" and request.buy.end <= self.today
                assert error.code in REFUSALS or is_past, error
                return
            await self.carried_out(request, reply)
            self.seen["approved"] += 1
        self.requests.remove(request)

    async def pause(self):
        if not (buy := self.pick(b for b in self.buys if b.paused_by) or self.open_buy()):
            return
        if buy.canceled or buy.end <= self.today:
            buy.paused_by.clear()
        elif self.dice.random() < 0.5:
            buy.paused_by ^= {"seller"}
            if "seller" in buy.paused_by:
                await orders.pause(self.seller, buy.id, "Overdue")
            else:
                await orders.resume(self.seller, buy.id)
        else:
            reply = await self.update(buy, paused="buyer" not in buy.paused_by)
            if buy.paused_by == {"buyer", "seller"}:
                assert reply["adcp_error"]["code"] == "INVALID_STATE"
            else:
                assert "adcp_error" not in reply, reply
                buy.paused_by ^= {"buyer"}

    async def cancel(self):
        if not (buy := self.open_buy()):
            return
        if len(buy.open_packages) > 1:
            (package := self.pick(buy.packages)).canceled = True
            reply = await self.update(buy, packages=[{"package_id": package.id, "canceled": True}])
            assert "adcp_error" not in reply, reply
            self.end_requests(buy, package)
            return
        if self.dice.random() < 0.5:
            await orders.cancel(self.seller, buy.id, "Closed")
        else:
            assert (await self.update(buy, canceled=True))["media_buy_status"] == "canceled"
        buy.canceled = True
        self.end_requests(buy)

    async def sync(self, buyer, id):
        creative = self.creatives.setdefault((buyer, id), Creative(""))
        creative.url = f"https://a.example/{self.dice.getrandbits(40)}.png"
        creative.status = "pending_review"
        image = banner()["assets"]["image"] | {"url": creative.url}
        await self.buyers[buyer].call(
            "sync_creatives", creatives=[banner(id, assets={"image": image})]
        )

    async def change_creative(self):
        await self.sync(*self.pick(self.creatives))

    async def review(self):
        """From a list that was printed some time ago."""
        if not self.shown:
            for key in [k for k, each in self.creatives.items() if each.status == "rejected"]:
                await self.sync(*key)
            self.shown = sorted(await verdicts.waiting(self.seller), key=lambda c: str(c["assets"]))
            return
        item, status = self.shown.pop(), self.pick(["approved"] * 6 + ["rejected"])
        creative = self.creatives[item["buyer"], item["creative_id"]]
        if item["assets"]["image"]["url"] == creative.url:
            await verdicts.decide(self.seller, item["review_id"], status)
            creative.status = status
        else:
            with pytest.raises(LookupError, match="the buyer has changed it"):
                await verdicts.decide(self.seller, item["review_id"], status)

    async def check_the_export(self):
        """What the ad server is told to run."""
        text = "".join([line async for line in export.as_csv(self.seller, ["active"])])
        told = {
            row["package_id"]: [
                each["assets"]["image"]["url"] for each in json.loads(row["creatives"])
            ]
            for row in csv.DictReader(io.StringIO(text))
            if row["status"] == "active" and row["creatives"]
        }
        running = (each for buy in self.buys for each in buy.running(self.today))
        assert told == {each.id: [each.creative.url] for each in running}

    async def import_delivery(self):
        """An ad server may count on days when it should have served nothing."""
        dice, final, rows = self.dice, self.dice.random() < 0.6, []
        for buy in dice.sample(self.buys, min(len(self.buys), 5)):
            for package in buy.packages:
                past = days(buy.first - timedelta(1), min(self.today, buy.end) + timedelta(1))
                for day in sorted(dice.sample(past, min(len(past), 5))):
                    count = dice.choice([0, dice.randrange(3_000), dice.randrange(30_000)])
                    rows.append(f"{package.id},{day},{count}")
                    if day in package.ran:
                        package.impressions[day] = count
                        if final:
                            package.close(buy.first, day)
        if rows:
            data = "\n".join(["Line item,Date,Impressions", *rows]).encode()
            load = partial(
                importing.import_report, self.seller, data, final=final, correction="Again"
            )
            await load(apply=(await load()).id)

    async def settled_buys(self):
        months = {f"{day:%Y-%m}" for day in (FIRST_DAY, self.today)}
        return await check_against_every_buy(self.seller, *months)

    async def invoice(self):
        await self.issue(f"{self.pick([FIRST_DAY, self.today]):%Y-%m}")

    async def issue(self, month):
        packages = {each.id: (buy, each) for buy in self.buys for each in buy.packages}
        due = Counter({(id, m): n for id, (_, p) in packages.items() for m, n in p.due().items()})
        while issued := await issuing.issue(self.seller, month, None):
            for invoice in issued:
                self.add_to_the_books(invoice, packages)
            for key in {(n.package_id, n.month) for each in issued for n in each.lines}:
                assert self.billed[key] == due[key], key
        if month == f"{self.today:%Y-%m}":
            assert self.billed == due
        for buyer in self.buyers:
            assert min((await self.seller.credit.owed(buyer)).values(), default=0) >= 0

    def add_to_the_books(self, invoice, packages):
        self.issued.append(invoice)
        self.seen[invoice.kind] += 1
        amounts = invoice.net, invoice.tax, invoice.total
        net, tax, total = (minor(each, invoice.currency) for each in amounts)
        assert (invoice.net, total) == (sum(line.amount for line in invoice.lines), net + tax)
        assert invoice.corrects or tax == rounded(net * model.TAX)
        for line in (line for line in invoice.lines if line.package_id):
            buy, package = packages[line.package_id]
            assert (invoice.buyer, invoice.currency) == (buy.buyer, buy.currency)
            assert minor(line.rate, buy.currency) == package.price
            self.billed[package.id, line.month] += minor(line.amount, buy.currency)
            billed = sum(n for (id, _), n in self.billed.items() if id == package.id)
            assert invoice.corrects or billed <= package.budget

    async def settle(self):
        if unpaid := self.pick(await ledger.balances(self.seller.shared, status="unpaid")):
            if self.dice.random() < 0.6:
                await issuing.mark_paid(self.seller, unpaid.number)
            else:
                self.issued.append(
                    await issuing.credit_invoice(self.seller, unpaid.number, "Sorry")
                )

    async def close_the_books(self):
        while any(self.today <= buy.end for buy in self.buys):
            self.next_day()
        for buy in self.buys:
            for package in buy.packages:
                await recording.finalize(self.seller, package.id, str(self.today))
                package.close(buy.first, self.today)
        await self.issue(f"{self.today:%Y-%m}")
        assert await self.settled_buys() == {buy.id for buy in self.buys}
        await self.import_delivery()
        await self.settled_buys()
        await self.issue(f"{self.today:%Y-%m}")
        for unpaid in await ledger.balances(self.seller.shared, status="unpaid", limit=500):
            await issuing.mark_paid(self.seller, unpaid.number)
        for buyer in self.buyers:
            assert not any((await self.seller.credit.owed(buyer)).values())
        for kind, prefix in ("invoice", "INV"), ("credit_note", "CN"):
            numbers = [each.number for each in self.issued if each.kind == kind]
            assert numbers == [f"{prefix}-{n + 1:06}" for n in range(len(numbers))]
        for invoice in self.issued:
            assert await ledger.invoice(self.seller.shared, invoice.number) == invoice


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("seed", "length"),
    [(0, 14), (1, 14), *(pytest.param(n, 32, marks=pytest.mark.slow) for n in range(2, 8))],
)
async def test_a_random_month_agrees_with_the_model(monkeypatch, tmp_path, seed, length):
    clock = Clock(monkeypatch, stopped_at=at(FIRST_DAY, 12).timestamp())
    (file := tmp_path / "catalogue.toml").write_text(CATALOGUE)
    month = Month(Seller(SellerOptions(catalogue=file), store="memory://"), clock, seed)
    try:
        await month.play(length)
    finally:
        await month.seller.close()
    assert month.seen["approved"] and month.seen["invoice"], "The month was too quiet to tell"
