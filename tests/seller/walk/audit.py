"""Follows the orders that the seller shows, and holds its other books to the model."""

import random
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

from adcp_http.seller.invoices import ledger
from adcp_http.seller.media_buys import orders
from adcp_http.seller.proposals import publishing
from adcp_http.seller.stock import calendar
from tests.seller.proposals.negotiator import Negotiator
from tests.seller.walk import model
from tests.seller.walk.model import exact

NO_ROOM, NO_CREDIT = "PRODUCT_UNAVAILABLE", "ACCOUNT_PAYMENT_REQUIRED"
DAYS_SHOWN = 40


def text(moment):
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


class Audit:
    def __init__(self, workers, clock, seed, limits):
        self.workers, self.clock, self.dice = workers, clock, random.Random(seed)
        self.limits, self.off_sale, self.credit_limits = limits, set(), {}
        self.buys, self.holds, self.blocks = {}, {}, {}
        self.waiting, self.proposals, self.documents, self.paid = [], [], [], set()
        self.billed = Counter()
        """By invoice, package and month."""
        self.sold = {}
        """By product and day, at the last check under the present limits."""
        self.is_alone = True
        """Whether the step has no others running beside it."""

    @property
    def seller(self):
        return self.pick(self.workers)

    @property
    def now(self):
        return text(datetime.fromtimestamp(time.time(), UTC))

    @property
    def today(self):
        return model.day_of(self.now)

    @property
    def packages(self):
        return {id: each for buy in self.buys.values() for id, each in buy.packages.items()}

    def pick(self, items):
        return self.dice.choice(items) if (items := list(items)) else None

    def buyer(self, name=None):
        return Negotiator(self.seller, name or self.pick(["ann", "bob"]))

    def wait(self, **span):
        since = self.now
        self.clock.advance(timedelta(**span).total_seconds())
        for package in self.packages.values():
            package.live(since, self.now)

    async def state(self):
        return (
            list(await orders.search(self.seller, newest_first=False, limit=500)),
            list(await orders.pending(self.seller, limit=500)),
            list(await publishing.search(self.seller, limit=500)),
        )

    async def observe(self):
        shown, self.waiting, self.proposals = await self.state()
        for each in shown:
            self.buys.setdefault(each["media_buy_id"], model.Buy()).follow(each, self.today)
        for package in self.packages.values():
            package.live(self.now, self.now)
        asked = {each["task_id"]: each for each in self.waiting}
        asked |= {each.proposal_id: self.as_buy(each) for each in self.proposals if each.is_held}
        self.holds = {id: self.holds.get(id) or self.hold_of(buy) for id, buy in asked.items()}
        for hold in self.holds.values():
            buy = self.buys.get(hold["of"])
            hold["is_shaken"] |= (self.today, buy and buy.shown["revision"]) != hold["as_of"]
        await self.read_the_books()

    def as_buy(self, proposal):
        buy = self.buys.get(proposal.media_buy_id)
        ids = [id for id, each in buy.packages.items() if not each.is_off] if buy else []
        packages = [
            each | each["pricing"] | {"package_id": self.pick(ids[n : n + 1])}
            | {"price": each["pricing"].get("fixed_price", each["pricing"].get("floor_price"))}
            for n, each in enumerate(proposal.commercial_terms["purchases"])
        ]  # fmt: skip
        return {"media_buy_id": proposal.media_buy_id, "packages": packages}

    def hold_of(self, asked):
        """It `is_shaken` once the day, its buy or the catalogue is not what it was held for."""
        buy, known, stocks = self.buys.get(asked.get("media_buy_id")), self.packages, []
        for each in asked["packages"]:
            old = known.get(id := each.get("package_id"))
            terms = (model.flight(each), model.size(each))
            is_same = old and terms == (model.flight(old.shown), model.size(old.shown))
            if not (each.get("canceled") or is_same):
                stock = model.spread(each, self.today, old)
                stocks.append((each["product_id"], old and id, stock))
        as_of = self.today, buy and buy.shown["revision"]
        of = asked.get("media_buy_id")
        return {"of": of, "stocks": stocks, "as_of": as_of, "is_shaken": not self.is_alone}

    async def read_the_books(self):
        known = {each.number for each in self.documents}
        balances = await ledger.balances(self.seller.shared, limit=500)
        for each in sorted(balances, key=lambda balance: balance.position):
            if each.number not in known:
                self.documents.append(new := await ledger.invoice(self.seller.shared, each.number))
                assert new.net == sum(line.amount for line in new.lines)
                number = new.corrects or new.number
                if new.reason == "Redo":
                    self.billed = Counter({k: n for k, n in self.billed.items() if k[0] != number})
                for line in new.lines if new.reason not in ("Redo", "Sorry") else ():
                    if line.package_id:
                        self.billed[number, line.package_id, line.month] += exact(line.amount)

    def limited(self):
        return [id for id, limit in self.limits.items() if limit and id not in self.off_sale]

    def booked(self, product):
        stocks = [p.stock for p in self.packages.values() if p.shown["product_id"] == product]
        stocks += [stock for each, stock in self.blocks.values() if each == product]
        return model.taken(stocks, self.limits[product])

    def held(self, product):
        """The least and the most that can be held: changes of one buy may ask for the same days."""
        limit, known, least, most = self.limits[product], self.packages, {}, Counter()
        for id, hold in self.holds.items():
            live = [
                e for e in hold["stocks"] if e[0] == product and not (e[1] and known[e[1]].is_off)
            ]
            more = model.taken((stock for _, _, stock in live), limit)
            more -= model.taken((known[old].stock for _, old, _ in live if old), limit)
            least[hold["of"] or id] = least.get(hold["of"] or id, Counter()) | more
            most += more
        return sum(least.values(), Counter()), most

    def owed(self, name):
        """What is not billed yet, and what is left of each invoice that is not paid."""
        owed, billed = Counter(), Counter()
        for (_, id, _), amount in self.billed.items():
            billed[id] += amount
        for buy in (each for each in self.buys.values() if each.shown["buyer"] == name):
            cost = sum(each.cost(self.now) for each in buy.packages.values())
            owed[buy.shown["currency"]] += max(cost - sum(billed[id] for id in buy.packages), 0)
        for each in self.documents:
            if each.buyer == name and (each.corrects or each.number) not in self.paid:
                owed[each.currency] += exact(each.net)
        return owed

    def check_answer(self, code, name, currency, packages):
        """A new order is refused if it does not fit, and only then."""
        may_fit = must_fit = True
        for product in self.limited():
            limit, own = self.limits[product], (p for p in packages if p["product_id"] == product)
            asked = model.taken((model.spread(each, self.today) for each in own), limit)
            booked, (least, most) = self.booked(product), self.held(product)
            may_fit &= all(n + booked[d] + least[d] < limit + 0.01 for d, n in asked.items())
            must_fit &= all(n + booked[d] + most[d] < limit + 0.01 for d, n in asked.items())
        assert not must_fit if code == NO_ROOM else may_fit
        if code != NO_ROOM:
            limit = name == "bob" and self.credit_limits[currency]
            cost = sum(model.fee(each) or exact(each["budget"]) for each in packages)
            assert bool(code) == bool(limit and self.owed(name)[currency] + cost > limit)

    async def check_credit(self):
        for name in ("ann", "bob"):
            owed = await self.seller.credit.owed(name)
            assert Counter({code: exact(n) for code, n in owed.items()}) == self.owed(name)
        for invoice in self.documents:
            notes = (each.total for each in self.documents if each.corrects == invoice.number)
            assert invoice.corrects or invoice.total + sum(notes) >= 0

    async def check_listings(self):
        status, name = self.pick(orders.STATUSES), self.pick(["ann", "bob"])
        ids = [id for id, buy in self.buys.items() if buy.shown["status"] == status]
        page = await orders.search(self.seller, statuses=[status], limit=500)
        assert (sorted(e["media_buy_id"] for e in page), page.total_count) == (
            sorted(ids),
            len(ids),
        )
        listed = await self.buyer(name).listed(
            status_filter=status, pagination={"max_results": 100}
        )
        assert set(listed) == {id for id in ids if self.buys[id].shown["buyer"] == name}
        assert {t.id for t in await self.seller.tasks.list()} == {
            e["task_id"] for e in self.waiting
        }

    async def check_stock(self, product):
        limit, last = self.limits[product], self.today + timedelta(DAYS_SHOWN)
        booked, (least, most) = self.booked(product), self.held(product)
        [shown] = await calendar.calendar(self.seller, self.today, last, product_id=product)
        before = self.sold.get(product, booked)
        for each in shown.days:
            day, left = each.date, each.is_free if limit == 1 else each.impressions_left
            assert booked[day] < max(limit, before[day]) + 0.01, f"{product} oversold on {day}"
            low, high = (int(max(limit - booked[day] - n[day], 0) + 1e-7) for n in (most, least))
            assert low <= left <= high, (product, each)
        self.sold[product] = booked
        if self.dice.random() < 0.2:
            day = self.pick(shown.days[:10])
            dates = {"start_date": str(day.date), "end_date": str(day.date)}
            found = await self.buyer().call("get_products", buying_mode="wholesale", filters=dates)
            offered = [p["forecast"] for p in found["products"] if p["product_id"] == product]
            counts = [each["points"][0]["metrics"].get("impressions") for each in offered]
            left = day.impressions_left and {"mid": day.impressions_left}
            assert counts == [left] * day.is_free
