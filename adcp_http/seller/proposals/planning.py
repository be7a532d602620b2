"""Makes a plan: picks a price of each product, and splits a budget within what each can take."""

import math
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct

from adcp_http import AdcpError, Json, Proposal, round_money, to_decimal
from adcp_http.seller import clock
from adcp_http.seller.catalogue import briefs, matching
from adcp_http.seller.catalogue.inventory import LISTS, ListFilter, Reach
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.catalogue.search import Search
from adcp_http.seller.currencies import is_sign_of
from adcp_http.seller.media_buys import fees, packages, replies
from adcp_http.seller.media_buys.buys import Buy
from adcp_http.seller.media_buys.changes import Changes
from adcp_http.seller.stock.availability import days_asked
from adcp_http.seller.stock.ledger import Ledger
from adcp_http.seller.stock.reservations import Stock, capacity_in
from adcp_http.seller.stock.spans import DAY

CANDIDATES = 20
MOST_PRODUCTS = 20
RELEASE = "3.2"
"""That of the orders which a plan is made of, whatever the buyer speaks."""

_PRODUCTS_AT_FIRST = 4
_LEAD_TIME, _LENGTH = 3 * DAY, 30 * DAY
_PER_THOUSAND = ("cpm", "vcpm")
_ORDERED = ("product_id", "pricing_option_id", "budget", "impressions", "targeting_overlay")
_TRIAL = 100_000
"""Impressions of each product, when no budget is named."""
_SMALLEST_SHARE = 10_000
"""Impressions. A budget is not split finer, since each package takes creatives and trafficking."""
_NO_LIMIT = to_decimal(packages.LARGEST_BUDGET)


class Plan(Struct, kw_only=True, omit_defaults=True):
    """What the buyer has asked for so far."""

    brand: Json
    brief: str
    criteria: Json
    currency: str = ""
    budget: float | None = None
    start_time: str = ""
    end_time: str = ""
    has_dates: bool = False
    """Whether the dates are the buyer's."""
    max_cpm: float | None = None
    impressions: float | None = None
    """The least that it must buy. With any number, purchases at a fixed CPM state theirs."""
    ceiling: float | None = None
    """The most that it may spend to buy them."""
    weights: dict[str, float] = {}
    """Its products, and their claims on the budget."""

    @property
    def filters(self) -> Json:
        filters: Json = self.criteria.get("offer_filters", {})
        return filters


class Line(NamedTuple):
    """A product's price, and the budgets that it can take in the plan's flight."""

    price: Json
    least: Decimal
    most: Decimal

    @property
    def rate(self) -> float:
        return float(self.price.get("fixed_price") or self.price.get("floor_price", 0))

    def budget_for(self, impressions: int) -> Decimal:
        """As far as it can take that. A hundred impressions count as one of anything else."""
        units = impressions / (1000 if self.price["pricing_model"] in _PER_THOUSAND else 100)
        return min(max(Decimal(math.ceil(self.rate * units)), self.least), self.most)


class NoPlan(Exception):
    """Its text says why, for the buyer."""


