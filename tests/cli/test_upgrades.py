"""Requests that offer another protocol, as Java's default client does."""

import json
import socket
from http.client import HTTPResponse

import pytest

from tests.operations.agent import SETTINGS
from tests.support.operating import Served
from tests.support.rpc import initialize
from tests.support.worker import Worker

BODY = json.dumps(initialize()).encode()
HEAD = (
    b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
)
SIZED = HEAD + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("served"), **SETTINGS) as worker:
        yield worker


def connect(worker):
    connection = socket.create_connection(("127.0.0.1", worker.port), 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def answer(connection, request, piece=10_000):
    for start in range(0, len(request), piece):
        connection.sendall(request[start : start + piece])
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


@pytest.mark.parametrize("piece", [1, 10_000])
def test_serve_answers_as_if_nothing_was_offered(served, piece):
    with connect(served) as connection:
        usual = answer(connection, SIZED.replace(b"Upgrade: h2c\r\n", b""))
        assert usual[0] == 200
        for request in (SIZED, CHUNKED, SIZED.replace(b"h2c", b"websocket")):
            assert answer(connection, request, piece) == usual
        assert answer(connection, SIZED.replace(b": Upgrade,", b": close, Upgrade,")) == usual
    assert "upgrade" not in served.log.lower()


def test_a_tunnel_is_refused(served):
    with connect(served) as connection:
        assert answer(connection, b"CONNECT localhost:1 HTTP/1.1\r\n\r\n")[0] == 400


def test_plain_uvicorn_names_the_cause_and_the_fix(tmp_path):
    with Worker(tmp_path, **SETTINGS) as worker:
        for request in (SIZED, CHUNKED):
            with connect(worker) as connection:
                status, body = answer(connection, request)
            assert status == 400 and b"Upgrade header" in body and b"--http h11" in body
