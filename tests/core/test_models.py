"""Handlers that take pydantic models, and the helpers that they hand them to."""

from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, ConfigDict, RootModel

from adcp_http import (
    MEDIA_BUY,
    AccountBook,
    AdcpError,
    AdcpServer,
    AuthInfo,
    account_id_of,
    paging,
    require_changeable,
    terms_digest,
)
from tests.support.samples import ACCOUNT, buy_reply, buy_request, product, products_request

FORMATS = {"filters": {"format_ids": product()["format_ids"]}}


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")


class Update(Loose):
    canceled: bool = True
    revision: int | None = None
    pagination: Loose | None = None


class Buy(BaseModel):
    status: str
    revision: int = 1


@pytest.fixture
async def server():
    server = AdcpServer("acme-sales", "1.0.0", store="memory://")
    yield server
    await server.close()


async def ask(server, tool, request):
    return (await server.invoke(tool, request, AuthInfo("ann"))).structured_content


@pytest.mark.parametrize("code", ["INVALID_REQUEST", "VALIDATION_ERROR"])
async def test_a_models_refusal_has_the_code_of_a_schemas(server, monkeypatch, code):
    class Order(BaseModel):
        po_number: str

    @server.tool
    def create_media_buy(request: Order):
        return buy_reply()

    monkeypatch.setenv("MCP_SCHEMA_ERROR_CODE", code)
    for request, field in [
        (buy_request(), "po_number"),
        (buy_request(po_number=7), "po_number"),
        (buy_request(adcp_version="v3"), "adcp_version"),
    ]:
        error = (await ask(server, "create_media_buy", request))["adcp_error"]
        assert (error["code"], error["field"]) == (code, field)


def test_helpers_take_a_model_as_they_take_its_dict():
    assert paging(Update()) == paging({})
    asked = {"pagination": {"max_results": 2, "cursor": "c"}}
    assert paging(Update(**asked)) == paging(asked) == {"limit": 2, "cursor": "c"}
    assert account_id_of(Loose(**ACCOUNT)) == account_id_of(ACCOUNT)
    terms = {"budget": 5, "until": "2030-01-01T00:00:00Z"}
    assert terms_digest(Loose(budget=5, until=datetime(2030, 1, 1, tzinfo=UTC))) == terms_digest(
        terms
    )

    buy = Buy(status="active")
    require_changeable(buy, Update())
    with pytest.raises(AdcpError, match="CONFLICT"):
        require_changeable(buy, Update(revision=2))
    assert MEDIA_BUY.move(buy, "canceled")["previous_state"] == "active"
    with pytest.raises(AdcpError, match="INVALID_STATE"):
        require_changeable(buy, Update())


async def test_invoke_ctx_and_the_account_book_take_models():
    book = AccountBook()

    async def resolve(reference: Loose, ctx):
        return await book.resolve(reference, ctx)

    server = AdcpServer("acme-sales", "1.0.0", store="memory://", resolve_account=resolve)

    @server.tool(rerunnable=True)
    async def sync_accounts(request: Loose, ctx):
        ctx.require_valid(Loose(**product()), "core/product.json")
        return await book.sync_accounts(request, ctx)

    @server.tool
    async def list_accounts(request: Loose, ctx):
        return await book.list_accounts(request, ctx)

    request = {"idempotency_key": "a" * 16, "accounts": [ACCOUNT | {"billing": "operator"}]}
    assert (await ask(server, "sync_accounts", request))["accounts"][0]["action"] == "created"
    [account] = (await ask(server, "list_accounts", Loose(account=ACCOUNT)))["accounts"]
    assert account["account_id"] == account_id_of(ACCOUNT)
    await server.close()


@pytest.mark.slow
async def test_a_handler_with_an_official_model_gets_requests_with_format_ids(server):
    from adcp.types import GetProductsRequest

    @server.tool
    async def get_products(request: GetProductsRequest):
        found = product(request.filters.format_ids[0].id, paging(request)["limit"])
        return {"products": [found], "cache_scope": "public"}

    request = products_request(pagination={"max_results": 7}, **FORMATS)
    assert (await ask(server, "get_products", request))["products"] == [product("video_30s", 7)]


@pytest.mark.slow
async def test_the_buyer_is_blamed_only_for_a_rule_that_the_seller_added(server, caplog):
    from adcp.types import CreateMediaBuyRequest

    class Order(CreateMediaBuyRequest):
        po_number: str

    @server.tool
    async def create_media_buy(request: Order):
        return buy_reply()

    error = (await ask(server, "create_media_buy", buy_request()))["adcp_error"]
    assert (error["code"], error["field"]) == ("VALIDATION_ERROR", "po_number")
    request = buy_request(po_number="1")
    request["packages"][0]["format_ids"] = product()["format_ids"]
    error = (await ask(server, "create_media_buy", request))["adcp_error"]
    assert error["code"] == "UNSUPPORTED_FEATURE"
    assert "Order cannot hold a valid request" in caplog.text
    assert await server.unsettled.list() == []


async def test_a_model_of_one_value_can_be_indexed_and_looked_for(server):
    brand = RootModel[str]("shoes")
    await server.shared.put("buys", "mb_1", Buy(status="active"), index={"brand": brand})
    page = await server.shared.list("buys", where={"brand": [brand]})
    assert page.items == [{"status": "active", "revision": 1}]