class Planner:
    """`own_hold` is a proposal whose stock this plan may take over. `lists` are its criteria's."""

    def __init__(
        self,
        on_sale: CatalogueView,
        stock: Stock,
        *,
        sandbox: bool,
        own_hold: str = "",
        lists: ListFilter | None = None,
    ) -> None:
        self._lists = lists
        self.on_sale = on_sale
        self._stock = stock
        self._sandbox = sandbox
        self._own_hold = own_hold

    def search(self, plan: Plan, brief: str, only: list[str] | None = None) -> list[str]:
        found = Search(plan.filters, plan.criteria, brief, only, lists=self._lists).run(
            self.on_sale
        )
        return [product["product_id"] for product in found[:CANDIDATES]]

    def take_dates(self, plan: Plan) -> None:
        """The filters' days. With none, a month that leaves time to agree the plan."""
        catalogue = self.on_sale.catalogue
        asked: Json = {n: plan.filters[n] for n in ("start_date", "end_date") if n in plan.filters}
        if asked:
            first, last = days_asked(asked, catalogue)
            plan.has_dates = True
        elif plan.end_time:
            return
        else:
            first = catalogue.today + _LEAD_TIME
            last = first + _LENGTH - DAY
        zone = catalogue.publisher.zone
        plan.start_time, plan.end_time = (clock.start_of(day, zone) for day in (first, last + DAY))

    def take_budget(self, plan: Plan, product_ids: list[str], account: Json) -> None:
        """The brief's sum, within the filters' range, in a currency that suits them all."""
        named, limits = briefs.budget_of(plan.brief), plan.filters.get("budget_range", {})
        sums = [limits.get("max"), named and named.amount]
        plan.budget = min((each for each in sums if each is not None), default=limits.get("min"))
        if plan.budget is not None:
            plan.budget = max(plan.budget, limits.get("min", 0))
        priced = [
            price["currency"]
            for id in product_ids
            for price in matching.passing_prices(self._product(id), plan.filters)
            if price["currency"] == account.get("currency", price["currency"])
            and (not named or not named.sign or is_sign_of(named.sign, price["currency"]))
        ]
        if not priced:
            raise NoPlan("No product fits the brief and its criteria, in the budget's currency")
        usual = self.on_sale.catalogue.publisher.currency
        plan.currency = usual if usual in priced else priced[0]

    async def choose(self, plan: Plan, product_ids: list[str]) -> None:
        """Takes the best matches that are free, and that the budget can pay for together."""
        lines, problems = await self.lines(plan, product_ids)
        left, plan.weights = to_decimal(plan.budget) if plan.budget is not None else _NO_LIMIT, {}
        most = MOST_PRODUCTS if "product_ids" in plan.criteria else _PRODUCTS_AT_FIRST
        for id, line in lines.items():
            share = line.budget_for(_SMALLEST_SHARE)
            if (share if plan.weights else line.least) <= left and len(plan.weights) < most:
                plan.weights[id], left = 1, left - share
        if lines and not plan.weights:
            least = min(line.least for line in lines.values())
            raise NoPlan(f"The least budget for these products is {least:,} {plan.currency}")
        if not lines:
            raise NoPlan(next(iter(problems.values()), "No product fits the criteria"))

    async def lines(
        self, plan: Plan, product_ids: list[str]
    ) -> tuple[dict[str, Line], dict[str, str]]:
        """The products that can be had, and why each other one cannot."""
        if plan.end_time <= max(clock.now(), "" if plan.start_time == "asap" else plan.start_time):
            raise NoPlan("Those dates have passed")
        if plan.start_time <= clock.now():
            plan.start_time = "asap"
        ledgers = {} if self._sandbox else await self._stock.ledgers(product_ids)
        lines, problems = {}, {}
        for id in product_ids:
            try:
                lines[id] = self._best_line(plan, id, ledgers.get(id))
            except NoPlan as why:
                problems[id] = str(why)
        return lines, problems

    async def terms(self, plan: Plan) -> Json:
        """AdCP's `commercial_terms`, which have passed the checks of a real order."""
        lines, problems = await self.lines(plan, list(plan.weights))
        if problems or not lines:
            raise NoPlan(next(iter(problems.values()), "That leaves no product"))
        budgets = _split(plan, lines)
        if plan.impressions:
            budgets = _reaching(plan, lines, budgets)
        asked = [_package(plan, id, line.price, float(budgets[id])) for id, line in lines.items()]
        for package, (id, line) in zip(asked, lines.items(), strict=True):
            if plan.impressions is not None and is_counted(line.price):
                package["impressions"] = impressions_for(budgets[id], line.price)
        try:
            buy = self.preview(_flight(plan) | {"packages": asked})
        except AdcpError as error:
            raise NoPlan(error.message) from None
        return replies.commercial_terms(buy, plan.brand) | {"start_time": plan.start_time}

    def preview(self, order: Json) -> Buy:
        buy = Buy.new(order, None, sandbox=self._sandbox)
        Changes(buy, self.on_sale, RELEASE, waited=False).create(order)
        return buy

    def _product(self, product_id: str) -> Json:
        if (product := self.on_sale.get(product_id)) is None:
            raise NoPlan(f"{product_id[:100]} is not on sale")
        return product

    def _best_line(self, plan: Plan, product_id: str, ledger: Ledger | None) -> Line:
        """A fixed price before an auction, and one that the budget covers before another."""
        product = self._product(product_id)
        if self._lists and not self._lists.admits(Reach.of(product)):
            raise NoPlan(f"Your lists now rule {product_id} out: omit it")
        prices = matching.passing_prices(product, plan.filters)
        if plan.impressions is not None and any(map(is_counted, prices)):
            prices = list(filter(is_counted, prices))
        elif plan.impressions:
            raise NoPlan(f"{product_id} has no fixed CPM, so its impressions cannot be promised")
        lines, why = [], NoPlan(f"{product_id} has no price in {plan.currency} that fits")
        for price in prices:
            is_too_dear = plan.max_cpm is not None and not is_cpm_within(price, plan.max_cpm)
            if price["currency"] == plan.currency and not is_too_dear:
                try:
                    lines.append(self._line(plan, product_id, price, ledger))
                except AdcpError as error:
                    why = NoPlan(error.message)
        if not lines:
            raise why
        budget = plan.budget or math.inf
        return min(lines, key=lambda each: (each.least > budget, "fixed_price" not in each.price))

    def _line(self, plan: Plan, product_id: str, price: Json, ledger: Ledger | None) -> Line:
        buy = Buy.new(_flight(plan), None, sandbox=self._sandbox)
        asked = _package(plan, product_id, price, packages.LARGEST_BUDGET)
        package = packages.new_package(asked, buy, self.on_sale, "criteria", RELEASE)
        fees.check(buy, package, "criteria")
        fee = fees.fee(buy, package)
        least = to_decimal(max(math.ceil(price.get("min_spend_per_package", 0)), fee or 1))
        line = Line(price, least, least if fee else _NO_LIMIT)
        if ledger:
            line = line._replace(most=min(line.most, self._room(buy, product_id, line, ledger)))
        if line.most < line.least:
            raise AdcpError("PRODUCT_UNAVAILABLE", f"{product_id} is not free on those dates")
        return line

    def _room(self, buy: Buy, product_id: str, line: Line, ledger: Ledger) -> Decimal:
        """What can be spent on a limited product. Delivery is even, so its fullest day decides."""
        catalogue, model = self.on_sale.catalogue, line.price["pricing_model"]
        if (capacity := capacity_in(catalogue, product_id)) is None:
            return _NO_LIMIT
        zone = catalogue.publisher.zone
        first, last = clock.day_of(buy.start_time, zone), clock.last_day(buy.end_time, zone)
        left, days = ledger.left(capacity, first, last, but=self._own_hold), (last - first).days + 1
        daily = min(span.amount for span in left) if sum(s.days for s in left) == days else 0
        if model == "cpm" and capacity.impressions and line.rate:
            return Decimal(math.floor(to_decimal(line.rate) * math.floor(daily) * days / 1000))
        can_take_all = capacity.exclusive or model in ("flat_rate", "time")
        return _NO_LIMIT if can_take_all and daily >= capacity.whole else Decimal(0)


