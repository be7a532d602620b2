"""The limit: a bare ASGI app that does only the JSON work and the two validations."""

from functools import cache

import msgspec

from adcp_http.core.protocol.schemas import RELEASES, contracts
from benchmarks import handlers
from benchmarks.peers import read_setup, run_uvicorn

setup = read_setup()
encode, decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


@cache
def validators(tool):
    contract = contracts(tool)[RELEASES[-1]]
    return contract.request.validate, contract.response("completed").validate


def call(tool, request):
    validate_request, validate_reply = validators(tool)
    validate_request(request)
    reply = handlers.answer(tool, request)
    validate_reply(reply)
    return encode(reply)


async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    pieces = [await receive()]
    while pieces[-1].get("more_body"):
        pieces.append(await receive())
    if pieces[-1]["type"] == "http.disconnect":
        return
    message = decode(b"".join([piece["body"] for piece in pieces]))
    reply = call(message["params"]["name"], message["params"]["arguments"])
    result = {
        "content": [{"type": "text", "text": reply.decode()}],
        "structuredContent": msgspec.Raw(reply),
    }
    body = encode({"jsonrpc": "2.0", "id": message["id"], "result": result})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    run_uvicorn("benchmarks.peers.limit:app", setup)
