"""A webhook receiver on loopback. The agent needs MCP_OUTBOUND_LOOPBACK_ONLY=true to reach it."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.worker import wait_for


@dataclass
class Received:
    method: str
    url: str
    headers: dict  # by lower-case name
    body: bytes
    status: int | None = None

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """`with Receiver(503, 503) as receiver:` answers 503 twice at `receiver.url`, then 200.

    `answer(received)` may decide instead. An answer is a status, or (status, headers, body).
    It runs in a thread of its own, so it may block. `tls` is a server-side SSLContext.
    """

    def __init__(self, *first_answers, answer=None, tls=None):
        script = iter(first_answers)
        self.answer = answer or (lambda received: next(script, 200))
        self.requests = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.receiver = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/hook"

    @property
    def accepted(self):
        return [request for request in self.requests if request.status in range(200, 300)]

    def wait(self, count=1, seconds=60):
        """Blocks until `count` requests were accepted. In async tests, use asyncio.to_thread."""
        wait_for(lambda: len(self.accepted) >= count, f"{count} webhooks", seconds)
        return self.accepted

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server.receiver
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers.get("content-length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The sender was killed.
            return
        received = Received(self.command, receiver.origin + self.path, headers, body)
        receiver.requests.append(received)
        answer = receiver.answer(received)
        received.status, headers, body = (answer, {}, b"") if isinstance(answer, int) else answer
        with suppress(OSError):
            self.send_response(received.status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass
