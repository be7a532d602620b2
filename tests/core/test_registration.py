import pytest

from adcp_http import AdcpError, AdcpServer, AuthInfo, UnknownTool
from tests.support.samples import buy_request


async def test_a_setting_lowers_the_highest_release_and_hides_newer_tools(monkeypatch):
    monkeypatch.setenv("MCP_ADCP_VERSION", "3.1")
    server = AdcpServer("agent", "1", store="memory://")

    @server.tool
    async def list_products(request):
        return {}

    reply = (await server.invoke("get_adcp_capabilities")).structured_content
    assert (server.get_adcp_version(), reply["adcp"]["supported_versions"]) == (
        "3.1",
        ["3.0", "3.1"],
    )
    with pytest.raises(UnknownTool):
        await server.invoke("list_products")


async def test_an_error_that_is_returned_counts_as_raised():
    server = AdcpServer("agent", "1", store="memory://")

    @server.tool
    async def create_media_buy(request):
        return AdcpError("BUDGET_TOO_LOW", "Spend more")

    order = buy_request()
    outcomes = [
        (await server.invoke("create_media_buy", order, AuthInfo("a"))).outcome for _ in "12"
    ]
    await server.close()
    assert outcomes == ["BUDGET_TOO_LOW"] * 2
