"""Who gets in, and what the console's credentials cannot do."""

import subprocess
import sys

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse

from adcp_http import HttpTransportOptions, create_app, public
from adcp_http.core import operators
from adcp_http.seller import Seller
from tests.console import agent
from tests.support.console import OPERATOR, PASSWORD, VIEWER, desk, routes_of
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import products_request
from tests.support.worker import environment

BUYER = {"authorization": "Bearer acme-secret-token"}


@pytest.mark.parametrize("build", [agent.build, lambda store: Seller(store=store)])
async def test_each_route_refuses_a_stranger_and_a_buyer_and_each_action_a_viewer(make_app, build):
    app = await make_app(build("memory://"), anonymous_share=1)
    stored = await app.server.buyers.add("initech")
    as_cookie = {"cookie": f"adcp_console={stored.token}"}
    routes = routes_of(app)
    assert {("GET", "/tasks/x"), ("POST", "/tasks/x/approve")} < set(routes)
    async with desk(app, None) as outsider, desk(app, VIEWER) as viewer:
        ticket = viewer.page.form("Sign out").fields
        for method, path in routes:
            for headers in {}, BUYER, {"authorization": f"Bearer {stored.token}", **as_cookie}:
                reply = await outsider.http.request(
                    method, f"/console{path}", headers=headers, follow_redirects=False
                )
                assert reply.headers["location"].startswith("/console/sign-in"), path
                assert reply.content == b""
            if method == "POST" and path != "/password":
                reply = await viewer.http.post(f"/console{path}", data=ticket)
                assert reply.status_code == 403 and "is view-only" in reply.text, path


async def test_open_access_for_buyers_does_not_open_the_console(make_app):
    async with desk(await make_app(auth="none"), None) as at:
        assert (await at.go("/buyers")).response.url.path == "/console/sign-in"


async def test_an_operators_credentials_call_no_tool(app):
    call = tool_call("get_products", products_request())
    async with desk(app) as at, Rpc(app=app) as rpc:
        token = at.http.cookies["adcp_console"]
        for headers in {"cookie": f"adcp_console={token}"}, {"authorization": f"Bearer {token}"}:
            assert (await rpc.post(call, headers=headers)).status_code == 401
        rpc.http.auth = OPERATOR, PASSWORD
        assert (await rpc.post(call)).status_code == 401
        for path in "/console/mcp", "/console/%2e%2e/mcp", "/console//mcp":
            assert (await at.http.post(path, json=call)).status_code == 403


async def test_it_is_404_until_there_is_an_operator_and_after_the_last_has_gone(app):
    async with desk(app) as at:
        for name in OPERATOR, VIEWER:
            await app.server.operators.remove(name)
        for path in "", "/sign-in", "/static/console.css":
            assert (await at.go(path)).status == 404
        await app.server.operators.add(OPERATOR, PASSWORD)
        # The same name and password, and yet the earlier sign-in has ended.
        assert (await at.go("")).response.url.path == "/console/sign-in"
        assert "Home" in (await at.sign_in(" Ana ")).text


@pytest.mark.slow
def test_an_agent_with_no_operator_imports_none_of_it():
    script = """if True:
        import asyncio, sys, adcp_http
        from tests.support.stack import call
        async def main():
            assert (await call(adcp_http.app, "/console", method="GET")).status == 404
            await adcp_http.app.close()
        asyncio.run(main())
        print([m for m in sys.modules if "console" in m or m in ("jinja2", "argon2")])
    """
    ran = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True)
    assert ran.stdout.strip() == b"[]", ran.stderr


async def test_a_route_of_the_users_own_at_that_path_stays():
    app = create_app(agent.build("memory://"), HttpTransportOptions(auth="none"))
    app.add_route("/console", public(lambda request: PlainTextResponse("mine")))
    async with desk(app, None) as at:
        assert (await at.go("")).response.text == "mine"
    await app.close()


