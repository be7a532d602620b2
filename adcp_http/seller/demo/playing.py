"""Plays the story a day at a time, as buyers and an operator would have, on a clock set back."""

import random
import time
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from unittest.mock import patch

from httpx2 import ASGITransport, AsyncClient

from adcp_http import AuthInfo, HttpTransportOptions, Json, acting_as, create_app, new_id
from adcp_http.seller import agreements, clock, spreadsheets
from adcp_http.seller.agent import Seller
from adcp_http.seller.creatives import verdicts
from adcp_http.seller.delivery import importing, pacing, recording
from adcp_http.seller.demo import story
from adcp_http.seller.demo.story import Campaign
from adcp_http.seller.invoices import drafts, issuing, ledger
from adcp_http.seller.media_buys import orders
from adcp_http.seller.stock import calendar

_COLLEAGUE = "maria"
_HOUR, _DAY = 3600, 86_400
_FATE_STRIKES = -3
_TAKEOVER_CPM = 9
_BRIEFS = ("sports fans", "video before the news", "podcast listeners", "a home page takeover")


async def fill(seller: Seller) -> None:
    """For an empty store, in a process that does nothing else meanwhile."""
    app = create_app(seller, HttpTransportOptions(call_log=False))  # It counts calls, for Home.
    player, real_time = _Player(seller), time.time
    with patch("time.time", lambda: real_time() + player.offset), acting_as(_COLLEAGUE):
        await player.play()
    await pacing.find_behind(seller)
    # A buyer's "last call" is noted where its token is checked.
    async with AsyncClient(transport=ASGITransport(app), base_url="http://localhost") as http:
        for token in player.tokens:
            ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
            await http.post("/mcp", json=ping, headers={"authorization": f"Bearer {token}"})


@dataclass(frozen=True)
class _Sold:
    campaign: Campaign
    media_buy_id: str
    package_id: str
    cpm: float


