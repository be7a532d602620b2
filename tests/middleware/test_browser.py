"""CORS as headless Chromium applies it."""

import json
import queue
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support.programs import program
from tests.support.rpc import initialize, tool_call
from tests.support.samples import products_request
from tests.support.worker import Worker, free_port

pytestmark = pytest.mark.slow

PAGE = """<!doctype html><script type="module">
const {agent, hello, search} = SETTINGS;
let session = null;

async function post(message, token) {
  const headers = {"Content-Type": "application/json", "Accept": "application/json"};
  if (token) headers["Authorization"] = `Bearer ${token}`;
  if (session) headers["Mcp-Session-Id"] = session;
  try {
    const reply = await fetch(agent, {method: "POST", headers, body: JSON.stringify(message)});
    session ??= reply.headers.get("Mcp-Session-Id");
    const readable = Object.fromEntries(reply.headers);
    return {status: reply.status, headers: readable, body: await reply.json()};
  } catch (error) {
    return {blocked: error.name};
  }
}

// A form-like POST needs no preflight, so only the server can stop it.
if (location.hostname !== "localhost") {
  await fetch(agent, {method: "POST", mode: "no-cors", body: "{}"}).catch(() => {});
}
const seen = [
  await post(hello, "secret"),
  await post(search, "secret"),
  await post(search, "wrong"),
  await post(search, "secret"),
];
await fetch("/", {method: "POST", body: JSON.stringify(seen)});
</script>"""


@contextmanager
def site(port, page):
    """Serves the page, and yields a queue of what it posts back."""
    reports = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(page.encode())

        def do_POST(self):
            reports.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield reports
        server.shutdown()


def visit(url, reports, profile):
    flags = [
        "--headless",
        "--no-sandbox",  # it cannot start as root otherwise
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
        f"--user-data-dir={profile}",
    ]
    browser = psutil.Popen([program("chromium"), *flags, url], stderr=subprocess.DEVNULL)
    try:
        return reports.get(timeout=90)
    finally:
        family = [browser, *browser.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        browser.wait()


def test_only_a_page_on_an_allowed_origin_can_call(tmp_path):
    port = free_port()
    with Worker(
        tmp_path,
        MCP_CORS_ORIGIN=f"HTTP://localhost:{port}/",
        MCP_AUTH_TOKENS="acme:secret",
        MCP_RATE_LIMIT_MAX=3,
        MCP_RATE_LIMIT_WINDOW_MS=3_600_000,
    ) as worker:
        search = tool_call("get_products", products_request())
        settings = {"agent": f"{worker.url}/mcp", "hello": initialize(), "search": search}
        with site(port, PAGE.replace("SETTINGS", json.dumps(settings))) as reports:
            foreign = visit(f"http://127.0.0.1:{port}/", reports, tmp_path / "foreign")
            allowed = visit(f"http://localhost:{port}/", reports, tmp_path / "allowed")

    assert foreign == [{"blocked": "TypeError"}] * 4
    assert '"POST /mcp HTTP/1.1" 403' in worker.log
    hello, found, refused, limited = allowed
    assert [reply["status"] for reply in allowed] == [200, 200, 401, 429]
    assert hello["headers"]["mcp-session-id"]
    assert found["body"]["result"]["structuredContent"]["products"]
    assert "invalid_token" in refused["headers"]["www-authenticate"]
    assert int(limited["headers"]["retry-after"]) > 0
    assert limited["body"]["error"]["data"]["adcp_error"]["code"] == "RATE_LIMITED"
