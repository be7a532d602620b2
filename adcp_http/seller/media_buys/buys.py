"""A media buy's record: how it is stored, and how it moves on as creatives and dates arrive."""

from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from itertools import chain
from typing import Self
from zoneinfo import ZoneInfo

from msgspec import Struct, field
from msgspec.structs import replace

from adcp_http import (
    MEDIA_BUY,
    AdcpError,
    Context,
    Documents,
    Json,
    new_id,
    require_changeable,
    to_decimal,
)
from adcp_http.seller import allowance, clock
from adcp_http.seller.allowance import Allowance
from adcp_http.seller.records import Record, flattened
from adcp_http.seller.visibility import is_visible

BUYS = "media_buys"
OWNERS = "media_buy_owners"
"""Shared: whose documents hold each live buy, so that the publisher can find it by id."""
COMING = "media_buys_coming"
"""Shared: when a live buy's place in that list will next change by itself."""
OPEN = ("pending_creatives", "pending_start", "active", "paused")
EVERYONE = "*"
UNSETTLED = {"settled": False}
"""Finds those of `OWNERS` that may still have something to bill or correct."""

_DUE = "media_buys_due"
_HISTORY_KEPT = 100
_OF_ITS_ACCOUNT = "Check the id, and that the account is the one that bought it: see list_accounts"
_STARTED = ("active", "paused", "completed")
_AS_GIVEN = (
    "name", "brand", "po_number", "agency_estimate_number", "invoice_recipient", "pacing",
    "context", "advertiser_industry", "governance_context", "plan_id", "opportunity", "buyer_ref",
    "buyer_campaign_ref",
)  # fmt: skip


class Terms(Struct, omit_defaults=True):
    """What was bought: a copy, so that a later edit of the catalogue does not change it."""

    price: Json
    format_options: list[Json]
    guaranteed: bool
    allowed_actions: list[Json] | None
    countries: list[str]
    timezone: str = "UTC"
    """The publisher's, in which the days of a fee are counted."""
    creative_policy: Json | None = None


class Approval(Struct, omit_defaults=True):
    """How one creative stands in one package."""

    approval_status: str
    rejection_reason: str | None = None
    withdrawn: Json | None = None
    """The impairment, while a creative that was approved is no longer."""


class Package(Record, kw_only=True):
    package_id: str
    terms: Terms
    approvals: dict[str, Approval]
    """By creative id."""
    product_id: str | None = None
    pricing_option_id: str | None = None
    budget: int | float
    bid_price: int | float | None = None
    impressions: int | float | None = None
    start_time: str | None = None
    end_time: str | None = None
    """Where a package has no time of its own, the buy's holds."""
    paused: bool | None = None
    canceled: bool | None = None
    cancellation: Json | None = None
    creative_assignments: list[Json] | None = None
    runs: list[tuple[str, str]] | None = None
    """From when until when it really ran. While it runs, the last ends with its flight."""
    highest_daily_budget: float | None = None
    """The most that its budget came to for a day, before any change since it began to run."""
    past_fees: dict[str, str] | None = None
    """The fee's share of each day that had passed when its dates last changed."""
    listed: dict[str, list[str]] | None = None
    """For each list in its targeting, the properties or collections that it left, by id."""

    @property
    def can_run(self) -> bool:
        return any(each.approval_status == "approved" for each in self.approvals.values())

    @property
    def has_started(self) -> bool:
        return bool(self.runs and self.runs[0][0] <= clock.now())

    def aims_above(self, old: "Package") -> bool:
        """Whether its goal is new, higher or dropped. With none it takes all that it can."""
        was, goal = old.impressions or 0, self.impressions or 0
        return goal > was or goal == 0 < was

    def cancel(self, by: str, reason: str | None) -> None:
        self.canceled, self.cancellation = True, cancellation(by, reason)

    def days_run(self, zone: ZoneInfo) -> list[date]:
        """The days, so far, on any part of which it ran."""
        now = clock.now()
        runs = ((start, end) for start, end in self.runs or () if start <= now)
        return list(dict.fromkeys(chain(*(clock.days(*run, zone, up_to=now) for run in runs))))

    def note_run(self, moment: str, flight: tuple[str, str] | None) -> None:
        """From this moment it runs within this flight, or not at all."""
        runs = [(start, min(end, moment)) for start, end in self.runs or () if start <= moment]
        if flight and (start := max(flight[0], moment)) < flight[1]:
            # A gap too short to hide a day is not kept, so pausing often cannot swell the record.
            if runs and start <= clock.later(runs[-1][1], hours=1):
                start = runs.pop()[0]
            runs.append((start, flight[1]))
        self.runs = runs


