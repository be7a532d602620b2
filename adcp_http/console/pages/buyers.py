"""Buyers: who may call the agent, and with what."""

from starlette.responses import Response

from adcp_http.buyers.service import Buyer, NewToken
from adcp_http.console.formats import as_json
from adcp_http.console.registry import Pages
from adcp_http.console.visit import Visit
from adcp_http.options import HttpTransportOptions
from adcp_http.server import AdcpServer

pages = Pages()

_OVERLAPS = {"86400": "In a day", "3600": "In an hour", "604800": "In a week", "0": "At once"}
_RECENT = 5


@pages.page("/buyers", nav="Buyers", icon="people")
async def buyers(visit: Visit[AdcpServer]) -> Response:
    options = visit.server.options
    return visit.render(
        "console/buyers.html",
        buyers=await visit.server.buyers.list(**visit.paging),
        configured=list(options.auth_tokens) if isinstance(options, HttpTransportOptions) else [],
        scopes=_scopes(visit),
    )


@pages.action("/buyers")
async def add(visit: Visit[AdcpServer]) -> Response:
    added = await visit.server.buyers.add(
        visit.field("name", required=True),
        scopes=visit.field("scopes") or None,
        limit=visit.field("limit") or None,
    )
    if added.token is None:
        return visit.done(f"{added.buyer.name} is added", _url(visit, added.buyer.name))
    return _token_page(visit, added, f"{added.buyer.name} is added")


@pages.page("/buyers/{name}")
async def buyer(visit: Visit[AdcpServer], name: str) -> Response:
    """Of any caller: one with a token in the settings, or from OAuth, has no stored record."""
    server, found = visit.server, await visit.server.buyers.get(name)
    return visit.render(
        "console/buyer.html",
        name=name,
        buyer=found,
        sections=[await hook(visit, name) for hook in visit.site.hooks("buyer_section")],
        past=await server.actions.list(target=name, limit=_RECENT),
        scopes=_scopes(visit),
        overlaps=_OVERLAPS,
    )


@pages.action("/buyers/{name}/change")
async def change(visit: Visit[AdcpServer], name: str) -> Response:
    await _as_shown(visit, name)
    scopes, limit = visit.field("scopes") or None, visit.field("limit") or None
    await visit.server.buyers.change(name, scopes=scopes, limit=limit)
    return visit.done("Saved")


@pages.action("/buyers/{name}/rotate")
async def rotate(visit: Visit[AdcpServer], name: str) -> Response:
    await _as_shown(visit, name)
    if (overlap := visit.field("overlap")) not in _OVERLAPS:
        raise ValueError("Choose when the old token stops working")
    detail = f"The token that {name} has now stops working {_OVERLAPS[overlap].lower()}."
    visit.confirm("Make a new token?", detail, button="Yes, make a new token")
    rotated = await visit.server.buyers.rotate(name, overlap_seconds=int(overlap))
    return _token_page(visit, rotated, f"{name} has a new token")


@pages.action("/buyers/{name}/suspend")
async def suspend(visit: Visit[AdcpServer], name: str) -> Response:
    await _as_shown(visit, name)
    await visit.server.buyers.suspend(name)
    return visit.done(f"{name} is suspended: its calls are refused until you resume it")


@pages.action("/buyers/{name}/resume")
async def resume(visit: Visit[AdcpServer], name: str) -> Response:
    await _as_shown(visit, name)
    await visit.server.buyers.resume(name)
    return visit.done(f"{name} can call again")


@pages.action("/buyers/{name}/revoke")
async def revoke(visit: Visit[AdcpServer], name: str) -> Response:
    await _as_shown(visit, name)
    detail = "Its calls are refused, and its token never works again. Its orders and data stay."
    visit.confirm(f"Revoke {name}?", detail, button="Yes, revoke")
    await visit.server.buyers.revoke(name)
    return visit.done(f"{name} is revoked")


@pages.action("/buyers/{name}/export")
async def export(visit: Visit[AdcpServer], name: str) -> Response:
    exported = as_json(await visit.server.buyers.export(name)).encode(errors="replace")
    return visit.download(f"{name}.json", exported, "application/json")


@pages.action("/buyers/{name}/erase")
async def erase(visit: Visit[AdcpServer], name: str) -> Response:
    await _as_shown(visit, name)
    if obstacles := await visit.server.buyers.obstacles(name):
        raise ValueError("\n".join([f"{name} cannot be erased yet.", *obstacles[:10]]))
    detail = "Its orders, creatives, accounts and calls are deleted. You can export them first."
    visit.confirm(f"Erase {name}?", detail, button="Yes, erase")
    erasure = await visit.server.buyers.erase(name)
    return visit.done(
        "\n".join([f"{name} is erased. These stay:", *(f"• {each}" for each in erasure.kept)])
    )


async def _as_shown(visit: Visit[AdcpServer], name: str) -> None:
    found: Buyer | None = await visit.server.buyers.get(name)
    visit.require_unchanged(found and found.changed_at)


def _token_page(visit: Visit[AdcpServer], new: NewToken, title: str) -> Response:
    # The form came from this very origin, whose scheme a proxy may not have passed on.
    origin = visit.http.headers.get("origin")
    base = origin + visit.http.prefix if origin else visit.http.base_url
    return visit.render(
        "console/token.html", title=title, name=new.buyer.name, token=new.token, base=base
    )


def _scopes(visit: Visit[AdcpServer]) -> list[str]:
    return sorted({scope for tool in visit.server.tools.values() for scope in tool.scopes})


def _url(visit: Visit[AdcpServer], name: str) -> str:
    return visit.url("/buyers/{name}", name=name)