class _Player:
    def __init__(self, seller: Seller) -> None:
        self.offset: float = 0
        """How far the clock is from the real one, in seconds."""
        self.tokens: list[str | None] = []
        self._seller, self._publisher = seller, seller.catalogue.latest.publisher
        self._today = self._date()
        self._sold: list[_Sold] = []
        self._random = random.Random(1)

    async def play(self) -> None:
        self.offset = (story.FIRST_DAY - 1) * _DAY
        for buyer, terms in story.BUYERS.items():
            self.tokens.append((await self._seller.buyers.add(buyer)).token)
            await agreements.agree(self._seller, buyer, **terms)
        for day in range(story.FIRST_DAY, 1):
            before, self.offset = self._date(), day * _DAY - 2 * _HOUR
            await self._report_delivery(before)
            if self._date().month != before.month:
                await self._close_month(before)
            for campaign in story.CAMPAIGNS:
                if campaign.ordered == day:
                    await self._order(campaign)
            if day == _FATE_STRIKES:
                await self._interrupt()
            if day > -30:
                await self._browse(self._random.randint(9, 16) if day < -1 else 1)
        await self._ask_for_more_time()
        for negotiated in story.PROPOSALS:
            await self._negotiate(*negotiated)
        for hours_ago in range(24, 0, -1):
            self.offset = -hours_ago * _HOUR + self._random.uniform(0, _HOUR)
            await self._browse(self._random.randint(0, 2))
        first = self._today + timedelta(18)
        await calendar.block(
            self._seller, "takeover", first, first + timedelta(1), note="Subscription drive"
        )

    def _date(self) -> date:
        return clock.today(self._publisher.zone)

    def _midnight(self, day: int) -> str:
        return clock.start_of(self._today + timedelta(day), self._publisher.zone)

    async def _call(
        self, buyer: str, tool: str, *, may_fail: bool = False, **request: object
    ) -> Json:
        if self._seller.tools[tool].mutating:
            request["idempotency_key"] = new_id("demo")
        response = await self._seller.invoke(tool, request, AuthInfo(buyer, all_scopes=True))
        if response.is_error and not may_fail:
            raise RuntimeError(f"The demo's {tool} was refused: {response.structured_content}")
        return response.structured_content

    async def _order(self, campaign: Campaign) -> None:
        seller, account = self._seller, _account(campaign)
        option = seller.catalogue.latest.entry(campaign.product_id).pricing_options[0]
        package = {
            "product_id": campaign.product_id,
            "pricing_option_id": option.pricing_option_id,
            "budget": campaign.budget,
            "creatives": [campaign.creative(str(self._publisher.agent_url))],
        }
        reply = await self._call(
            campaign.buyer,
            "create_media_buy",
            account=account,
            brand=account["brand"],
            name=f"{campaign.advertiser}: {campaign.slogan}",
            po_number=f"PO-{self._random.randint(10_000, 99_999)}",
            start_time=self._midnight(campaign.start),
            end_time=self._midnight(campaign.end),
            packages=[package],
        )
        if campaign.fate in ("waits", "unreviewed"):
            return
        if campaign.fate == "rejected":
            await orders.reject(seller, reply["task_id"], "We do not carry gambling ads")
            return
        if "task_id" in reply:
            reply = await orders.approve(seller, reply["task_id"])
        for creative in await verdicts.waiting(seller):
            await verdicts.decide(seller, creative["review_id"], "approved")
        id = reply["media_buy_id"]
        [sold] = (await orders.order(seller, id))["packages"]
        cpm = sold["price"] if sold["pricing_model"] == "cpm" else _TAKEOVER_CPM
        self._sold.append(_Sold(campaign, id, sold["package_id"], cpm))

    async def _negotiate(self, buyer: str, advertiser: str, brief: str, fault: str | None) -> None:
        call = partial(self._call, buyer, may_fail=False, adcp_version="3.2")
        days = {"start_date": 35, "end_date": 62}
        dates = {name: str(self._today + timedelta(day)) for name, day in days.items()}
        asked: Json = {"brief": brief, "criteria": {"offer_filters": dates}}
        brand = {"domain": story.domain_of(advertiser)}
        id = (await call("request_proposals", brand=brand, **asked))["proposals"][0]["proposal_id"]
        if fault:
            declined = {"proposal_id": id, "reason": "price", "detail": fault}
            await call("decline_proposals", declines=[declined])
        else:
            await call("refine_proposals", refinements=[{"proposal_id": id, "action": "finalize"}])

    async def _interrupt(self) -> None:
        for sold in self._sold:
            if sold.campaign.fate == "paused":
                await orders.pause(self._seller, sold.media_buy_id, "The landing page is down")
            elif sold.campaign.fate == "canceled":
                await self._update(sold, canceled=True, cancellation_reason="The launch is off")

    async def _ask_for_more_time(self) -> None:
        for sold in self._sold:
            if sold.campaign.fate == "extended":
                await self._update(sold, end_time=self._midnight(sold.campaign.end + 7))

    async def _update(self, sold: _Sold, **changes: object) -> None:
        about = {"account": _account(sold.campaign), "media_buy_id": sold.media_buy_id} | changes
        await self._call(sold.campaign.buyer, "update_media_buy", may_fail=False, **about)

    async def _browse(self, calls: int) -> None:
        """Searches, of which a few are in a mode that does not exist, and fail."""
        for _ in range(calls):
            mode = "auction" if self._random.random() < 0.07 else "brief"
            buyer, brief = self._random.choice(list(story.BUYERS)), self._random.choice(_BRIEFS)
            await self._call(buyer, "get_products", may_fail=True, buying_mode=mode, brief=brief)

    async def _report_delivery(self, day: date) -> None:
        """As the ad server's report. The import leaves out an order that stood still."""
        rows: list[list[object]] = []
        for sold in self._sold:
            campaign = sold.campaign
            if campaign.start <= (day - self._today).days < campaign.end:
                even = campaign.budget / (campaign.end - campaign.start) / sold.cpm * 1000
                impressions = round(even * campaign.pace * self._random.uniform(0.85, 1.15))
                rows.append([sold.package_id, day, impressions, impressions // 420])
        if rows:
            report = spreadsheets.write([["Line item", "Date", "Impressions", "Clicks"], *rows])
            shown = await importing.import_report(self._seller, report.encode())
            await importing.import_report(self._seller, report.encode(), apply=shown.id)

    async def _close_month(self, last_day: date) -> None:
        seller, month = self._seller, f"{last_day:%Y-%m}"
        for unpaid in await ledger.balances(seller.shared, status="unpaid"):
            if unpaid.buyer != story.SLOW_TO_PAY:
                await issuing.mark_paid(seller, unpaid.number)
        for package_id in await recording.provisional(seller, last_day.isoformat()):
            await recording.finalize(seller, package_id, last_day.isoformat())
        is_latest = (last_day + timedelta(1)).month == self._today.month
        ready = [
            draft.id
            for draft in await drafts.drafts(seller, month)
            if draft.invoice.lines
            and not (is_latest and draft.invoice.buyer == story.NOT_YET_INVOICED)
        ]
        await issuing.issue(seller, month, ready)


def _account(campaign: Campaign) -> Json:
    return {"brand": {"domain": campaign.domain}, "operator": f"{campaign.buyer}.example"}
