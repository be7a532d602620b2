"""Changes a plan as a refinement asks, and says what it could not do."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from adcp_http import AdcpError, Json
from adcp_http.seller import clock
from adcp_http.seller.catalogue import briefs, matching
from adcp_http.seller.currencies import is_sign_of
from adcp_http.seller.proposals import asks
from adcp_http.seller.proposals.asks import Step
from adcp_http.seller.proposals.planning import MOST_PRODUCTS, NoPlan, Plan, Planner, is_cpm_within
from adcp_http.seller.refusals import refuse_unsupported, require_at_most

DIMENSIONS = [
    "total_budget", "cpm", "impressions", "flight", "product_changes", "alternatives", "criteria",
]  # fmt: skip
MOST_ALTERNATIVES = 4
CRITERIA_BYTES = 8 * 1024

_LIGHTEST = 1e-6
_TIMES = {"k": 1e3, "m": 1e6, "million": 1e6}


@dataclass
class Revision:
    """The drafts that a refinement gives, each as its terms and its state."""

    drafts: list[tuple[Json, Json]] = field(default_factory=list)
    not_understood: list[str] = field(default_factory=list)
    problem: str = ""

    @property
    def note(self) -> str:
        if self.problem or not self.not_understood:
            return self.problem
        quoted = ", ".join(f'"{words[:100]}"' for words in self.not_understood[:5])
        return f"Not applied: {quoted}. This seller reads phrases such as {asks.PHRASES}"


def check_criteria(criteria: Json, at: str) -> None:
    require_at_most(CRITERIA_BYTES, criteria, "A proposal's criteria", field=at)
    refuse_unsupported(criteria, ["catalog", "outcome_target"], f"{at}.")
    filters = criteria.get("offer_filters", {})
    refuse_unsupported(filters, ["availability_horizon"], f"{at}.offer_filters.")
    matching.check_targeting(criteria.get("targeting_overlay", {}), f"{at}.")


def check(asked: Json, at: str) -> None:
    """What AdCP has a seller refuse before it makes any proposal."""
    if asked.get("alternatives", {}).get("count", 0) > MOST_ALTERNATIVES:
        message = f"This seller gives {MOST_ALTERNATIVES} alternatives at most"
        raise AdcpError("VALIDATION_ERROR", message, field=f"{at}.alternatives.count")
    bounds = asked.get("constraints", {}).get("total_budget", {})
    if bounds.get("min", 0) > bounds.get("max", float("inf")):
        raise AdcpError(
            "VALIDATION_ERROR", "min is above max", field=f"{at}.constraints.total_budget"
        )
    check_criteria(asked.get("criteria", {}), f"{at}.criteria")
    changes = asked.get("product_changes", {})
    require_at_most(CRITERIA_BYTES, changes, "product_changes", field=f"{at}.product_changes")


def unmet_constraints(asked: Json, terms: Json) -> list[str]:
    constraints, unmet = asked.get("constraints", {}), []
    total, start, end = terms["total_budget"], terms["start_time"], terms["end_time"]
    for name, wanted in constraints.items():
        is_met = wanted.get("currency", total["currency"]) == total["currency"]
        if name == "total_budget":
            is_met &= within(total["amount"], wanted) == total["amount"]
        elif name == "cpm":
            is_met &= all(is_cpm_within(p["pricing"], wanted["max"]) for p in terms["purchases"])
        elif name == "impressions":
            counts = [each.get("impressions") for each in terms["purchases"]]
            is_met = None not in counts and sum(counts) >= wanted["min"]
        else:
            latest, earliest = flight_bounds(wanted)
            is_met = (not latest or (start != "asap" and start <= latest)) and end >= earliest
        unmet += [] if is_met else [name]
    return unmet


def unmet_changes(asked: Json, terms: Json) -> Json:
    has, changes = {p["product_id"] for p in terms["purchases"]}, asked.get("product_changes", {})
    return {id: action for id, action in changes.items() if (id in has) != (action == "include")}


def within(amount: float, bounds: Json) -> float:
    return float(min(max(amount, bounds.get("min", 0)), bounds.get("max", float("inf"))))


def flight_bounds(wanted: Json) -> list[str]:
    names = ("start_no_later_than", "end_no_earlier_than")
    return [clock.in_utc(wanted[name], name) if name in wanted else "" for name in names]


def leanings(plan: Plan) -> list[Plan]:
    """The plan, and then others that each favour one of its products."""
    return [plan] + [
        replace(plan, weights=plan.weights | {id: 3 * weight})
        for id, weight in plan.weights.items()
    ]


class Reviser:
    """Changes one plan in place. Words come first, so that the typed fields have the last say."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        self._planner = planner
        self._plan = plan

    async def apply(self, asked: Json) -> list[str]:
        """Gives the words that it did not follow, or raises `NoPlan`."""
        plan, constraints = self._plan, asked.get("constraints", {})
        # An earlier minimum must not undo this call's budget.
        plan.impressions, plan.ceiling = plan.impressions and 0, None
        if criteria := asked.get("criteria"):
            await self._take_criteria(criteria)
        left = [s.words for s in asks.read(asked.get("ask", "")) if not await self._follow(s)]
        if bounds := constraints.get("total_budget"):
            plan.currency, plan.budget = bounds["currency"], within(plan.budget or 0, bounds)
            plan.ceiling = bounds.get("max")
        if flight := constraints.get("flight"):
            latest, earliest = flight_bounds(flight)
            if latest and (plan.start_time == "asap" or plan.start_time > latest):
                plan.start_time = latest
            plan.end_time, plan.has_dates = max(plan.end_time, earliest), True
        if cpm := constraints.get("cpm"):
            plan.max_cpm = cpm["max"]
        if impressions := constraints.get("impressions"):
            plan.impressions = impressions["min"]
        if cpm or plan.impressions:
            lines, _ = await self._planner.lines(plan, list(plan.weights))
            plan.weights = {id: plan.weights[id] for id in lines} or plan.weights
        changes = asked.get("product_changes", {})
        plan.weights = {id: n for id, n in plan.weights.items() if changes.get(id) != "omit"}
        if included := [id for id, action in changes.items() if action == "include"]:
            await self._add(self._planner.search(plan, "", included))
        return left

    async def _take_criteria(self, criteria: Json) -> None:
        plan, planner = self._plan, self._planner
        plan.criteria = plan.criteria | criteria
        found = planner.search(plan, plan.brief, plan.criteria.get("product_ids"))
        if filters := criteria.get("offer_filters"):
            planner.take_dates(plan)
            if bounds := filters.get("budget_range"):
                plan.currency, plan.budget = bounds["currency"], within(plan.budget or 0, bounds)
        if "product_ids" not in criteria and (kept := planner.search(plan, "", [*plan.weights])):
            plan.weights = {id: weight for id, weight in plan.weights.items() if id in kept}
        else:
            await planner.choose(plan, found)

    async def _add(self, product_ids: list[str], most: int = MOST_PRODUCTS) -> bool:
        weights = self._plan.weights
        usual = sum(weights.values()) / len(weights) if weights else 1
        lines, _ = await self._planner.lines(self._plan, product_ids)
        new = [id for id in lines if id not in weights][: min(most, MOST_PRODUCTS - len(weights))]
        weights |= dict.fromkeys(new, usual)
        return bool(new)

    async def _follow(self, step: Step) -> bool:
        plan, weights = self._plan, self._plan.weights
        named = self._about(step.thing, list(weights))
        match step.action:
            case "budget" if not step.thing or is_sign_of(step.thing, plan.currency):
                plan.budget = plan.ceiling = step.number
            case "impressions" if step.number:
                plan.impressions = step.number * _TIMES.get(step.thing, 1)
            case "extend":
                plan.end_time, plan.has_dates = clock.later(plan.end_time, days=step.days), True
            case "omit" if named:
                plan.weights = {id: weight for id, weight in weights.items() if id not in named}
            case "add":
                found = self._about(step.thing, self._planner.search(plan, step.thing))
                return await self._add(found, 1) or bool(named)
            case "more" | "less" if named:
                self._weigh(named, 2 if step.action == "more" else 0.5)
            case "share" if named and len(named) < len(weights) and step.number:
                theirs = sum(weights[id] for id in named)
                others = sum(weight for id, weight in weights.items() if id not in named)
                self._weigh(named, others * step.number / (100 - step.number) / theirs)
            case "reach":
                return await self._favour_low_rates()
            case _:
                return False
        return True

    def _weigh(self, product_ids: list[str], times: float) -> None:
        weights = self._plan.weights
        weights |= {id: weights[id] * times for id in product_ids}
        heaviest = max(weights.values())
        weights |= {id: max(weight / heaviest, _LIGHTEST) for id, weight in weights.items()}

    async def _favour_low_rates(self) -> bool:
        lines, problems = await self._planner.lines(self._plan, list(self._plan.weights))
        if problems:
            raise NoPlan(next(iter(problems.values())))
        rates = {id: e.rate for id, e in lines.items() if e.price["pricing_model"] == "cpm"}
        if rates := {id: rate for id, rate in rates.items() if rate}:
            weights = dict.fromkeys(lines, 1 / max(rates.values()))
            self._plan.weights = weights | {id: 1 / rate for id, rate in rates.items()}
        return bool(rates)

    def _about(self, thing: str, product_ids: list[str]) -> list[str]:
        """The products that have this word as a topic, as "video" or "podcast"."""
        on_sale, found = self._planner.on_sale, []
        wanted = {("topic", word) for word in briefs.words_in(thing)[-1:]}
        for id in product_ids if wanted else ():
            entry, product = on_sale.catalogue.entries.get(id), on_sale.get(id)
            terms = matching.terms_of(product, entry.keywords if entry else ()) if product else ()
            found += [] if wanted.isdisjoint(terms) and thing != id.casefold() else [id]
        return found
