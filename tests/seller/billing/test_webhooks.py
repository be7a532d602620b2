import pytest

from adcp_http.core.protocol import schemas
from adcp_http.seller.media_buys import orders
from tests.seller.billing.publisher import at, package
from tests.seller.buyer import GUARANTEED, Buyer
from tests.support.receiver import Receiver

SECRET = "s" * 32


class Subscriber:
    def __init__(self, seller, receiver):
        self.seller, self.receiver = seller, receiver

    def hook(self, frequency="daily", **more):
        authentication = {"schemes": ["Bearer"], "credentials": SECRET}
        config = {"url": self.receiver.url, "authentication": authentication}
        return {"reporting_webhook": config | {"reporting_frequency": frequency} | more}

    async def results(self):
        """What the job sends now."""
        self.receiver.requests.clear()
        await self.seller.jobs.run("send_delivery_reports")
        await self.seller.webhooks.drain()
        for request in self.receiver.requests:
            assert request.headers["authorization"] == f"Bearer {SECRET}"
            schemas.validator("3.2", "core/mcp-webhook-payload.json").validate(request.json)
            result = schemas.validator("3.2", "media-buy/media-buy-delivery-webhook-result.json")
            result.validate(request.json["result"])
        results = [request.json["result"] for request in self.receiver.requests]
        return sorted(results, key=lambda each: each["sequence_number"])

    async def news(self):
        return [
            (
                each["sequence_number"],
                each["notification_type"],
                each["reporting_period"]["start"][5:10],
                each["media_buy_deliveries"][0]["totals"]["spend"],
            )
            for each in await self.results()
        ]


@pytest.fixture
def subscriber(publisher):
    with Receiver() as receiver:
        yield Subscriber(publisher.seller, receiver)


async def test_each_day_is_reported_once_and_again_if_it_changes(publisher, subscriber):
    buy, id = await publisher.sell(end="03-03", **subscriber.hook())
    await publisher.record(id, None, 1000)
    assert await subscriber.news() == []
    publisher.go_to("03-02 00:30")
    assert await subscriber.news() == [(1, "scheduled", "03-01", 4.5)]
    publisher.go_to("03-03 00:30")
    assert await subscriber.news() == []
    publisher.go_to("03-04 00:30")
    assert await subscriber.news() == [(2, "delayed", "03-02", 0), (3, "final", "03-01", 4.5)]
    await publisher.record(id, "03-02", 2000)
    assert await subscriber.news() == [(4, "adjusted", "03-02", 9)]
    assert SECRET not in str(await publisher.buyer.read(buy))
    publisher.go_to("06-01")
    assert await subscriber.news() == []
    assert not await publisher.seller.store_for("ann").list("reporting_webhooks")


async def test_a_month_is_what_the_buyer_can_also_ask_for(publisher, subscriber):
    buy, id = await publisher.sell()
    await publisher.buyer.update(buy, **subscriber.hook("monthly", requested_metrics=["spend"]))
    publisher.go_to("03-31 23:00")
    await publisher.record(id, None, 1000, clicks=5, final=True)
    assert await subscriber.news() == []
    publisher.go_to("04-01 00:30")
    [result] = await subscriber.results()
    days = {"start_date": "2027-03-01", "end_date": "2027-04-01"}
    pulled = await publisher.buyer.delivery(buy, requested_metrics=["spend"], **days)
    assert result["media_buy_deliveries"] == [pulled]
    assert (pulled["totals"], pulled["is_final"]) == ({"impressions": 1000, "spend": 4.5}, True)
    assert result["next_expected_at"] == "2027-05-02T04:00:00Z"


async def test_a_new_registration_goes_on_where_the_last_stopped(publisher, subscriber):
    buy, _ = await publisher.sell(package("daily"), end="03-04", **subscriber.hook())
    publisher.go_to("03-03 00:30")
    assert [each[:3] for each in await subscriber.news()] == [(1, "delayed", "03-01")]
    await publisher.buyer.update(buy, **subscriber.hook("monthly"))
    publisher.go_to("03-06")
    assert await subscriber.news() == [(2, "delayed", "03-02", 40), (3, "final", "03-01", 60)]


async def test_an_order_that_waited_is_reported_on_until_it_is_canceled(seller, subscriber):
    seller.bind(subscriber.seller.options)
    subscriber.seller, buyer = seller, Buyer(seller)
    task = await buyer.buy(GUARANTEED, end_time=at("04-01").isoformat(), **subscriber.hook())
    await buyer.update(await orders.approve(seller, task["task_id"]), canceled=True)
    assert await subscriber.news() == [(1, "final", "03-01", 0)]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"reporting_frequency": "hourly"}, "UNSUPPORTED_FEATURE"),
        ({"requested_metrics": ["reach"]}, "UNSUPPORTED_FEATURE"),
        ({"url": "ftp://127.0.0.1/hook"}, "INVALID_REQUEST"),
    ],
)
async def test_what_cannot_be_sent_is_refused(publisher, subscriber, change, code):
    order = publisher.buyer.order(package(), **subscriber.hook(**change))
    refused = await publisher.buyer.refusal("create_media_buy", **order)
    assert refused == (code, f"reporting_webhook.{next(iter(change))}")


async def test_a_day_is_not_reported_as_whole_while_a_package_lacks_figures(publisher, subscriber):
    buy, first = await publisher.sell(
        package(), package(), package("daily", 2000), **subscriber.hook()
    )
    second = buy["packages"][1]["package_id"]
    await publisher.record(first, None, 1000)
    publisher.go_to("03-02 00:30")
    assert await subscriber.news() == []
    await publisher.record(second, "03-01", 1000)
    assert await subscriber.news() == [(1, "scheduled", "03-01", 29)]
