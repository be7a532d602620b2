import re
from pathlib import Path

import httpx2

from adcp_http import HttpTransportOptions
from adcp_http.middleware.proxy import KEYWORDS
from adcp_http.settings import spelling_of
from tests.support.docs import examples
from tests.support.nginx import Nginx
from tests.support.programs import ROOT
from tests.support.rpc import request
from tests.support.stack import call, make_stack
from tests.support.worker import Worker

PAGE = "docs/security.md"
TEXT = (ROOT / PAGE).read_text()


def test_the_page_names_real_settings_and_their_defaults():
    known = {spelling_of(field).env for field in HttpTransportOptions.model_fields.values()}
    assert set(re.findall(r"MCP_\w+", TEXT)) <= known
    options = HttpTransportOptions()
    assert options.rate_limit_window_ms == 60_000
    for phrase in (
        f"IPv6 /{options.rate_limit_ipv6_prefix}",
        *(f"`{block.removesuffix('/128')}`" for blocks in KEYWORDS.values() for block in blocks),
    ):
        assert phrase in TEXT


def test_the_table_of_limits_has_every_limit_and_its_default():
    table = TEXT.partition("## Limits")[2].partition("\n## ")[0]
    rows = [line.split("|") for line in table.splitlines() if line.startswith("| ")]
    listed = {name: row[2] for row in rows for name in re.findall(r"MCP_\w+", row[3])}
    for field in HttpTransportOptions.model_fields.values():
        name, default = spelling_of(field).env or "", field.default
        if re.search(r"_MAX(?!_AGE)|_LIMIT$|_PER_|_TIMEOUT|_SLOW_|_SHARE$", name):
            assert name in listed, f"add a row for {name} to the limits in {PAGE}"
            if default and isinstance(default, int | float):
                sizes = (f"{default / 1024**n:g} {unit}iB" for n, unit in enumerate("KMG", 1))
                spellings = (f"{default:,.10g}", f"{default:.0%}", *sizes)
                assert any(each in listed[name] for each in spellings), name


def test_the_proxy_example(tmp_path):
    Path("config.toml").write_text(examples(PAGE, "toml")[0])
    (site,) = examples(PAGE, "nginx")
    with (
        Worker(tmp_path, MCP_STATELESS="true") as worker,
        Nginx(tmp_path, site.replace("http://127.0.0.1:8000", worker.url)) as nginx,
    ):
        served, refused = (
            httpx2.post(
                f"{nginx.url}/mcp", json=request("ping"), headers={"host": host}, timeout=60
            )
            for host in ("ads.example.com", "other.invalid")
        )
    assert (served.status_code, refused.status_code) == (200, 403)
    assert served.headers["strict-transport-security"].startswith("max-age=31536000")


async def test_the_example_routes():
    example = {}
    exec(examples(PAGE, "python")[0], example)
    app = example["app"]
    bearer = {"authorization": f"Bearer {app.stack.token_file.read_text().strip()}"}
    assert (await call(app, "/private", method="GET")).status == 401
    assert (await call(app, "/private", bearer, method="GET")).body == b"default"
    assert (await call(app, "/open", method="GET")).body == b"a stranger"
    assert (await call(app, "/report", bearer, method="GET")).status == 403
    await app.close()


async def test_the_example_limits(monkeypatch):
    example = {}
    exec("\n".join(examples(PAGE, "python")), example)
    app = example["app"]
    statuses = [(await call(app, "/quote", method="GET")).status for _ in range(21)]
    assert statuses == [200] * 20 + [429]
    await app.close()
    monkeypatch.setenv(*re.search(r"`(MCP_RATE_LIMIT_MAX)=(.+?)`", TEXT).groups())
    assert (await call(make_stack())).headers["ratelimit-policy"] == "20;w=60"


async def test_the_browser_example():
    Path("config.toml").write_text(examples(PAGE, "toml")[1])
    reply = await call(make_stack(), headers={"origin": "https://planner.example.com"})
    assert reply.headers["access-control-allow-origin"] == "https://planner.example.com"
    policy = set(reply.headers["content-security-policy"].split(";"))
    assert {"script-src 'none'", "connect-src 'self'", "object-src 'none'"} <= policy
