"""What buyers and the publisher do, in random order, with the books checked at each step."""

import asyncio
import uuid
from collections import Counter
from contextlib import suppress
from datetime import datetime, timedelta
from fractions import Fraction
from functools import partial

import pytest

from adcp_http import AdcpError
from adcp_http.middleware.buyers import roster
from adcp_http.seller import Seller, SellerOptions, agreements
from adcp_http.seller.catalogue import rate_card
from adcp_http.seller.delivery import importing, recording
from adcp_http.seller.invoices import issuing, ledger, settling
from adcp_http.seller.media_buys import orders
from adcp_http.seller.proposals import publishing
from adcp_http.seller.stock import calendar
from tests.seller.billing.publisher import CATALOGUE, at
from tests.seller.buyer import banner
from tests.seller.walk import model
from tests.seller.walk.audit import NO_CREDIT, NO_ROOM, Audit, text
from tests.seller.walk.model import MINOR, ZONE, exact
from tests.support.clock import Clock

STARTS = "10-28 09:00", "02-24 09:00", "03-26 09:00"
"""Before a month ends. After the first two, the clocks change."""
GUARANTEED = ("sport", "skin")
OPTIONS = {
    "box": ["cpm", "cpm", "cpm", "auction", "cpc", "flat"], "sport": ["cpm"],
    "skin": ["flat", "day"], "mail": ["cpm", "week"], "feed": ["cpm", "cpm", "flat", "day"],
}  # fmt: skip
MODELS = {
    "cpm": "CPM,,{},", "auction": "CPM,,,{}", "cpc": "CPC,,{},", "flat": "Flat rate,,{},",
    "day": "Time,day,{},", "week": "Time,week,{},",
}  # fmt: skip
PRICES = {"cpm": 1_233, "auction": 450, "cpc": 35, "flat": 50_000, "day": 7_777, "week": 33_331}
REFUSALS = (
    NO_ROOM, NO_CREDIT, "BUDGET_TOO_LOW", "REQUOTE_REQUIRED", "INVALID_REQUEST", "INVALID_STATE",
    "PRODUCT_NOT_FOUND", "NOT_CANCELLABLE", "CONFLICT", "PROPOSAL_EXPIRED", "PROPOSAL_NOT_FOUND",
)  # fmt: skip