async def test_guesses_are_counted_over_all_workers_and_lock_nobody_else_out(make_app):
    apps = [await make_app(trust_proxy="loopback", anonymous_share=1) for _ in range(2)]

    async def sign_in(app, address, password):
        async with desk(app, None, headers={"x-forwarded-for": address}) as at:
            return (await at.sign_in(OPERATOR, password)).status

    for guess in range(operators.GUESSES_BY_ADDRESS):
        assert await sign_in(apps[guess % 2], "192.0.2.1", "wrong") == 403
    assert await sign_in(apps[0], "192.0.2.1", PASSWORD) == 429
    assert await sign_in(apps[0], "192.0.2.2", PASSWORD) == 200


async def test_guesses_from_many_addresses_are_counted_by_name_and_right_ones_not(app, monkeypatch):
    monkeypatch.setattr(operators, "GUESSES_BY_NAME", 2)
    sign_in = app.server.operators.sign_in
    for _ in range(3):
        assert await sign_in(OPERATOR, PASSWORD, client="home")
    assert [await sign_in(OPERATOR, "wrong", client=client) for client in "ab"] == [None, None]
    with pytest.raises(operators.TooManyGuesses):
        await sign_in(OPERATOR, PASSWORD, client="c")
    assert await sign_in(VIEWER, PASSWORD, client="c")


@pytest.mark.parametrize("name", [OPERATOR, VIEWER])
async def test_an_operator_changes_their_own_password_which_ends_their_sign_ins(app, name):
    new = " a much longer one "
    async with desk(app, name) as at, desk(app, name) as elsewhere:
        for old, typed, again, problem in [
            ("wrong", new, new, "not your current password"),
            (PASSWORD, new, new.strip(), "differ"),
            (PASSWORD, "short", "short", "12 characters"),
        ]:
            await at.go("/password")
            refused = await at.press("Change password", old=old, new=typed, again=again)
            assert refused.status == 422 and problem in refused.text
            assert PASSWORD not in refused.response.text
        done = await at.press("Change password", old=PASSWORD, new=new, again=new)
        assert "Sign in with your new password" in done.text
        assert (await elsewhere.go("")).response.url.path == "/console/sign-in"
        assert (await at.sign_in(name, PASSWORD)).status == 403
        home = await at.sign_in(name, new)
        assert "has been changed" in home.text and ("View only" in home.text) == (name == VIEWER)
    [action] = await app.server.actions.list(action="operators.change_password")
    assert action.operator == action.target == name


async def test_a_wrong_current_password_counts_as_a_guess(app, monkeypatch):
    monkeypatch.setattr(operators, "GUESSES_BY_ADDRESS", 1)
    new = {"new": "a much longer one", "again": "a much longer one"}
    async with desk(app) as at:
        await at.go("/password")
        await at.press("Change password", old="wrong", **new)
        assert "Too many" in (await at.press("Change password", old=PASSWORD, **new)).text


async def test_a_guard_refuses_a_browser_with_a_page_and_only_at_the_console(make_app):
    app = await make_app(body_size_limit=100_000, rate_limit_max=8)
    async with desk(app, headers={"accept": "text/html,*/*"}) as at:
        await at.go("/notes")
        large = await at.press("Import", {"file": ("notes.txt", b"x" * 100_001)})
        assert large.status == 413 and "That file is too large" in large.text
        for _ in range(8):
            limited = await at.go("/notes")
        assert limited.status == 429 and "Too many requests" in limited.text
        assert "retry-after" in limited.response.headers
        assert (await at.http.get("/mcp")).headers["content-type"] == "application/json"


async def test_a_buyers_own_limit_does_not_lift_its_addresss_at_the_console(make_app):
    app = await make_app(rate_limit_max=2)
    token = (await app.server.buyers.add("nike", limit="100/minute")).token
    async with desk(app, None, headers={"authorization": f"Bearer {token}"}) as at:
        assert [(await at.go("/sign-in")).status for _ in range(3)] == [200, 200, 429]