def is_cpm_within(price: Json, most: float) -> bool:
    return price["pricing_model"] in _PER_THOUSAND and price.get("fixed_price", math.inf) <= most


def is_counted(price: Json) -> bool:
    """Only at a fixed CPM does a budget buy a known number of impressions."""
    return price["pricing_model"] == "cpm" and bool(price.get("fixed_price"))


def impressions_for(budget: Decimal | float, price: Json) -> int:
    return math.floor(to_decimal(budget) * 1000 / to_decimal(price["fixed_price"]))


def brand_key(brand: Json) -> Json:
    return {name: brand[name] for name in ("domain", "brand_id", "countries") if name in brand}


def order_of(proposal: Proposal) -> Json:
    """What `create_media_buy` would be sent for it, with the lists' tokens that its terms omit."""
    terms, criteria = proposal.commercial_terms, proposal.state["plan"]["criteria"]
    asked = [{n: each[n] for n in _ORDERED if n in each} for each in terms["purchases"]]
    overlay = criteria.get("targeting_overlay", {})
    if lists := {name: overlay[name] for name in LISTS if name in overlay}:
        asked = [each | {"targeting_overlay": each["targeting_overlay"] | lists} for each in asked]
    named = ("brand", "start_time", "end_time", "total_budget")
    return {name: terms[name] for name in named} | {"packages": asked}


