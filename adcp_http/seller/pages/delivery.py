"""Delivery: the ad server's report, figures by hand, and making them final."""

from datetime import timedelta
from functools import partial

from starlette.responses import Response

from adcp_http import Json, paginate
from adcp_http.console import Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.allowance import read_all
from adcp_http.seller.delivery import importing, recording
from adcp_http.seller.delivery.orders import Order, live_order
from adcp_http.seller.fingerprints import fingerprint
from adcp_http.seller.media_buys import orders
from adcp_http.seller.pages import TEMPLATES, fields
from adcp_http.seller.pages.wording import Wording

pages = Pages(TEMPLATES)

_TABS = {"": ("active", "paused"), "ended": ("completed", "canceled")}
_DAY_FIRST = {"day": True, "month": False}


@pages.page("/delivery", nav="Delivery", icon="chart")
async def overview(visit: Visit[Seller]) -> Response:
    seller, statuses = visit.server, _TABS.get(visit.query.get("orders", ""), _TABS[""])
    if seller.delivery.ad_server:
        return visit.render("seller/delivery_elsewhere.html")
    found = await orders.search(seller, statuses=statuses, **visit.paging)
    ids = [each["media_buy_id"] for each in found]
    today = await seller.catalogue.today()
    return visit.render(
        "seller/delivery.html",
        orders=found,
        delivered=await read_all(partial(live_order, seller), ids),
        columns=importing.COLUMNS,
        layout=await importing.remembered_layout(seller.shared),
        today=today,
        end_of_last_month=today.replace(day=1) - timedelta(1),
        say=await Wording.of(visit),
    )


@pages.action("/delivery")
async def upload(visit: Visit[Seller]) -> Response:
    file, final = visit.file("file"), bool(visit.field("final"))
    layout = importing.Layout(
        {column.name: visit.field(f"{column.name}_heading") for column in importing.COLUMNS},
        _DAY_FIRST.get(visit.field("first")),
        fields.DECIMAL_MARKS.get(visit.field("decimal_mark")),
    )

    async def read(apply: str | None = None) -> importing.Import:
        correction = visit.field("correction") or None
        return await importing.import_report(
            visit.server, file.content, layout, final=final, correction=correction, apply=apply
        )

    report, say = await read(), await Wording.of(visit)
    if not report.changes:
        return visit.done(". ".join([f"{file.name} changes nothing", *report.left_out[:5]]))
    visit.confirm(
        "Record these figures, and make them final?" if final else "Record these figures?",
        visit.fragment("seller/delivery_changes.html", report=report, name=file.name, say=say),
        button="Yes, record them",
        danger=final,
        about=report.id,
    )
    await read(apply=report.id)
    return visit.done(f"The figures of {file.name} are recorded")


@pages.action("/delivery/final")
async def finalize(visit: Visit[Seller]) -> Response:
    day = fields.day(visit, "through")
    through, when = day.isoformat(), visit.formats.date(day)
    if not (packages := await recording.with_provisional(visit.server, through)):
        raise ValueError(f"All the figures up to {when} are final already")
    say = await Wording.of(visit)
    visit.confirm(
        f"Make the figures up to {when} final?",
        visit.fragment("seller/delivery_final.html", packages=packages, say=say),
        button="Yes, make them final",
        about=packages,
    )
    for each in packages:
        await recording.finalize(visit.server, each.package_id, through)
    return visit.done(f"The figures up to {when} are final, and can be invoiced")


@pages.page("/delivery/{id}")
async def figures(visit: Visit[Seller], id: str) -> Response:
    order = await live_order(visit.server, id)
    packages = {each.package.package_id: each for each in order.packages}
    chosen = packages.get(visit.query.get("package", ""), order.packages[0])
    recorded = {row.date: row.given for row in chosen.rows}
    return visit.render(
        "seller/delivery_figures.html",
        order=await orders.order(visit.server, id),
        packages=packages,
        chosen=chosen,
        days=paginate(sorted({*chosen.days_run, *recorded}, reverse=True), **visit.paging),
        recorded=recorded,
        costs={row.date: row.given.get("spend", 0) for row in chosen.charged},
        shown=_state(order),
        say=await Wording.of(visit),
    )


@pages.action("/delivery/{id}/{package_id}")
async def enter(visit: Visit[Seller], id: str, package_id: str) -> Response:
    order = await live_order(visit.server, id)
    visit.require_unchanged(_state(order))
    day, final = fields.day(visit, "day").isoformat(), bool(visit.field("final"))
    visit.field("impressions", required=True)
    counts = {name: fields.count(visit, name) for name in recording.ENTERED_COUNTS}
    metrics: Json = {name: count for name, count in counts.items() if count is not None}
    if (spend := fields.amount(visit, "spend")) is not None:
        metrics["spend"] = float(spend)
    rows = (row for each in order.packages for row in each.rows)
    old = next((row for row in rows if (row.package_id, row.date) == (package_id, day)), None)
    when, correction = visit.formats.date(day), visit.field("correction") or None
    if old and old.finalized_at and not correction:
        raise ValueError(f"The figures for {when} are final: give the reason for correcting them")
    if old or final or correction:
        change: Json = {"before": old.given if old else {}, "after": metrics, "final": final}
        change["title"] = order.buy.given.get("name") or package_id
        visit.confirm(
            f"{'Replace' if old else 'Record'} the figures for {when}?",
            visit.fragment("seller/delivery_day.html", currency=order.buy.currency, **change),
            button="Yes, save them",
            danger=final,
        )
    row = await recording.record_delivery(
        visit.server, package_id, day, metrics, final=final, correction=correction
    )
    cost = visit.formats.money(row["spend"], row["currency"])
    here = visit.url("/delivery/{id}", id=id, package=package_id)
    return visit.done(f"The figures for {when} are saved. That day costs {cost}", here)


def _state(order: Order) -> str:
    return fingerprint([row.to_json() for each in order.packages for row in each.rows])