async def test_the_store_holds_no_password_and_no_token(app):
    async with desk(app) as at:
        held = repr(await app.server.store.scan("", limit=1000))
        assert "$argon2id$" in held
        assert PASSWORD not in held and at.http.cookies["adcp_console"] not in held


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://partner.example"},
        {"origin": "null"},
        {"origin": "http://localhost:8001"},
        {"origin": "http://localhost", "sec-fetch-site": "same-site"},
    ],
)
async def test_no_other_origin_can_post_or_read_whatever_cors_allows(make_app, headers):
    app = await make_app(cors_origin=["https://partner.example"], cors_credentials=True)
    async with desk(app) as at:
        form = (await at.go("/notes")).form("Add")
        at.http.headers.update(headers)
        refused = await at.send(form, text="forged")
        assert refused.status == 403 and "another site" in refused.text
        assert "access-control-allow-origin" not in refused.response.headers
        signing_in = {"name": OPERATOR, "password": PASSWORD}
        assert (await at.http.post("/console/sign-in", data=signing_in)).status_code == 403
    assert not await app.server.shared.list("notes")


async def test_behind_a_proxy_its_own_origin_posts_to_the_console_and_still_not_to_mcp(make_app):
    app = await make_app(trust_proxy="loopback")
    headers = {"x-forwarded-proto": "https", "origin": "https://ads.example"}
    async with desk(app, url="https://ads.example", headers=headers) as at:
        await at.go("/notes")
        assert "Noted" in (await at.press("Add", text="hello")).text
        assert (await at.http.post("/mcp", json={}, headers=BUYER)).status_code == 403
    async with desk(app, None, url="http://rebound.example") as at:
        assert (await at.go("/sign-in")).status == 403


async def test_only_an_operator_may_send_a_large_body(app):
    files = {"file": ("notes.txt", b"x" * 100_000)}
    async with desk(app) as at, desk(app, None) as stranger:
        form = (await at.go("/notes")).form("Import")
        assert "Your sign-in has ended" in (await stranger.send(form, files)).text
        assert (await stranger.http.post("/console/sign-in", files=files)).status_code == 401
        assert "1 new" in (await at.send(form, files)).text


@pytest.mark.parametrize(
    "wanted", ["//other.example", "https://other.example", "/../mcp", "/%2e./"]
)
async def test_signing_in_leads_nowhere_but_into_the_console(app, wanted):
    async with desk(app) as at:
        reply = await at.http.get(
            "/console/sign-in", params={"next": wanted}, follow_redirects=False
        )
    assert reply.headers["location"] in ("/console", "/console//other.example")


async def test_the_agents_options_do_not_loosen_its_policy_and_only_a_preview_does(make_app):
    app = await make_app(helmet_csp="script-src 'unsafe-inline'")
    await app.server.shared.put("notes", "a", {"id": "a", "text": "b"})
    async with desk(app) as at:
        for link, page in (await at.crawl()).items():
            [policy] = page.response.headers.get_list("content-security-policy")
            is_preview = link.endswith("/preview")
            assert policy.startswith("sandbox allow-scripts;") == is_preview
            assert ("unsafe" in policy) == is_preview
            assert page.response.headers["cache-control"] == "no-store"


async def test_mounted_under_a_prefix(app, order):
    task = await order()
    async with desk(Starlette(routes=app.mounted_at("/sales")), prefix="/sales") as at:
        assert [cookie.path for cookie in at.http.cookies.jar] == ["/sales/console"]
        for page in (await at.crawl()).values():
            for _, given in page.tags:
                address = given.get("href") or given.get("src") or given.get("action") or "#"
                assert address.startswith(("/sales/console", "#"))
        await at.go(f"/tasks/{task}")
        await at.press("Approve")
        assert "Approved" in (await at.press("Yes, approve")).text
        await at.go("/buyers")
        assert "http://localhost/sales/mcp" in (await at.press("Add buyer", name="initech")).text
