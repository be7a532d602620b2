"""Each interface's request for a piece of work, and the check of its first reply."""

import json
import time

from benchmarks.work import SERIAL, Wrong
from tests.support import rpc

TOKEN = "the-benchmarks-own-token"
HEADERS = {
    "accept": rpc.BOTH,
    "content-type": "application/json",
    "authorization": f"Bearer {TOKEN}",
}
REPLAYED = '"replayed":true'
INITIALIZED = rpc.notification("notifications/initialized")


def new_serial():
    """Above any that was used before: no run makes a million calls a second."""
    return time.time_ns() // 1000


def text_of(message):
    return json.dumps(message, separators=(",", ":"), ensure_ascii=False)


def numbered(text, serial=None):
    return text.replace(str(SERIAL), str(serial or new_serial()))


def request_for(work, dialect):
    """The JSON-RPC text, and the headers that go with it."""
    headers = {"mcp-protocol-version": rpc.LATEST_HANDSHAKE}
    if dialect.startswith("a2a"):
        version = dialect.removeprefix("a2a ")
        message, headers = _a2a(work, version), {"a2a-version": version}
    elif work.tool == "initialize":
        message, headers = rpc.initialize(), {}
    else:
        meta = {"progressToken": SERIAL} if work.progress else {}
        message = rpc.tool_call(work.tool, work.arguments, **meta)
    if dialect == "modern":
        message, headers = rpc.modern(message)
    return text_of(message | {"id": SERIAL}), HEADERS | headers


def _a2a(work, version):
    part = {"data": {"skill": work.tool, "parameters": work.arguments}}
    message = {"messageId": f"message-{SERIAL}", "role": "ROLE_USER", "parts": [part]}
    if version == "1.0":
        return rpc.request("SendMessage", {"message": message})
    message |= {"kind": "message", "role": "user", "parts": [part | {"kind": "data"}]}
    return rpc.request("message/send", {"message": message, "configuration": {"blocking": True}})


def marks(work):
    """What each reply of a run must have, and what it must not."""
    needed = [work.mark]
    needed += ["notifications/progress"] * work.progress + [REPLAYED] * work.replayed
    banned = ['"isError":true'] * (not work.refused) + [REPLAYED] * (not work.replayed)
    return needed, banned


def judge(work):
    needed, banned = marks(work)
    return lambda body: all(m in body for m in needed) and not any(m in body for m in banned)


def check(work, body):
    """`body` is JSON or SSE."""
    if not judge(work)(body):
        raise Wrong("wanted {} and none of {} in: {}".format(*marks(work), body[:900]))
    if not body.startswith("{"):
        body = [line[5:] for line in body.split("\n") if line.startswith("data:")][-1]
    work.check(_content(json.loads(body)["result"]))


def _content(result):
    if artifacts := result.get("task", result).get("artifacts"):
        return next(part["data"] for part in artifacts[0]["parts"] if "data" in part)
    return result.get("structuredContent", result)