class Revision(Struct, omit_defaults=True):
    revision: int
    timestamp: str
    action: str
    actor: str | None = None
    summary: str | None = None


class Pause(Struct):
    paused_at: str
    reason: str


class Buy(Record, kw_only=True):
    media_buy_id: str
    account_id: str | None
    sandbox: bool
    status: str
    paused: bool
    currency: str = ""
    """That of its first package."""
    start_time: str
    end_time: str
    created_at: str
    confirmed_at: str
    updated_at: str
    revision: int
    history: list[Revision]
    packages: list[Package]
    due: str | None
    """The time under which it is stored in the list of coming starts and ends."""
    cancellation: Json | None = None
    rejection_reason: str | None = None
    payment_terms: str | None = None
    """As they stood when it was ordered. The first release kept none."""
    publisher_pause: Pause | None = None
    """Apart from `paused`, which is the buyer's."""
    waiting: list[str] = field(default_factory=list)
    """The tasks that may still wait to change it."""
    proposal: Json | None = None
    """The one that was last accepted for it, as AdCP 3.2 shows that."""

    @classmethod
    def new(cls, request: Json, account_id: str | None, *, sandbox: bool) -> Self:
        moment = clock.now()
        return cls(
            given={name: request[name] for name in _AS_GIVEN if name in request},
            media_buy_id=new_id("mb"),
            account_id=account_id,
            sandbox=sandbox,
            status="pending_creatives",
            paused=request.get("paused", False),
            start_time=clock.in_utc(request["start_time"], "start_time"),
            end_time=clock.in_utc(request["end_time"], "end_time"),
            created_at=moment,
            confirmed_at=moment,
            updated_at=moment,
            revision=0,
            history=[],
            packages=[],
            due=None,
        )

    @classmethod
    def nested(cls, fields: Json) -> Json:
        return super().nested(fields) | {"packages": list(map(Package.nested, fields["packages"]))}

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        buy = super().from_json(fields)
        if any(package.runs is None for package in buy.packages):
            buy._infer_runs()
        return buy

    def _infer_runs(self) -> None:
        """The first release kept none. Its history tells when a buy began, but not of pauses."""
        activated = [each.timestamp for each in self.history if each.action == "activated"]
        began = activated[0] if activated else self.created_at
        for package in self.packages:
            if package.runs is not None:
                continue
            package.runs = []
            was_ready = any(e.withdrawn for e in package.approvals.values()) or package.can_run
            if self.status in _STARTED or (self.status == "canceled" and was_ready):
                package.note_run(began, self.flight_of(package))
            if ended := package.cancellation or self.cancellation:
                package.note_run(ended["canceled_at"], None)
            elif self.paused or package.paused:
                package.note_run(self.updated_at, None)

    def to_json(self) -> Json:
        fields = super().to_json()
        return fields | {"packages": list(map(flattened, fields["packages"]))}

    def copy(self) -> Self:
        """One that stays as it is while this one is changed."""
        packages = [
            replace(each, given=dict(each.given), approvals=dict(each.approvals))
            for each in self.packages
        ]
        return replace(self, given=dict(self.given), packages=packages)

    @property
    def open_packages(self) -> list[Package]:
        return [package for package in self.packages if not package.canceled]

    @property
    def budget(self) -> Decimal:
        return sum((to_decimal(package.budget) for package in self.open_packages), Decimal(0))

    @property
    def total_budget(self) -> float:
        """`budget` as AdCP writes it."""
        return float(self.budget)

    @property
    def started_at(self) -> str | None:
        """When any of it first ran."""
        first = min((each.runs[0][0] for each in self.packages if each.runs), default=None)
        return first if first and first <= clock.now() else None

    @property
    def has_ended(self) -> bool:
        return MEDIA_BUY.is_final(self.status)

    @property
    def next_due(self) -> str | None:
        if self.status == "pending_start":
            return self.start_time
        return self.end_time if self.status in ("active", "paused") else None

    def flight_of(self, package: Package) -> tuple[str, str]:
        return package.start_time or self.start_time, package.end_time or self.end_time

    def package(self, package_id: str, field: str) -> Package:
        for package in self.packages:
            if package.package_id == package_id:
                return package
        raise no_such_package(field)

    def require_changeable(self, request: Json) -> None:
        require_changeable({"status": self.status, "revision": self.revision}, request)

    def move_to(self, status: str) -> Json:
        """Returns the two states, or raises if AdCP allows no such move."""
        states = MEDIA_BUY.move({"status": self.status}, status)
        self.status = status
        return states

    def cancel(self, by: str, reason: str | None) -> None:
        self.move_to("canceled")
        self.cancellation = cancellation(by, reason)

    def settle(self, moment: str) -> None:
        """Takes the status that its creatives, dates and pause call for."""
        if self.status == "pending_creatives" and all(p.can_run for p in self.open_packages):
            self.move_to("pending_start")
        if self.status == "pending_start" and moment >= self.start_time:
            self.move_to("active")
        if self.status in ("active", "paused"):
            running = "paused" if self.paused or self.publisher_pause else "active"
            self.move_to("completed" if moment >= self.end_time else running)

    def add_revision(
        self, action: str, moment: str, by: str | None = None, why: str | None = None
    ) -> None:
        self.revision += 1
        self.updated_at = moment
        for each in self.packages:
            runs = self.status == "active" and each.can_run and not (each.paused or each.canceled)
            each.note_run(moment, self.flight_of(each) if runs else None)
        latest = Revision(self.revision, moment, action, by, why)
        self.history = [latest, *self.history][:_HISTORY_KEPT]


