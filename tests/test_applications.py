"""An app in the places where users put one."""

import asyncio
import gc
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from mangum import Mangum
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount

from adcp_http import AdcpServer, AuthInfo, ConfigError, HttpTransportOptions, create_app
from adcp_http.loading import load_app
from adcp_http.operations.options import SERVERLESS_MARKS
from tests.operations import agent
from tests.operations.agent import TOKEN, Gate
from tests.support import gateway
from tests.support.receiver import Receiver
from tests.support.rpc import Rpc, request, tool_call
from tests.support.samples import buy_reply, buy_request, products_request
from tests.support.stores import until
from tests.support.worker import Worker, free_port


def app_for(store="memory://", **options):
    options = HttpTransportOptions(**{"auth_tokens": {"acme": TOKEN}} | options)
    return create_app(agent.build(store), options)


@pytest.fixture
async def opened():
    apps = []
    yield lambda *args, **options: apps.append(app_for(*args, **options)) or apps[-1]
    for app in apps:
        await app.close()


def test_only_an_adcp_server_is_taken():
    with pytest.raises(TypeError, match="needs an AdcpServer, not dict"):
        create_app({})


async def test_mounted_with_no_lifespan_it_serves_ten_first_requests_at_once(opened, sqlite_url):
    host = Starlette(routes=[Mount("/agent", opened(sqlite_url))])

    async def buy():
        rpc = Rpc("http://localhost/agent", app=host, token=TOKEN)
        await rpc.initialize()
        return (await rpc.call("create_media_buy", buy_request()))["media_buy_id"]

    assert len(set(await asyncio.gather(*(buy() for _ in range(10))))) == 10


async def test_a_second_app_changes_nothing_in_the_first():
    server, booked = AdcpServer("acme-sales", "1"), []

    @server.tool
    async def create_media_buy(request, ctx):
        booked.append(server.store.file.name)
        return buy_reply()

    def app_on(file, **options):
        url, tokens = f"sqlite:///{file}", {"acme": TOKEN}
        return create_app(
            server, HttpTransportOptions(store_url=url, auth_tokens=tokens, **options)
        )

    first, buy = Rpc(app=app_on("a.db"), token=TOKEN), buy_request()
    await first.call("create_media_buy", buy)
    second = Rpc(app=app_on("b.db", adcp_version="3.0"), token=TOKEN)
    assert (await first.call("create_media_buy", buy))["replayed"]
    await first.call("create_media_buy", buy_request(adcp_version="3.2"))
    refused = await second.call("create_media_buy", buy_request(adcp_version="4.0"))
    assert refused["adcp_error"]["details"]["supported_versions"] == ["3.0"]
    await second.call("create_media_buy", buy_request())
    assert booked == ["a.db", "a.db", "b.db"]
    await server.close()


async def test_an_outer_apps_lifespan_starts_delivery_before_any_request(opened, sqlite_url):
    paused = opened(sqlite_url, outbound_loopback_only=True)
    with Receiver(503) as receiver:
        hook = {"url": receiver.url, "operation_id": "op"}
        buy = buy_request(push_notification_config=hook, ext={"hand_off": True})
        task = await paused.server.invoke("create_media_buy", buy, AuthInfo("acme"))
        await paused.server.tasks.complete(task.structured_content["task_id"], buy_reply())
        mounted = opened(sqlite_url, outbound_loopback_only=True)
        host = Starlette(routes=[Mount("/agent", mounted)], lifespan=mounted.lifespan)
        async with host.router.lifespan_context(host):
            [received] = await asyncio.to_thread(receiver.wait)
    assert received.json["status"] == "completed"


async def test_webhooks_go_out_with_no_lifespan(opened):
    app = opened(outbound_loopback_only=True)
    with Receiver() as receiver:
        hook = {"url": receiver.url, "operation_id": "op"}
        buy = buy_request(push_notification_config=hook, ext={"hand_off": True})
        task = await Rpc(app=app, token=TOKEN).call("create_media_buy", buy)
        await app.server.tasks.complete(task["task_id"], buy_reply())
        [received] = await asyncio.to_thread(receiver.wait)
    assert received.json["task_id"] == task["task_id"]


