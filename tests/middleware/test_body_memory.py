"""Bodies that are still arriving share a bounded amount of memory."""

import asyncio
import json

import pytest

from tests.support.stack import BEARER, call, http_scope, make_stack

OTHER = {"authorization": "Bearer other-secret"}


class Upload:
    """Sends the start of a body, and the rest only when told to."""

    def __init__(self, app, headers, size):
        self.pieces, self.sent = asyncio.Queue(), []
        self.pieces.put_nowait({"type": "http.request", "body": b"x" * size, "more_body": True})
        self.task = asyncio.create_task(app(http_scope("/", headers), self.pieces.get, self._send))

    async def _send(self, message):
        self.sent.append(message)

    async def finish(self):
        self.pieces.put_nowait({"type": "http.request", "body": b""})
        await self.task
        return self.sent[0]["status"], json.loads(self.sent[1]["body"])


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setenv("MCP_BODY_MEMORY_LIMIT", "10000")
    return make_stack(body_size_limit=5000, auth_tokens="acme:acme-secret,other:other-secret")


@pytest.mark.parametrize("headers", [{}, OTHER], ids=["strangers", "another caller"])
async def test_bodies_that_never_end_give_way_to_a_buyer(stack, headers):
    early = Upload(stack, BEARER, 1000)
    stalled = [Upload(stack, headers, 1000) for _ in range(50)]
    await asyncio.sleep(0)
    assert (await call(stack, "/", BEARER, chunks=[b"x" * 1000] * 3))["size"] == 3000

    outcomes = [await upload.finish() for upload in stalled]
    assert [status for status, _ in outcomes] == [503] * 44 + [200] * 6
    assert "MCP_BODY_MEMORY_LIMIT" in outcomes[0][1]["message"]
    assert (await early.finish())[1]["size"] == 1000


async def test_a_body_gives_its_room_back_however_it_ends(stack):
    for _ in range(5):
        assert (await call(stack, "/", BEARER, chunks=[b"x" * 2000] * 2)).status == 200
        assert (await call(stack, "/", BEARER, chunks=[b"x" * 2000] * 3)).status == 413
        assert (await call(stack, "/", BEARER, chunks=[b"x" * 4000], complete=False)).status == 400
    uploads = [Upload(stack, BEARER, 5000) for _ in range(2)]
    assert [(await upload.finish())[0] for upload in uploads] == [200, 200]