def cancellation(by: str, reason: str | None) -> Json:
    return {"canceled_at": clock.now(), "canceled_by": by} | ({"reason": reason} if reason else {})


def scope_of(principal: str | None) -> str:
    """Names one buyer's part of a shared list, or the whole."""
    return EVERYONE if principal is None else f"of {principal}"


def scopes_of(principal: str) -> list[str]:
    return [EVERYONE, scope_of(principal)]


def scope_noted_in(month: str) -> str:
    return f"noted in {month}"


def buy_id_of(package_id: str) -> str:
    return package_id.rpartition(".")[0]


def no_such_buy(field: str) -> AdcpError:
    message = "There is no such media buy"
    return AdcpError("MEDIA_BUY_NOT_FOUND", message, field=field, suggestion=_OF_ITS_ACCOUNT)


def no_such_package(field: str) -> AdcpError:
    message = "There is no such package"
    return AdcpError("PACKAGE_NOT_FOUND", message, field=field, suggestion=_OF_ITS_ACCOUNT)


async def find(ctx: Context, media_buy_id: str) -> Buy | None:
    buy = await read(ctx.store, media_buy_id)
    return buy if buy and is_visible(buy, ctx) else None


async def require(ctx: Context, media_buy_id: str) -> Buy:
    if buy := await find(ctx, media_buy_id):
        return buy
    raise no_such_buy("media_buy_id")


async def read(store: Documents, media_buy_id: str, within: Allowance | None = None) -> Buy | None:
    """The buy as it is now, which may be further on than when it was stored."""
    if (stored := await store.get(BUYS, media_buy_id)) is None:
        return None
    if within:
        within.spend(allowance.BUY, stored)
    return as_of_now(stored)


