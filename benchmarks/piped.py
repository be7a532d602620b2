"""Gives orders to ours.py, which makes one call at a time in its own process."""

import json

from benchmarks import wire
from tests.support import gateway


class Lambda:
    def __init__(self, server, cell):
        self.server, self.work, self.connections = server, cell.work, 1

    def run(self, seconds, work=None):
        self.server.send_line(json.dumps({"job": self.job(work or self.work), "seconds": seconds}))
        return json.loads(self.server.read_line())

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