def test_one_app_serves_through_mangum_and_then_under_new_loops(sqlite_url):
    app, buy = app_for(sqlite_url), buy_request()

    async def stream():
        call = tool_call("get_products", products_request(ext={"progress": "x"}), progressToken=1)
        rpc = Rpc(app=app, token=TOKEN)
        await rpc.initialize()
        return await rpc.post(call)

    with closing(asyncio.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        handler = Mangum(app)
        event = gateway.function_url(tool_call("create_media_buy", buy), host="localhost")
        replies = [gateway.content(handler(event, None)) for _ in range(3)]
    assert len({reply["media_buy_id"] for reply in replies}) == 1
    for _ in range(2):
        response = asyncio.run(stream())
        assert response.headers["content-type"] == "text/event-stream"
        assert "notifications/progress" in response.text and '"isError":false' in response.text
    asyncio.run(app.close())


async def test_a_blocked_plain_handler_holds_nobody_else_up(opened, tmp_path):
    rpc, gate = Rpc(app=opened(), token=TOKEN), Gate(tmp_path / "gate")
    await rpc.initialize()
    blocked = asyncio.create_task(rpc.call("get_media_buys", {"ext": gate.ext}))
    await until(gate.is_reached)
    assert await rpc.result(request("ping")) == {}
    assert (await rpc.http.get("http://localhost/health")).json() == {"status": "ok"}
    assert not blocked.done()
    gate.open()
    assert (await blocked)["media_buys"] == []


async def test_discovery_gives_the_address_that_a_trusted_proxy_forwards(opened):
    origin = "https://seller.localhost"
    issuer = f"http://127.0.0.1:{free_port()}"
    rpc = Rpc(app=opened(trust_proxy="loopback", jwt_issuer=issuer, jwt_audience=f"{origin}/mcp"))
    forwarded = {"x-forwarded-proto": "https", "x-forwarded-host": "seller.localhost"}

    async def document(name):
        url = f"http://internal.invalid:8000/.well-known/{name}"
        response = await rpc.http.get(url, headers=forwarded)
        assert "internal" not in response.text
        return response.json()

    card = await document("agent-card.json")
    assert {each["url"] for each in card["supportedInterfaces"]} == {f"{origin}/a2a"}
    assert (await document("oauth-protected-resource/mcp"))["resource"] == f"{origin}/mcp"
    agents = (await document("brand.json"))["agents"]
    assert {each["url"] for each in agents} == {origin + path for path in ("/mcp", "/a2a", "/")}


async def test_a_users_own_route_reads_its_body_behind_the_edge(opened):
    async def echo(request):
        return PlainTextResponse(await request.body())

    app = opened()
    app.add_route("/echo", echo, ["POST"])
    rpc = Rpc(app=app, token=TOKEN)
    response = await rpc.http.post("http://localhost/echo", content="hello", headers=rpc.headers)
    assert (response.text, response.headers["x-frame-options"]) == ("hello", "DENY")


async def test_the_place_of_a_generated_token_is_said_once(opened, capsys):
    http = Rpc(app=opened(auth_tokens={})).http
    for _ in range(2):
        await http.get("http://localhost/health")
    said, file = capsys.readouterr().err, Path(".adcp/token").absolute()
    assert said.count(str(file)) == 1
    assert file.read_text().strip() not in said


async def test_with_the_store_down_it_starts_and_is_alive_but_not_ready(opened):
    app = opened(f"redis://:secret@127.0.0.1:{free_port()}")
    async with app.router.lifespan_context(app):
        http = Rpc(app=app).http
        health, ready = [await http.get(f"http://pod.invalid/{p}") for p in ("health", "ready")]
    assert (health.status_code, ready.status_code) == (200, 503)
    assert "127.0.0.1" not in ready.text


async def test_a_store_that_can_never_work_stops_start_up(opened):
    with closing(sqlite3.connect("other.db")) as other:
        other.executescript("PRAGMA application_id = 7; CREATE TABLE theirs (x)")
    app = opened("sqlite:///other.db")
    with pytest.raises(ConfigError, match=r"other\.db"):
        async with app.router.lifespan_context(app):
            pass


@pytest.mark.parametrize("mark", [*SERVERLESS_MARKS, "MCP_SERVERLESS"])
async def test_a_users_own_app_notices_a_serverless_host(opened, monkeypatch, capsys, mark):
    monkeypatch.setenv(mark, "1")
    with pytest.raises(ConfigError, match="MCP_AUTH_TOKENS"):
        app_for(auth_tokens={})
    rpc, before = Rpc(app=opened(None), token=TOKEN), asyncio.all_tasks()
    await rpc.initialize()
    assert rpc.session_id is None
    assert (await rpc.call("get_products", products_request()))["products"]
    assert '"tool":"get_products"' in capsys.readouterr().err
    refused = await rpc.call("create_media_buy", buy_request())
    assert "MCP_STORE_URL" in refused["adcp_error"]["message"]
    await until(lambda: asyncio.all_tasks() <= before)
    assert not list(Path().iterdir())


def test_a_guess_at_a_serverless_host_is_announced(monkeypatch, caplog):
    monkeypatch.setenv("K_SERVICE", "agent")
    app_for(serverless=True)
    assert not caplog.text
    app_for()
    assert "because K_SERVICE is set" in caplog.text and "webhooks drain" in caplog.text


@pytest.mark.parametrize("kind", [500, Exception])
def test_an_exception_handler_that_would_never_run_is_refused(kind):
    app = app_for()
    app.add_exception_handler(kind, print)
    with pytest.raises(ConfigError, match="exception handler"):
        app.build_middleware_stack()


def test_serverless_can_be_turned_off_and_refuses_what_cannot_work(monkeypatch):
    monkeypatch.setenv("K_SERVICE", "agent")
    assert not HttpTransportOptions(serverless=False).stateless
    with pytest.raises(ConfigError, match="MCP_LEGACY_SSE_ENABLED"):
        HttpTransportOptions(legacy_sse_enabled=True)
    with pytest.raises(ConfigError, match="MCP_STORE_URL"):
        app_for(metrics_token=agent.METRICS_TOKEN)


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ("seller.py", "write it as module:attribute"),
        ("seller.py:server", "write it as module:attribute"),
        ("nowhere:server", "there is no module nowhere"),
        ("json:nothing", "nothing does not exist"),
        ("json:loads", "loads is a function"),
        ("tests.operations.agent:app", "Did you mean tests.operations.agent:server"),
        ("adcp_http:app", "name your own server"),
    ],
)
def test_a_wrong_server_name_is_explained(target, problem, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("MCP_SERVER", target)
    with pytest.raises(ConfigError, match=f"from MCP_SERVER: .*{problem}"):
        load_app(HttpTransportOptions())


@pytest.mark.slow
async def test_hypercorn_finds_the_default_app(tmp_path):
    worker = Worker(tmp_path, MCP_SERVER=agent.NAME, MCP_AUTH_TOKENS=f"acme:{TOKEN}")
    address = f"127.0.0.1:{worker.port}"
    worker.command = [sys.executable, "-m", "hypercorn", "-w", "0", "-b", address, "adcp_http:app"]
    with worker:
        async with Rpc(worker.url, token=TOKEN) as rpc:
            await rpc.initialize()
            assert (await rpc.call("create_media_buy", buy_request()))["media_buy_id"]
    worker.environment["MCP_SERVER"] = "nowhere:server"
    ran = subprocess.run(worker.command, env=worker.environment, capture_output=True, timeout=60)
    assert ran.returncode != 0 and b"there is no module nowhere" in ran.stderr


@pytest.mark.parametrize(("own", "threshold"), [("", 50_000), ("gc.set_threshold(900)", 900)])
def test_a_loaded_agent_collects_less_often_unless_it_says_otherwise(
    own, threshold, tmp_path, monkeypatch
):
    source = f"import gc, adcp_http\nserver = adcp_http.AdcpServer('own', '1')\n{own}"
    (tmp_path / f"collects_{threshold}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    before = gc.get_threshold()
    gc.set_threshold(700)
    try:
        load_app(HttpTransportOptions(server=f"collects_{threshold}:server", auth="none"))
        assert gc.get_threshold()[0] == threshold
    finally:
        gc.set_threshold(*before)


def test_mcp_server_may_name_an_app(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    app = create_app(AdcpServer("own", "1"), authenticate=lambda request: None)
    monkeypatch.setattr(agent, "app", app, raising=False)
    assert load_app(HttpTransportOptions(server="tests.operations.agent:app")) is app