def _flight(plan: Plan) -> Json:
    return {"start_time": plan.start_time, "end_time": plan.end_time}


def _package(plan: Plan, product_id: str, price: Json, budget: float) -> Json:
    asked = {"product_id": product_id, "pricing_option_id": price["pricing_option_id"]}
    overlay = plan.criteria.get("targeting_overlay")
    return asked | {"budget": budget} | ({"targeting_overlay": overlay} if overlay else {})


def _split(plan: Plan, lines: dict[str, Line]) -> dict[str, Decimal]:
    """By weight, as far as each product's least and most allow. The shares add up exactly."""
    if len(lines) > 1:
        lines = {id: e._replace(least=e.budget_for(_SMALLEST_SHARE)) for id, e in lines.items()}
    trial = sum(each.budget_for(_TRIAL) for each in lines.values())
    wanted = trial if plan.budget is None else plan.budget
    total = round_money(min(wanted, sum(each.most for each in lines.values())), plan.currency)
    if total < (least := sum(each.least for each in lines.values())):
        raise NoPlan(f"Together these products take {least:,} {plan.currency} at least: omit one")
    shares: dict[str, Decimal] = {}
    while rest := [id for id in lines if id not in shares]:
        left, claims = total - sum(shares.values()), sum(plan.weights[id] for id in rest)
        fair = {id: left * to_decimal(plan.weights[id] / claims) for id in rest}
        allowed = {id: min(max(fair[id], lines[id].least), lines[id].most) for id in rest}
        # Those that are off in the direction of the whole stay at their limits whatever follows.
        gap = sum(allowed[id] - fair[id] for id in rest)
        settled = [id for id in rest if (allowed[id] - fair[id]) * gap > 0] or rest
        shares |= {id: round_money(allowed[id], plan.currency) for id in settled}
    for id, line in lines.items():
        shares[id] = min(max(shares[id] + total - sum(shares.values()), line.least), line.most)
    return shares


def _reaching(plan: Plan, lines: dict[str, Line], shares: dict[str, Decimal]) -> dict[str, Decimal]:
    """Buys the plan's impressions: money moves to lower CPMs, and only then is any added."""
    assert plan.impressions
    wanted, shares = math.ceil(plan.impressions), dict(shares)
    rates = {id: to_decimal(line.rate) for id, line in lines.items()}
    by_rate = sorted(lines, key=rates.__getitem__)

    def short() -> int:
        return wanted - sum(impressions_for(shares[id], lines[id].price) for id in lines)

    for cheap in by_rate:
        for dear in reversed(by_rate):
            if rates[dear] > rates[cheap] and short() > 0:
                # One more, since the dear one's count is rounded down.
                needed = math.ceil((short() + 1) / (1000 / rates[cheap] - 1000 / rates[dear]))
                spare = max(shares[dear] - lines[dear].budget_for(_SMALLEST_SHARE), Decimal(0))
                moved = min(Decimal(needed), spare, lines[cheap].most - shares[cheap])
                shares[dear], shares[cheap] = shares[dear] - moved, shares[cheap] + moved
    for id in by_rate:
        if short() > 0:
            shares[id] = min(shares[id] + math.ceil(short() * rates[id] / 1000), lines[id].most)
    total = float(sum(shares.values()))
    if short() > 0:
        raise NoPlan(f"These products have {wanted - short():,} impressions on those dates")
    if total > (plan.ceiling or plan.filters.get("budget_range", {}).get("max", math.inf)):
        raise NoPlan(f"Those impressions take {total:,.2f} {plan.currency}, above your budget")
    plan.budget = max(plan.budget or 0, total)
    plan.weights = {id: float(share) / total for id, share in shares.items()}
    return shares