class Walk(Audit):
    def __init__(self, workers, clock, seed):
        limits = {"box": 30_000, "sport": 30_000, "skin": 1, "mail": 1, "feed": None}
        super().__init__(workers, clock, seed, limits)
        self.ever_limited, self.price_rise, self.calls = set(self.limited()), 0, []
        self.seen, self.log = Counter(), []

    async def play(self, length):
        await self.import_rate_card()
        for name in ("ann", "bob"):
            await agreements.agree(self.seller, name, billing_address="2 Agency Road")
            await self.buyer(name).call("sync_creatives", creatives=[banner()])
        await self.change_terms()
        racing = {self.order: 8, self.change: 12, self.decide: 7, self.propose: 3, self.amend: 2}
        racing |= {self.end_proposal: 3, self.block: 1, self.invoice: 1}
        race = partial(self.race, racing)
        steps = racing | {
            race: 3 * (len(self.workers) - 1), self.stop: 2, self.change_catalogue: 2,
            self.replay: 1, self.change_terms: 1, self.deliver: 3, self.collect: 2,
            self.run_jobs: 1,
        }  # fmt: skip
        for step in self.dice.choices(list(steps), list(steps.values()), k=length):
            self.wait(minutes=(minutes := self.pick([0] * 12 + [200, 700, 1500])), seconds=1)
            if minutes:
                await self.observe()
            owed = self.owed("bob")
            await step()
            await self.observe()
            if step in racing or step is race:
                for code, most in self.credit_limits.items():
                    assert not most or self.owed("bob")[code] <= max(most, owed[code])
            for product in self.limited():
                await self.check_stock(product)
            await self.pick([self.check_credit, self.check_listings])()
        await self.close_the_books()

    def open_buy(self):
        return self.pick(b.shown for b in self.buys.values() if b.shown["status"] in orders.OPEN)

    def in_days(self, count):
        day = self.today + timedelta(count)
        return text(datetime(day.year, day.month, day.day, self.pick([0, 0, 12, 22]), tzinfo=ZONE))

    async def send(self, name, tool, **request):
        """Gives the code of a refusal, and the reply."""
        request["idempotency_key"] = str(uuid.uuid4())
        reply = await self.buyer(name).send(tool, **request)
        code = reply.get("adcp_error", {}).get("code")
        self.log.append((self.now, name, tool, request, code or reply))
        self.seen[tool, code or ("waits" if "task_id" in reply else "done")] += 1
        assert code in (None, *REFUSALS), reply
        if not code:
            self.calls.append((name, tool, request, reply))
        return code, reply

    # What buyers do

    def new_package(self, currency):
        """As it is asked for, and what its price adds to that."""
        kind = self.pick(OPTIONS[product := self.pick([*OPTIONS, "box", "feed", "feed"])])
        price = Fraction(PRICES[kind] + self.price_rise, MINOR[currency])
        units = {"flat": 1, "day": 12, "week": 2}.get(kind) or self.dice.randint(3, 50)
        asked = {"product_id": product, "pricing_option_id": f"{kind}_{currency}"}
        asked["budget"] = float(price * units)
        if kind == "cpc" or self.dice.random() < 0.2:
            asked["impressions"] = self.dice.randrange(1_000, 90_000)
        if self.dice.random() < 0.9:
            asked["creative_assignments"] = [{"creative_id": "banner"}]
        names = {"auction": "cpm", "flat": "flat_rate", "day": "time", "week": "time"}
        priced = {"price": float(price), "pricing_model": names.get(kind, kind), "time_unit": kind}
        return asked, priced

    async def order(self):
        buyer, currency, lead = self.buyer(), self.pick(MINOR), self.pick([0, 0, 1, 3, 14])
        dates = {"start_time": self.in_days(lead) if lead else self.now}
        dates["end_time"] = self.in_days(lead + self.dice.randint(1, 8))
        wanted = [self.new_package(currency) for _ in range(self.pick([1, 1, 2, 2]))]
        order = buyer.order(*(asked for asked, _ in wanted), **dates)
        code, _ = await self.send(buyer.principal, "create_media_buy", **order)
        if self.is_alone and code in (None, NO_ROOM, NO_CREDIT):
            shown = [asked | priced | dates for asked, priced in wanted]
            self.check_answer(code, buyer.principal, currency, shown)

    async def change(self):
        if not (buy := self.open_buy()):
            return
        package, currency, asked = self.pick(buy["packages"]), buy["currency"], {}

        def scaled(amount):
            return float(model.rounded(exact(amount) * self.pick([5, 9, 12, 20]) / 10, currency))

        of_package = [
            {"budget": scaled(package["budget"])}, {"budget": scaled(package["budget"])},
            {"impressions": self.dice.randrange(1_000, 90_000)}, {"canceled": True},
            {"paused": not package.get("paused")}, {"start_time": self.in_days(2)},
            {"end_time": self.in_days(self.dice.randint(1, 6))},
            {"creative_assignments": [{"creative_id": "banner"}]},
        ]  # fmt: skip
        named = {"packages": [{"package_id": package["package_id"]} | self.pick(of_package)]}
        changes = [
            named, named, named, named, {"paused": not buy["paused"]},
            {"end_time": self.in_days(self.dice.randint(1, 8))},
            {"end_time": self.in_days(self.dice.randint(6, 16))},
            {"start_time": self.in_days(self.dice.randint(1, 4))},
            {"new_packages": [self.new_package(currency)[0]]},
        ]  # fmt: skip
        for each in self.dice.sample(changes, self.pick([1, 1, 2])):
            asked |= each
        if self.dice.random() < 0.1:
            asked = {"total_budget": {"amount": scaled(buy["total_budget"]), "currency": currency}}
        id = buy["media_buy_id"]
        code, _ = await self.send(buy["buyer"], "update_media_buy", media_buy_id=id, **asked)
        [change] = named["packages"]
        is_less = change.get("canceled") or change.get("budget", 1e12) < package["budget"]
        assert not (asked == named and is_less and code in (NO_ROOM, NO_CREDIT))

    async def propose(self):
        buyer, first = self.buyer(), self.today + timedelta(self.pick([0, 1, 4, 12]))
        dates = {"start_date": str(first), "end_date": str(first + timedelta(self.pick(range(8))))}
        products = self.dice.sample(list(OPTIONS), self.pick([1, 2]))
        if self.dice.random() < 0.25:  # With its dates left open.
            for draft in (await buyer.search(f"{products[0]} for $900")).get("proposals", [])[:1]:
                await buyer.search_again(draft, action="finalize")
            return
        reply = await buyer.ask("A budget of $900", *products, dates=dates)
        for draft in reply.get("proposals", ()):
            await self.finalize(buyer.principal, draft)

    async def amend(self):
        """A held plan, or the buy that an accepted one has made."""
        running = {id for id, buy in self.buys.items() if buy.shown["status"] in orders.OPEN}
        if not (
            source := self.pick(p for p in self.proposals if p.is_held or p.media_buy_id in running)
        ):
            return
        asked = {"ask": self.pick(["extend by 3 days", "a budget of $1,200", "a budget of $700"])}
        if source.media_buy_id and self.dice.random() < 0.15:
            asked["change_kind"] = "cancellation"
        result = await self.buyer(source.principal).refine(source.to_json(), **asked)
        for draft in result.get("proposals", ()):
            await self.finalize(source.principal, draft)

    async def finalize(self, name, draft):
        asked = {"proposal_id": draft["proposal_id"], "action": "finalize"}
        await self.send(name, "refine_proposals", refinements=[asked])

    async def end_proposal(self):
        held = [each for each in self.proposals if each.is_held]
        if not (proposal := self.pick(held or self.proposals[:1])):
            return
        id, name, how = proposal.proposal_id, proposal.principal, self.dice.random()
        if how < 0.7 and proposal.io_id:
            dates = {"start_time": self.in_days(1), "end_time": self.in_days(12)}
            total = proposal.commercial_terms["total_budget"]
            order = self.buyer().order()
            order |= dates | {"packages": None, "proposal_id": id, "total_budget": total}
            await self.send(name, "create_media_buy", **order)
        elif how < 0.7:
            named = {"proposal_id": id, "proposal_terms_digest": proposal.digest}
            code, _ = await self.send(name, "accept_proposal", **named)
            assert code or proposal in held
            assert code != NO_ROOM or id not in self.holds or self.holds[id]["is_shaken"]
        elif how < 0.8:
            await self.buyer(name).decline(proposal.to_json())
        else:
            withdraw = partial(publishing.withdraw, reason="No")
            with suppress(ValueError):
                await self.pick([withdraw, publishing.approve])(self.seller, id)

    async def replay(self):
        if call := self.pick(self.calls[-20:]):
            name, tool, request, first = call
            before = await self.state()
            again = await self.buyer(name).send(tool, **request)
            for key in ("media_buy_id", "task_id", "revision"):
                assert "adcp_error" in again or again.get(key) == first.get(key)
            assert await self.state() == before

    async def race(self, steps):
        self.is_alone = False
        for hold in self.holds.values():
            hold["is_shaken"] = True
        step = self.pick(steps)
        await asyncio.gather(step(), step(), self.pick(steps)())
        self.is_alone = True

    # What the publisher does

    async def decide(self):
        if not (request := self.pick(self.waiting)):
            return
        id = request["task_id"]
        self.log.append((self.now, "decide", id))
        try:
            if self.dice.random() < 0.2:
                await orders.reject(self.seller, id, "No")
            else:
                await orders.approve(self.seller, id)
                self.seen["approved"] += 1
        except LookupError:
            assert not self.is_alone
        except AdcpError as error:
            self.seen["approve", error.code] += 1
            assert error.code in REFUSALS
            assert error.code != NO_ROOM or self.holds[id]["is_shaken"], error
            with suppress(LookupError):
                await orders.reject(self.seller, id, "No")

    async def stop(self):
        if not (buy := self.open_buy()):
            return
        id, how = buy["media_buy_id"], self.dice.random()
        self.log.append((self.now, "stop", id, how))
        if buy.get("publisher_pause"):
            await orders.resume(self.seller, id)
        elif how < 0.6:
            await (orders.pause if how < 0.3 else orders.cancel)(self.seller, id, "Overdue")
        else:
            await self.send(buy["buyer"], "update_media_buy", media_buy_id=id, canceled=True)

    async def block(self):
        product = self.pick(self.limited())
        if own := self.pick(id for id, (each, _) in self.blocks.items() if each == product):
            del self.blocks[own]
            with suppress(LookupError):
                await calendar.unblock(self.seller, product, own)
        elif product:
            day = self.today + timedelta(self.pick(range(9)))
            count = None if self.limits[product] == 1 else self.pick([None, 4_000])
            with suppress(ValueError):
                id = await calendar.block(self.seller, product, day, day, daily_impressions=count)
                self.blocks[id] = product, {day: count or model.WHOLE}

    async def change_catalogue(self):
        product, how = self.pick(OPTIONS), self.dice.random()
        if self.off_sale or how < 0.3:
            self.off_sale = set() if self.off_sale else {product}
        elif how < 0.8:
            self.limits[product] = self.pick([None, None, 1, 15_000, 30_000, 60_000])
        else:
            self.price_rise += self.pick([-3, 2])
        self.log.append((self.now, "catalogue", dict(self.limits), self.off_sale))
        self.sold = {}
        for hold in self.holds.values():
            hold["is_shaken"] = True
        await self.import_rate_card()
        for product in set(self.limited()) - self.ever_limited:
            self.ever_limited.add(product)
            for each in (p for p in self.packages.values() if p.shown["product_id"] == product):
                even = model.spread(each.shown, model.flight(each.shown)[0])
                each.stock = {
                    day: n for day, n in even.items() if day in each.ran or not each.is_off
                }

    async def import_rate_card(self):
        rows = [
            "Product ID,Name,Channels,Formats,Delivery type,Exclusive,Daily impressions,"
            "Pricing option ID,Currency,Pricing model,Time unit,Fixed price,Floor price"
        ]
        for product in (each for each in OPTIONS if each not in self.off_sale):
            delivery = "Guaranteed" if product in GUARANTEED else "Non-guaranteed"
            limit = {1: "yes,", None: "no,"}.get(self.limits[product], f"no,{self.limits[product]}")
            rows += (
                f"{product},{product},display,display_300x250,{delivery},{limit},{kind}_{currency},"
                f"{currency},{MODELS[kind].format((PRICES[kind] + self.price_rise) / minor)}"
                for kind in dict.fromkeys(OPTIONS[product])
                for currency, minor in MINOR.items()
            )
        data = "\n".join(rows).encode()
        shown = await rate_card.preview(self.seller, data)
        await rate_card.apply(self.seller, data, shown.confirmation)
        for worker in self.workers:
            await worker.catalogue.refresh()

    async def change_terms(self):
        most = self.pick([None, 100_000, 200_000, 400_000])
        self.credit_limits = {code: most and most // minor for code, minor in MINOR.items()}
        await agreements.agree(self.seller, "bob", credit_limits=self.credit_limits)

    async def deliver(self):
        ran, final = [p for p in self.packages.values() if p.ran], self.dice.random() < 0.6
        rows = ["Line item,Date,Impressions,Clicks,Revenue"]
        for package in self.dice.sample(ran, min(len(ran), 6)):
            shown, last = package.shown, None
            for last in sorted(self.dice.sample(sorted(package.ran), min(len(package.ran), 3))):
                count, clicks = self.dice.randrange(20_000), self.dice.randrange(40)
                rows.append(f"{shown['package_id']},{last},{count},{clicks},{count / 100:.4f}")
                costs = {"cpm": exact(shown["price"]) * count / 1000, "auction": exact(count / 100)}
                costs["cpc"] = exact(shown["price"]) * clicks
                package.figures[last] = costs.get(shown["pricing_option_id"][:-4], 0)
            if final:
                package.close(last)
        self.log.append((self.now, "deliver", rows, final))
        if ran:
            data = "\n".join(rows).encode()
            load = partial(importing.import_report, data=data, final=final, correction="Again")
            await load(self.seller, apply=(await load(self.seller)).id)

    async def invoice(self):
        with suppress(LookupError):  # Another operator was quicker.
            while await issuing.issue(self.seller, f"{self.today:%Y-%m}", None):
                pass
        if self.is_alone:
            await self.read_the_books()
            billed = Counter()
            for (_, id, month), amount in self.billed.items():
                billed[id, month] += amount
            due = {(id, m): n for id, p in self.packages.items() for m, n in p.due().items()}
            assert billed == Counter(due)

    async def collect(self):
        if not (invoice := self.pick(each for each in self.documents if not each.corrects)):
            return
        number, how = invoice.number, self.dice.random()
        self.log.append((self.now, "collect", number, how))
        with suppress(ValueError):
            if how < 0.6:
                await issuing.mark_paid(self.seller, number, paid=number not in self.paid)
                self.paid ^= {number}
            elif how < 0.8:
                await issuing.credit_invoice(
                    self.seller, number, "Sorry", amount=self.pick([1, None])
                )
            else:
                await issuing.credit_invoice(self.seller, number, "Redo", bill_again=True)

    async def run_jobs(self):
        await self.seller.jobs.run("settle_buys")
        if self.dice.random() < 0.3 and (id := self.pick(self.buys)):
            await settling.reopen(self.seller, id)

    async def close_the_books(self):
        self.wait(days=60)
        await self.observe()
        for id, package in self.packages.items():
            await recording.finalize(self.seller, id, str(self.today))
            package.close(self.today)
        await self.invoice()
        await self.run_jobs()
        await self.check_credit()
        for buy in self.buys.values():
            report = await self.buyer(buy.shown["buyer"]).delivery(buy.shown)
            due = sum(sum(each.due().values()) for each in buy.packages.values())
            assert exact(report["totals"]["spend"]) == due
        for unpaid in await ledger.balances(self.seller.shared, status="unpaid", limit=500):
            await issuing.mark_paid(self.seller, unpaid.number)
        while buy := self.open_buy():
            await orders.cancel(self.seller, buy["media_buy_id"], "It never had creatives")
            await self.observe()
        for name in ("ann", "bob"):
            assert not any((await self.seller.credit.owed(name)).values())
        await self.seller.buyers.erase("ann")
        self.buys = {id: buy for id, buy in self.buys.items() if buy.shown["buyer"] != "ann"}
        assert {each["media_buy_id"] for each in (await self.state())[0]} == self.buys.keys()


async def walk(monkeypatch, folder, seed, length, stores):
    clock = Clock(monkeypatch, stopped_at=at(STARTS[seed % len(STARTS)]).timestamp())
    monkeypatch.setattr(roster, "USABLE_SECONDS", 0)
    (file := folder / "catalogue.toml").write_text(CATALOGUE)
    options = SellerOptions(catalogue=file, trusted_buyers=["*"])
    played = Walk([Seller(options, store=url) for url in stores], clock, seed)
    try:
        await played.play(length)
    except AssertionError:
        print(*played.log, sep="\n")
        raise
    finally:
        for worker in played.workers:
            await worker.close()
    return played.seen


async def test_the_books_agree_with_the_orders(monkeypatch, tmp_path):
    seen = await walk(monkeypatch, tmp_path, 0, 50, ["memory://"])
    assert seen["approved"] and seen["update_media_buy", "done"], "It was too quiet to tell"


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", [301, 302])
async def test_they_agree_when_two_workers_race(monkeypatch, tmp_path, sqlite_url, seed):
    await walk(monkeypatch, tmp_path, seed, 150, [sqlite_url] * 2)
