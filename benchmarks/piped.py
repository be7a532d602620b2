"""Load for a contender that is reached through its stdin and stdout."""

import json
import time

from benchmarks import wire
from benchmarks.work import INITIALIZE
from tests.support import gateway


class Stdio:
    """Keeps as many calls in flight as the case has connections."""

    def __init__(self, server, cell):
        self.server, self.work, self.connections = server, cell.work, cell.connections
        self.body = wire.request_for(cell.work, "mcp")[0]
        server.send_line(wire.request_for(INITIALIZE, "mcp")[0])
        wire.check(INITIALIZE, server.read_line())
        server.send_line(wire.text_of(wire.INITIALIZED))

    def _send(self):
        self.server.send_line(wire.numbered(self.body))

    def check(self):
        self._send()
        wire.check(self.work, self.server.read_line())

    def run(self, seconds):
        is_right, verdicts, start = wire.judge(self.work), [], time.perf_counter()
        for _ in range(self.connections):
            self._send()
        while time.perf_counter() - start < seconds:
            verdicts.append(is_right(self.server.read_line()))
            self._send()
        verdicts += [is_right(self.server.read_line()) for _ in range(self.connections)]
        elapsed = time.perf_counter() - start
        return {"calls": len(verdicts), "seconds": elapsed, "wrong": verdicts.count(False)}


class Invoke:
    """Gives orders to in_process.py, which makes one call at a time."""

    def __init__(self, server, cell):
        self.server, self.work, self.connections = server, cell.work, 1

    def job(self, work):
        return {"tool": work.tool, "arguments": work.arguments}

    def run(self, seconds, work=None):
        self.server.send_line(json.dumps({"job": self.job(work or self.work), "seconds": seconds}))
        return json.loads(self.server.read_line())

    def check(self):
        self.work.check(self.run(0)["reply"])


class Lambda(Invoke):
    def job(self, work):
        message = json.loads(wire.request_for(work, "mcp")[0])
        return {"event": gateway.http_api(message, token=wire.TOKEN), "mark": work.mark}

    def check(self, work=None):
        wire.check(work or self.work, self.run(0, work)["reply"])


class Traced(Lambda):
    def job(self, work):
        body, headers = wire.request_for(work, "mcp")
        headers["host"] = "localhost"
        return {"body": wire.numbered(body), "headers": headers, "mark": work.mark}
