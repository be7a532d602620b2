"""Load over HTTP, from wrk."""

import math
import os
import signal
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from adcp_http.signing import sign_request
from adcp_http.signing.keys import Key
from benchmarks import wire
from benchmarks.contenders import OURS, PYTHON
from benchmarks.stage import AUDIENCE
from benchmarks.work import INITIALIZE, SERIAL, Wrong
from tests.support.programs import program

SCRIPT = Path(__file__).with_name("load.lua")
SIGNED_A_SECOND = 2_500, 15_000
"""More than a peer can take, and than we can. Each works once, so too few give wrong replies."""


class Wrk:
    def __init__(self, server, cell):
        self.server, self.work, self.connections = server, cell.work, cell.connections
        self.body, self.headers = wire.request_for(cell.work, cell.dialect)
        path = "/mcp"
        if cell.dialect.startswith("a2a"):
            path = "/" if server.contender == PYTHON else "/a2a"
        self.url = (server.nginx if cell.nginx else server).url + path
        self._tls = cell.nginx and server.nginx.tls
        self._key = None
        if cell.setup.auth == "jwt":
            token = server.stage.service("issuer").token(aud=AUDIENCE, exp=int(time.time()) + 3600)
            self.headers["authorization"] = f"Bearer {token}"
        if cell.setup.auth == "signed":
            self._key = Key(server.stage.signing_key)
            del self.headers["authorization"]
        if server.setup.mode == "session" and cell.work is not INITIALIZE:
            self._shake_hands()
        if cell.work.replayed:
            self._post(self.body, self.headers)

    def _shake_hands(self):
        response = self._post(*wire.request_for(INITIALIZE, "mcp"))
        wire.check(INITIALIZE, response.text)
        if session := response.headers.get("mcp-session-id"):
            self.headers["mcp-session-id"] = session
        self._post(wire.text_of(wire.INITIALIZED), self.headers)

    def _post(self, text, headers):
        body = wire.numbered(text).encode()
        # With no TLS there is nothing to verify, and loading certificates would take time.
        with httpx2.Client(verify=self._tls, trust_env=False, timeout=120) as http:
            return http.post(self.url, content=body, headers=self._signed(headers, body))

    def _signed(self, headers, body):
        return sign_request("POST", self.url, headers, body, self._key) if self._key else headers

    def check(self):
        wire.check(self.work, self._post(self.body, self.headers).text)

    def _raw(self, text):
        body, url = text.encode(), urlsplit(self.url)
        headers = {"host": url.netloc, "content-length": len(body)}
        headers |= self._signed(self.headers, body)
        lines = [f"POST {url.path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        return "\r\n".join(lines).encode() + body

    def _requests(self, seconds):
        if not self._key:
            return self._raw(self.body)
        count = int(SIGNED_A_SECOND[self.server.contender == OURS] * (seconds + 0.3))
        return b"\0".join(self._raw(wire.numbered(self.body)) for _ in range(count))

    def run(self, seconds):
        file = self.server.folder / "requests"
        file.write_bytes(self._requests(seconds))
        needed, banned = wire.marks(self.work)
        command = [program("wrk"), "-t1", f"-c{self.connections}", f"-d{math.ceil(seconds)}"]
        command += ["--timeout", "60", "-s", SCRIPT, self.url, "--", file]
        command += [str(SERIAL), str(wire.new_serial())]
        command += [f"+{mark}" for mark in needed] + [f"-{mark}" for mark in banned]
        *figures, example = _output(command, seconds).split(" ", 5)
        calls, microseconds, p99, wrong, lost = map(int, figures)
        return {
            "calls": calls,
            "seconds": microseconds / 1e6,
            "p99": p99 / 1000,
            "wrong": wrong + lost,
            "example": example.strip() or f"{lost} connections failed",
        }


def _output(command, seconds):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, preexec_fn=_keep_to_last_core) as wrk:
        output = wrk.stdout.readline()
        if seconds % 1:  # wrk counts whole seconds, but reports when interrupted.
            time.sleep(seconds)
            wrk.send_signal(signal.SIGINT)
        output = (output + wrk.stdout.read()).decode(errors="replace")
    if "RESULT " not in output:
        raise Wrong(f"wrk failed: {output}")
    return output.partition("RESULT ")[2]


def _keep_to_last_core():
    """The servers stay free, since Node compiles and collects garbage on other threads."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
