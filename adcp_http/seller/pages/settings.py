"""The publisher's own details, time zone and formats."""

from functools import cache
from zoneinfo import available_timezones

from starlette.responses import Response

from adcp_http import Json, paginate
from adcp_http.console import Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue import editing
from adcp_http.seller.catalogue.file import PAYMENT_TERMS, PUBLISHER_FIELDS, Format
from adcp_http.seller.pages import TEMPLATES

pages = Pages(TEMPLATES)

_CONSEQUENCES = {
    "timezone": "Stock, reports and invoices will go by its days. Past figures keep their dates",
    "currency": "The standard credit limit and new prices will be in it. No price is converted",
    "agent_url": "It is part of each format's id, so buyers must fetch your formats again",
}


@pages.page("/settings", nav="Settings", icon="settings")
async def details(visit: Visit[Seller]) -> Response:
    status = await editing.status(visit.server)
    return visit.render(
        "seller/settings.html",
        status=status,
        zones={status.publisher["timezone"]: status.publisher["timezone"]} | _zones(),
        payment_terms=PAYMENT_TERMS,
    )


@pages.action("/settings")
async def change(visit: Visit[Seller]) -> Response:
    status = await _as_shown(visit)
    fields: Json = {name: visit.field(name) for name in PUBLISHER_FIELDS}
    fields["accepted_payment_terms"] = visit.fields("accepted_payment_terms")
    if grave := [
        f"From {status.publisher[name]} to {fields[name]}: {consequence}."
        for name, consequence in _CONSEQUENCES.items()
        if fields[name] != status.publisher[name]
    ]:
        visit.confirm("Save these changes?", "\n".join(grave), button="Yes, save", danger=False)
    await editing.change_publisher(visit.server, fields, revision=status.revision)
    return visit.done("Your details are saved")


@pages.page("/settings/formats")
async def formats(visit: Visit[Seller]) -> Response:
    status = await editing.status(visit.server)
    chosen = (each for each in status.formats if each["id"] == visit.query.get("format"))
    return visit.render(
        "seller/formats.html",
        status=status,
        formats=paginate(status.formats, **visit.paging),
        chosen=next(chosen, {}),
    )


@pages.action("/settings/formats")
async def put_format(visit: Visit[Seller]) -> Response:
    status, fields = (
        await _as_shown(visit),
        {name: visit.field(name) for name in Format.model_fields},
    )
    for old in (each for each in status.formats if each["id"] == fields["id"]):
        detail = "Products that have it will ask for the new one. Booked orders keep the old."
        visit.confirm(f"Replace {old['name']}?", detail, button="Yes, replace it", danger=False)
    await editing.put_format(visit.server, fields, revision=status.revision)
    return visit.done(f"{fields['name']} is saved", visit.url("/settings/formats"))


@pages.action("/settings/formats/{id}/remove")
async def remove_format(visit: Visit[Seller], id: str) -> Response:
    status = await _as_shown(visit)
    editing.require_removable(await visit.server.catalogue.current(), id)
    visit.confirm(f"Remove the format {id}?", button="Yes, remove it")
    await editing.remove_format(visit.server, id, revision=status.revision)
    return visit.done(f"{id} is removed", visit.url("/settings/formats"))


async def _as_shown(visit: Visit[Seller]) -> editing.Status:
    status = await editing.status(visit.server)
    visit.require_unchanged(status.revision)
    return status


@cache
def _zones() -> dict[str, str]:
    names = sorted(name for name in available_timezones() if "/" in name or name == "UTC")
    return {name: name.replace("_", " ") for name in names}
