import asyncio
import socket
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from adcp_http import AdcpError, AdcpServer, HttpTransportOptions, UnknownTool, create_app
from adcp_http.testing import TestClient, build_request
from tests.support.samples import buy_reply, buy_request, products_reply, products_request

HOOK = {"url": "http://127.0.0.1:9/hook", "operation_id": "op"}


def agent(events=None, **arguments):
    events = [] if events is None else events

    @asynccontextmanager
    async def lifespan(server):
        events.append("entered")
        yield {"orders": [], "loop": asyncio.get_running_loop()}
        events.append("left")

    server = AdcpServer("acme", "1", lifespan=lifespan, **arguments)

    async def book(request, ctx):
        ctx.state["orders"].append(asyncio.get_running_loop() is ctx.state["loop"])
        return buy_reply()

    @server.tool(scopes=["buy"], approve=book)
    async def create_media_buy(request, ctx):
        return await ctx.submit("Later")

    @server.tool
    def get_products(request):
        brief = request.pop("brief")
        if brief == "crash":
            raise KeyError("rate card")
        return {"products": 7} if brief == "invalid" else products_reply()

    @server.every(seconds=0.01)
    async def report(ctx):
        events.append("ran")
        for number in range(20):
            await ctx.send_webhook(HOOK, {"number": number})

    return server


def submit(buyer, **changes):
    return buyer.call("create_media_buy", buy_request(**changes)).handed_off_as


@pytest.mark.parametrize("source", ["argument", "variable", "file", "app"])
def test_each_block_has_a_new_store_and_no_file_is_written(source, monkeypatch):
    url = "sqlite:///real.db"
    if source == "variable":
        monkeypatch.setenv("MCP_STORE_URL", url)
        monkeypatch.setenv("MCP_STORE_ID", "the-real-one")
    if source == "file":
        Path("config.toml").write_text(f'[store]\nurl = "{url}"\n[transport]\nport = 9000\n')
    server = agent(store=url if source == "argument" else None)
    if source == "app":
        create_app(server)
    before, client = set(Path().iterdir()), TestClient(server)
    for _ in range(2):
        with client as buyer:
            assert buyer.call("create_media_buy", buy_request("k" * 16)).outcome == "submitted"
            assert len(asyncio.run(server.tasks.list())) == 1
    assert set(Path().iterdir()) == before


def test_the_server_is_as_it_was_afterwards():
    server = agent(store="memory://")
    asyncio.run(server.shared.put("rates", "video", 12))
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), TestClient(server) as buyer:
        assert buyer.run(server.shared.get("rates", "video")) is None
        asyncio.run(server.shared.put("rates", "video", 1))
        raise ZeroDivisionError
    assert asyncio.run(server.shared.get("rates", "video")) == 12
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def test_the_lifespan_is_entered_once_even_with_other_loops_about():
    server = agent(events := [])
    with TestClient(server) as buyer:
        assert events == ["entered"]
        asyncio.run(server.tasks.approve(submit(buyer)))
        buyer.approve(submit(buyer))
        assert server.state["orders"] == [False, True]
    assert events == ["entered", "left"]


def test_a_lifespan_that_fails_raises_its_cause():
    @asynccontextmanager
    async def lifespan(server):
        raise ConnectionError("no ad server")
        yield

    server = AdcpServer("acme", "1", lifespan=lifespan, store="memory://")
    store = server.store
    with pytest.raises(ConnectionError, match="no ad server"), TestClient(server):
        pass
    assert server.store is store


async def test_blocks_nest_in_an_async_test():
    server = agent()
    with TestClient(server) as outer:
        first = submit(outer)
        with TestClient(server) as inner:
            second, third = submit(outer), submit(inner)
            assert [task.id for task in await server.tasks.list()] == [third]
            assert {task.id for task in outer.tasks} == {first, second}
        assert {task.id for task in await server.tasks.list()} == {first, second}


