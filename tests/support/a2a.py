"""A2A as it goes over the wire, in both versions."""

import json
import uuid
from contextlib import asynccontextmanager

import anyio
import httpx2

from adcp_http import HttpTransportOptions, create_app

PROFILE = "https://adcontextprotocol.org/extensions/adcp/v3"
TOKENS = "ann:ann-token,bob:bob-token"
METHODS = {
    "send": ("message/send", "SendMessage"),
    "stream": ("message/stream", "SendStreamingMessage"),
    "get": ("tasks/get", "GetTask"),
    "cancel": ("tasks/cancel", "CancelTask"),
    "subscribe": ("tasks/resubscribe", "SubscribeToTask"),
    "set_hook": ("tasks/pushNotificationConfig/set", "CreateTaskPushNotificationConfig"),
    "get_hook": ("tasks/pushNotificationConfig/get", "GetTaskPushNotificationConfig"),
    "list_hooks": ("tasks/pushNotificationConfig/list", "ListTaskPushNotificationConfigs"),
    "delete_hook": ("tasks/pushNotificationConfig/delete", "DeleteTaskPushNotificationConfig"),
}


@asynccontextmanager
async def serving(server, **options):
    """An HTTP client for an app in this process."""
    usual = {"auth_tokens": TOKENS, "store_url": "memory://", "outbound_loopback_only": True}
    app = create_app(server, HttpTransportOptions(**usual | options))
    transport = httpx2.ASGITransport(app)
    try:
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
            yield http
    finally:
        await app.close()


def state_of(task):
    return task["status"]["state"].removeprefix("TASK_STATE_").lower()


def data_of(task):
    return task["artifacts"][0]["parts"][-1]["data"]


class A2a:
    def __init__(self, http, version="1.0", caller="ann", *, profile=False):
        self.http, self.version, self.is_new = http, version, version == "1.0"
        self.headers = {"A2A-Version": version}
        if caller:
            self.headers["Authorization"] = f"Bearer {caller}-token"
        if profile:
            self.headers["A2A-Extensions"] = PROFILE

    def envelope(self, action, params):
        method = METHODS[action][self.is_new] if action in METHODS else action
        return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}

    def message(self, skill, arguments, *, at_once=False, hook=None, **fields):
        part, configuration = {"data": {"skill": skill, "input": arguments}}, {}
        message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [part]}
        if not self.is_new:
            message |= {"kind": "message", "role": "user", "parts": [part | {"kind": "data"}]}
        if at_once:
            configuration |= {"returnImmediately": True} if self.is_new else {"blocking": False}
        if hook is not None:
            name = "taskPushNotificationConfig" if self.is_new else "pushNotificationConfig"
            configuration[name] = hook
        params = {"message": message | fields}
        return params | {"configuration": configuration} if configuration else params

    async def post(self, action, params):
        return await self.http.post(
            "/a2a", json=self.envelope(action, params), headers=self.headers
        )

    async def result(self, action, params):
        reply = (await self.post(action, params)).json()
        assert "result" in reply, reply
        return reply["result"]

    async def error(self, action, params):
        reply = await self.post(action, params)
        assert (reply.status_code, reply.json()["id"]) == (200, 7), reply.text
        return reply.json()["error"]

    def unwrap(self, event):
        return event["task"] if self.is_new else event

    async def send(self, skill, arguments, **how):
        return self.unwrap(await self.result("send", self.message(skill, arguments, **how)))

    async def get(self, task):
        return await self.result("get", {"id": task["id"]})

    async def wait(self, task, condition=lambda task: state_of(task) != "working"):
        with anyio.fail_after(60):
            while not condition(task := await self.get(task)):
                await anyio.sleep(0.03)
        return task

    @asynccontextmanager
    async def events(self, action, params):
        """Yields an iterator of (kind, event), with kinds as 1.0 spells them."""

        async def read(response):
            async for event in httpx2.EventSource(response):
                result = json.loads(event.data)["result"]
                if self.is_new:
                    yield next(iter(result.items()))
                else:
                    yield result["kind"].replace("-update", "Update"), result

        body = self.envelope(action, params)
        async with self.http.stream("POST", "/a2a", json=body, headers=self.headers) as response:
            yield read(response)
