"""Creatives: those that wait for review, one with its preview, and the verdict."""

from starlette.responses import Response

from adcp_http import Json
from adcp_http.console import Need, Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.creatives import fit, library, verdicts
from adcp_http.seller.media_buys import orders
from adcp_http.seller.pages import TEMPLATES
from adcp_http.seller.pages.wording import Wording

pages = Pages(TEMPLATES)

_ONE = "/creatives/{buyer}/{key}"
_ON_HOME = 13
_ORDERS_SHOWN = 10


@pages.needs
async def to_review(visit: Visit[Seller]) -> list[Need]:
    return [
        Need(each["name"][:120], _url(visit, each), each["since"], "To review", by, "info")
        for each in await verdicts.waiting(visit.server, limit=_ON_HOME)
        for by in [f"Creative from {each['buyer']}"]
    ]


@pages.page("/creatives", nav="Creatives", icon="image")
async def waiting(visit: Visit[Seller]) -> Response:
    found = await verdicts.waiting(visit.server, **visit.paging)
    return visit.render("seller/creatives.html", creatives=found, say=await Wording.of(visit))


@pages.page(_ONE)
async def creative(visit: Visit[Seller], buyer: str, key: str) -> Response:
    found = await _find(visit, buyer, key)
    return visit.render(
        "seller/creative.html",
        creative=found,
        here=_url(visit, found),
        assets=list(fit.assets_of(found)),
        orders=await orders.named(visit.server, found["media_buy_ids"][:_ORDERS_SHOWN]),
        shown=_shown(found),
        longest_reason=orders.LONGEST_REASON,
        say=await Wording.of(visit),
    )


@pages.preview(_ONE + "/preview")
async def preview(visit: Visit[Seller], buyer: str, key: str) -> Response:
    """Of the content that its page showed, since that is what the verdict will be on."""
    found = await verdicts.about(visit.server, buyer, key)
    if found is None or found["content"] != visit.query.get("content"):
        return visit.render("seller/preview.html", assets=None)
    return visit.render("seller/preview.html", assets=list(fit.assets_of(found)))


# Both verdicts have one path, so that two operators take turns.
@pages.action(_ONE + "/verdict")
async def verdict(visit: Visit[Seller], buyer: str, key: str) -> Response:
    found, status, reason = await _find(visit, buyer, key), visit.query["status"], None
    visit.require_unchanged(_shown(found))
    if status == "rejected":
        reason = visit.field("reason", required=True)
        detail = f"{found['name']} will run in no order. {buyer} is told: “{reason}”"
        visit.confirm("Reject this creative?", detail, button="Yes, reject", danger=False)
    await verdicts.judge(visit.server, buyer, key, status, reason, found["content"])
    return visit.done(f"{status.capitalize()}: {found['name'][:120]}", visit.url("/creatives"))


async def _find(visit: Visit[Seller], buyer: str, key: str) -> Json:
    if found := await verdicts.about(visit.server, buyer, key):
        return found
    raise LookupError("There is no such creative")


def _shown(creative: Json) -> list[str]:
    return [creative["content"], creative["status"]]


def _url(visit: Visit[Seller], creative: Json) -> str:
    key = library.key_in(creative["account_id"], creative["creative_id"])
    return visit.url(_ONE, buyer=creative["buyer"], key=key)