def test_callers_share_a_store_and_keep_their_own_scopes_and_tasks():
    with TestClient(agent(), principal="ann") as ann:
        bob = ann.as_caller("bob", scopes=["buy"])
        poll = {"task_id": submit(bob)}
        assert [task.principal for task in ann.tasks] == ["bob"]
        assert not bob.call("get_task_status", poll).is_error
        assert ann.call("get_task_status", poll).is_error
        others = ann.as_caller("cy", scopes=[]), ann.as_caller(None)
        outcomes = [each.call("create_media_buy", buy_request()).outcome for each in others]
    assert outcomes == ["SCOPE_INSUFFICIENT", "AUTH_MISSING"]


def test_a_caller_with_no_credentials_gets_only_public_tools():
    with TestClient(agent(), principal=None) as stranger:
        assert stranger.call("get_products", products_request()).outcome == "AUTH_MISSING"
        assert stranger.call("get_adcp_capabilities").outcome == "completed"


def test_webhooks_are_kept_in_order_and_never_sent():
    server = agent(events := [])
    options = HttpTransportOptions(outbound_loopback_only=True)
    with socket.create_server(("127.0.0.1", 0)) as receiver:
        hook = HOOK | {"url": f"http://127.0.0.1:{receiver.getsockname()[1]}/"}
        with TestClient(server, options=options) as buyer:
            buyer.approve(submit(buyer, push_notification_config=hook))
            declined = submit(buyer, push_notification_config=hook)
            buyer.reject(declined, AdcpError("POLICY_VIOLATION", "Not this brand"))
            buyer.run_job("report")
            completed, rejected, *reports = buyer.webhooks
        receiver.setblocking(False)
        with pytest.raises(BlockingIOError):
            receiver.accept()
    assert (completed.url, completed.principal) == (hook["url"], "buyer")
    assert (completed.payload["status"], rejected.payload["status"]) == ("completed", "rejected")
    assert [each.payload["number"] for each in reports] == list(range(20))
    assert events.count("ran") == 1


def test_a_handlers_exception_is_on_the_response_or_raised():
    server = agent()
    with TestClient(server) as buyer:
        crashed = buyer.call("get_products", products_request(brief="crash"))
        invalid = buyer.call("get_products", products_request(brief="invalid"))
    assert (crashed.outcome, crashed.exception.args) == ("SERVICE_UNAVAILABLE", ("rate card",))
    assert "products" in str(invalid.exception)
    with TestClient(server, raise_exceptions=True) as buyer:
        assert buyer.call("get_products", {}).outcome == "VALIDATION_ERROR"
        with pytest.raises(KeyError, match="rate card"):
            buyer.call("get_products", products_request(brief="crash"))


def test_a_handler_can_fail_the_test_itself():
    server = AdcpServer("acme", "1")

    @server.tool
    async def create_media_buy(request):
        pytest.fail("It should not have run")

    with TestClient(server) as buyer:
        with pytest.raises(pytest.fail.Exception, match="should not have run"):
            submit(buyer)
        assert buyer.call("get_adcp_capabilities").outcome == "completed"


def test_a_handler_cannot_change_the_tests_request():
    request = products_request()
    with TestClient(agent()) as buyer:
        buyer.call("get_products", request)
    assert request == products_request()


def test_an_apps_rate_limit_does_not_slow_a_test():
    server = agent()
    create_app(server, HttpTransportOptions(rate_limit_max=2))
    with TestClient(server) as buyer:
        assert all(submit(buyer) for _ in range(5))


def test_misuse_names_the_fix():
    with pytest.raises(RuntimeError, match="with TestClient"):
        TestClient(agent()).call("get_products", build_request("get_products"))
    with pytest.raises(TypeError, match="needs an AdcpServer"):
        TestClient(create_app(agent()))
    with TestClient(agent()) as buyer, pytest.raises(UnknownTool):
        buyer.call("get_signals")
