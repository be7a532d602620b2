"""A buyer of the example catalogue, who calls the seller in process."""

import uuid
from datetime import UTC, datetime, timedelta

from adcp_http import AuthInfo
from tests.support.samples import ACCOUNT, buy_request

OTHER_ACCOUNT = ACCOUNT | {"operator": "other.example"}
SANDBOX_ACCOUNT = ACCOUNT | {"sandbox": True}
DISPLAY = {"product_id": "display_run_of_site", "pricing_option_id": "cpm", "budget": 1000}
AUCTION = DISPLAY | {"pricing_option_id": "cpm_auction"}
GUARANTEED = {"product_id": "homepage_takeover", "pricing_option_id": "cpm", "budget": 7000}

_WITHOUT_ACCOUNT = (
    "refine_proposals",
    "decline_proposals",
    "sync_accounts",
    "list_accounts",
    "provide_performance_feedback",
)


def in_days(days):
    return f"{datetime.now(UTC) + timedelta(days):%Y-%m-%dT%H:%M:%SZ}"


def banner(id="banner", width=300, **changes):
    image = {"asset_type": "image", "url": "https://a.example/a.png", "width": width, "height": 250}
    format_id = {"agent_url": "https://sales.news.example/mcp", "id": "display_300x250"}
    return {
        "creative_id": id,
        "name": id,
        "format_id": format_id,
        "assets": {"image": image},
    } | changes


class Buyer:
    def __init__(self, seller, principal="ann", account=ACCOUNT, release="3.2"):
        self.seller, self.principal, self.account, self.release = (
            seller,
            principal,
            account,
            release,
        )

    async def send(self, tool, **request):
        """The reply, which may be an error."""
        envelope = {"adcp_version": self.release}
        if tool not in _WITHOUT_ACCOUNT:
            envelope["account"] = self.account
        if self.seller.tools[tool].mutating and tool != "comply_test_controller":
            envelope["idempotency_key"] = str(uuid.uuid4())
        arguments = {k: v for k, v in (envelope | request).items() if v is not None}
        response = await self.seller.invoke(tool, arguments, AuthInfo(self.principal))
        return response.structured_content

    async def call(self, tool, **request):
        reply = await self.send(tool, **request)
        assert "adcp_error" not in reply, reply
        return reply

    async def refusal(self, tool, **request):
        error = (await self.send(tool, **request))["adcp_error"]
        return error["code"], error.get("field")

    def order(self, *packages, **changes):
        return buy_request(account=self.account, packages=list(packages or [DISPLAY])) | changes

    async def buy(self, *packages, **changes):
        return await self.call("create_media_buy", **self.order(*packages, **changes))

    async def running_buy(self, package=DISPLAY, **changes):
        return await self.buy(package | {"creatives": [banner()]}, **changes)

    async def update(self, buy, **changes):
        return await self.send("update_media_buy", media_buy_id=buy["media_buy_id"], **changes)

    async def read(self, buy, **more):
        reply = await self.call("get_media_buys", media_buy_ids=[buy["media_buy_id"]], **more)
        return next(iter(reply["media_buys"]), None)

    async def listed(self, **request):
        reply = await self.call("get_media_buys", **request)
        return [buy["media_buy_id"] for buy in reply["media_buys"]]

    async def found(self, brief=None, **request):
        mode = {"buying_mode": "brief" if brief else "wholesale", "brief": brief}
        reply = await self.call("get_products", **mode | request)
        return [product["product_id"] for product in reply["products"]]

    async def delivery(self, buy, **more):
        reply = await self.call(
            "get_media_buy_delivery", media_buy_ids=[buy["media_buy_id"]], **more
        )
        return reply["media_buy_deliveries"][0]

    async def control(self, scenario, **params):
        account = self.account | {"sandbox": True}
        return await self.send(
            "comply_test_controller", scenario=scenario, params=params, account=account
        )