def as_of_now(stored: Json) -> Buy:
    buy = Buy.from_json(stored)
    while (due := buy.next_due) and due <= clock.now():
        buy.settle(due)
        buy.add_revision("completed" if buy.status == "completed" else "activated", due)
    return buy


async def save(store: Documents, buy: Buy) -> None:
    id, due = buy.media_buy_id, buy.next_due
    if buy.due and buy.due != due:
        await store.delete(_DUE, f"{buy.due} {id}")
    if due and due != buy.due:
        await store.put(_DUE, f"{due} {id}", [due, id], sandbox=buy.sandbox)
    buy.due = due
    index = {"account_id": buy.account_id, "status": buy.status, "sandbox": buy.sandbox}
    await store.put(BUYS, id, buy.to_json(), index=index, sandbox=buy.sandbox)


async def save_change(
    store: Documents,
    shared: Documents,
    buy: Buy,
    action: str,
    *,
    principal: str | None = None,
    by: str | None = None,
    why: str | None = None,
) -> None:
    """Saves a new revision. A new buy needs the `principal` whose documents `store` is."""
    moment, id, listed = clock.now(), buy.media_buy_id, (buy.status, buy.due)
    buy.settle(moment)
    buy.add_revision(action, moment, by, why)
    is_changed = buy.revision > 1
    # One that reached its end with no creatives may be settled, and can still get new dates.
    is_waiting = is_changed and buy.status == "pending_creatives"
    has_lapsed = is_waiting and (await store.get(BUYS, id) or {}).get("end_time", "") <= moment
    await save(store, buy)
    is_as_listed = is_changed and not buy.has_ended and listed == (buy.status, buy.due)
    if not buy.sandbox and (has_lapsed or not is_as_listed):
        await enlist(shared, principal or (await shared.get(OWNERS, id))["principal"], buy)


async def enlist(
    shared: Documents,
    principal: str,
    buy: Buy,
    *,
    settled_on: str | None = None,
    noted_in: Iterable[str] = (),
    open_until: str | None = None,
) -> None:
    """Gives a live buy its place in the list of all buyers' buys, by default as unsettled.

    `settled_on` is the basis on which it has nothing left to bill. Then only the drafts of the
    months `noted_in` read it. It is not settled before `open_until`.
    """
    id = buy.media_buy_id
    await shared.put(
        OWNERS,
        id,
        {"media_buy_id": id, "principal": principal, "settled_on": settled_on}
        | ({"end_time": buy.end_time} if settled_on else {})
        | ({"open_until": open_until} if open_until else {}),
        # Not a facet: a search can miss a buy whose status changes while it runs.
        index={} if settled_on else UNSETTLED,
        listing={
            "scopes": [*scopes_of(principal), *map(scope_noted_in, noted_in)],
            "facets": {"status": buy.status} | ({"settled_on": settled_on} if settled_on else {}),
            "sort": {"created_at": buy.created_at},
        },
    )
    if due := buy.next_due:
        await shared.put(COMING, f"{due} {id}", [due, id])


async def unsettle(shared: Documents, buy: Buy) -> None:
    """Belongs in each commit that changes a live buy's figures, or what it has been billed."""
    if (entry := await shared.get(OWNERS, buy.media_buy_id)) and entry.get("settled_on"):
        await enlist(shared, entry["principal"], buy)


async def catch_up(store: Documents) -> bool:
    """Stores the starts and ends that have passed, so that listing by status is right.

    Returns False if there were too many for one request, and the next must go on.
    """
    first = await store.list(_DUE, limit=1)
    if not first.items or first.items[0][0] > clock.now():
        return True
    within = Allowance("status_filter", "Ask again")
    async for due, media_buy_id in store.each(_DUE):
        if due > clock.now():
            break
        if within.is_spent:
            return False
        if buy := await read(store, media_buy_id, within):
            await save(store, buy)
    return True
