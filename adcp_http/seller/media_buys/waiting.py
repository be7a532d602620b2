"""The requests that wait for the publisher: a shared record beside each task."""

from collections.abc import Iterator

from msgspec import Struct, convert, to_builtins

from adcp_http import AdcpError, Documents, Json
from adcp_http.seller import clock
from adcp_http.seller.media_buys.buys import EVERYONE, Buy, scopes_of

WAITING = "waiting_requests"
LONGEST_WAIT_DAYS = 14
MOST_PER_BUY = 20

_OF_BUY = (
    "name", "start_time", "end_time", "paused", "pacing", "invoice_recipient", "daily_budget_cap",
    "total_budget", "reporting_webhook",
)  # fmt: skip
_OF_PACKAGE = {
    name: name
    for name in (
        "budget", "impressions", "start_time", "end_time", "paused", "pacing", "targeting_overlay",
        "daily_budget_cap", "optimization_goals", "bid_price", "creatives", "canceled",
    )
} | {"bidding": "bid_price", "creative_assignments": "creatives"}  # fmt: skip


class Waiting(Struct, kw_only=True, omit_defaults=True):
    task_id: str
    principal: str
    tool: str
    release: str
    since: str
    lapses_at: str
    order: Json | None = None
    """The buy as it would be, if it is a new one."""
    media_buy_id: str | None = None
    subjects: list[str] = []
    """What it would set in that buy."""
    proposal_id: str | None = None
    """The amendment that it accepts."""
    ending: tuple[str, str] | None = None
    """The error's code and message, if it is to end for another reason than time."""

    @property
    def has_lapsed(self) -> bool:
        return self.lapses_at <= clock.now()

    @property
    def lapse(self) -> AdcpError:
        late = f"This request lapsed at {self.lapses_at}, before the publisher had answered it"
        code, message = self.ending or ("PRODUCT_EXPIRED", late)
        return AdcpError(code, message)

    def end_now(self, why: AdcpError) -> None:
        self.lapses_at, self.ending = clock.now(), (why.code, why.message)


def lapses_at(before: Buy | None, after: Buy) -> str:
    """When the request can no longer be carried out, or has waited long enough."""
    ends = [after.end_time, clock.later(clock.now(), days=LONGEST_WAIT_DAYS)]
    ends += [before.end_time] if before and before.end_time > clock.now() else []
    known = {each.package_id: before.flight_of(each) for each in before.packages} if before else {}
    for package in after.open_packages:
        if (flight := after.flight_of(package)) != known.get(package.package_id):
            ends.append(flight[1])
    return min(ends)


def subjects_of(request: Json, buy: Buy) -> list[str]:
    """What a change sets, even if to the value that it has."""
    return sorted(set(_subjects(request, buy)))


def overtaking(request: Json, buy: Buy, earlier: Waiting) -> AdcpError | None:
    """Why an earlier request must not be carried out after this one, if it must not."""
    if request.get("canceled"):
        return canceled_by("buyer")
    later = set(_subjects(request, buy))
    if request.get("new_packages") or any(each.endswith(" budget") for each in later):
        later.add("total_budget")
    if both := later.intersection(earlier.subjects):
        return overtaken(min(both))
    return None


def require_unchanged_since(buy: Buy, moment: str) -> None:
    """For a task of the first release, which did not keep what each later change had set."""
    if any(each.action == "updated" and each.timestamp > moment for each in buy.history):
        raise overtaken("this media buy")


def overtaken(subject: str) -> AdcpError:
    message = f"This request was overtaken by a later one for {subject}, and changed nothing"
    return AdcpError("CONFLICT", message, suggestion="Send again what you still want of it")


def canceled_by(party: str) -> AdcpError:
    return AdcpError("INVALID_STATE", f"The {party} canceled the media buy while this waited")


def _subjects(request: Json, buy: Buy) -> Iterator[str]:
    yield from (name for name in _OF_BUY if name in request)
    if "total_budget" in request:
        yield from (f"{package.package_id} budget" for package in buy.open_packages)
    for asked in request.get("packages", ()):
        names = _OF_PACKAGE if asked.get("canceled") else asked.keys() & _OF_PACKAGE.keys()
        yield from (f"{asked['package_id']} {_OF_PACKAGE[name]}" for name in names)


def as_waiting(stored: Json) -> Waiting:
    return convert(stored, Waiting)


async def read(shared: Documents, task_id: str) -> Waiting | None:
    stored = await shared.get(WAITING, task_id)
    return as_waiting(stored) if stored else None


async def of_buy(shared: Documents, buy: Buy) -> list[Waiting]:
    return [found for task_id in buy.waiting if (found := await read(shared, task_id))]


async def save(shared: Documents, waiting: Waiting) -> None:
    await shared.put(
        WAITING,
        waiting.task_id,
        to_builtins(waiting),
        listing={
            "scopes": scopes_of(waiting.principal),
            "facets": {"kind": "change" if waiting.media_buy_id else "order"},
            "sort": {"since": waiting.since, "lapses_at": waiting.lapses_at},
        },
    )


async def lapse_by_end_of(shared: Documents, buy: Buy) -> None:
    """Its end has been brought forward, and no change can be carried out after that."""
    for each in await of_buy(shared, buy):
        if each.lapses_at > buy.end_time:
            each.lapses_at = buy.end_time
            await save(shared, each)


async def lapsed(shared: Documents, limit: int) -> list[Waiting]:
    until_now = None, clock.now()
    page = await shared.search(WAITING, EVERYONE, sort="lapses_at", between=until_now, limit=limit)
    return list(map(as_waiting, page))
