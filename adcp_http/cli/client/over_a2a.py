"""One tool call over A2A, in the newest version that the agent's card offers."""

import re
import time
import uuid
from contextlib import closing
from typing import Any

from adcp_http.cli.client.connection import Connection
from adcp_http.cli.client.output import Answer, Exit, Failure, Report
from adcp_http.json import Json, as_object, as_objects
from adcp_http.outbound.urls import Url
from adcp_http.transports.a2a.names import CARD_FILES, PROFILE

POLL_SECONDS = 0.5
_METHODS = {
    "1.0": {"send": "SendMessage", "stream": "SendStreamingMessage", "get": "GetTask"},
    "0.3": {"send": "message/send", "stream": "message/stream", "get": "tasks/get"},
}
_UNFINISHED = ("submitted", "working")
_WRAPPERS = ("task", "message", "statusUpdate", "artifactUpdate")


def looks_like_a2a(url: Url) -> bool:
    return _path(url).endswith(("/a2a", *CARD_FILES))


class A2aClient:
    def __init__(self, connection: Connection, report: Report) -> None:
        self._connection = connection
        self._report = report
        self._task_id: Any = None
        self._state = "working"
        self._status_parts: list[Json] = []
        self._result_parts: list[Json] = []

    def call(self, tool: str, request: Json) -> Answer:
        connection, card = self._connection, self._card()
        version, address = _interface_in(card)
        connection.url = connection.resolve(address, "The agent card")
        capabilities = as_object(card.get("capabilities"))
        extensions = [each.get("uri") for each in as_objects(capabilities.get("extensions"))]
        headers = {"A2A-Version": version}
        if in_profile := version == "1.0" and PROFILE in extensions:
            headers["A2A-Extensions"] = PROFILE
        data = {"skill": tool, "input" if in_profile else "parameters": request}
        methods = _METHODS[version]
        method = methods["stream" if capabilities.get("streaming") else "send"]
        self._ask(method, {"message": _message(version, data)}, headers)
        give_up = time.monotonic() + connection.timeout
        while self._state in _UNFINISHED:
            if self._task_id is None or time.monotonic() > give_up:
                raise Failure(Exit.NO_ANSWER, "The agent did not finish the task")
            time.sleep(POLL_SECONDS)
            self._ask(methods["get"], {"id": self._task_id}, headers)
        return self._answer()

    def _card(self) -> Json:
        url = self._connection.url
        path = _path(url)
        bases = dict.fromkeys([path, path.removesuffix("/a2a"), ""])
        paths = [base + name for base in bases for name in CARD_FILES]
        for target in [url.target] if path.endswith(CARD_FILES) else paths:
            if card := self._connection.get(url._replace(target=target)):
                return card
        raise Failure(Exit.NO_ANSWER, f"There is no A2A agent card at {url.origin}{path}")

    def _ask(self, method: str, params: Json, headers: dict[str, str]) -> None:
        with closing(self._connection.ask(method, params, headers)) as messages:
            for message in messages:
                event = as_object(message.get("result"))
                if len(event) == 1 and (name := next(iter(event))) in _WRAPPERS:
                    event = as_object(event[name])
                self._take(event)
                if self._state not in _UNFINISHED:
                    return

    def _take(self, event: Json) -> None:
        self._task_id = event.get("id") or event.get("taskId") or self._task_id
        if "parts" in event:  # A message, where a task was expected.
            self._state, self._result_parts = "completed", as_objects(event["parts"])
        for artifact in as_objects(event.get("artifacts") or [event.get("artifact")]):
            earlier = self._result_parts if event.get("append") else []
            self._result_parts = earlier + as_objects(artifact.get("parts"))
        if status := as_object(event.get("status")):
            state = str(status.get("state")).removeprefix("TASK_STATE_")
            self._state = state.lower().replace("_", "-")
            parts = as_objects(as_object(status.get("message")).get("parts"))
            if self._state == "working" and parts and parts != self._status_parts:
                self._show_progress(parts)
            self._status_parts = parts

    def _show_progress(self, parts: list[Json]) -> None:
        data = as_object(_data_in(parts))
        step = data.get("current_step") or _text_in(parts) or None
        if "percentage" in data:
            self._report(data["percentage"], 100, step)
        else:
            self._report(data.get("progress"), None, step)

    def _answer(self) -> Answer:
        parts = self._status_parts + self._result_parts
        content = _data_in(parts)
        if content is None:
            content = _text_in(parts) or f"The task is {self._state}"
        return Answer(content, self._state != "completed")


def _path(url: Url) -> str:
    return url.target.partition("?")[0].rstrip("/")


def _interface_in(card: Json) -> tuple[str, str]:
    offered = {"0.3": card.get("url")} if "supportedInterfaces" not in card else {}
    for interface in as_objects(card.get("supportedInterfaces")):
        if interface.get("protocolBinding") == "JSONRPC":
            version = re.sub(r"^(\d+\.\d+)\..*", r"\1", str(interface.get("protocolVersion")))
            offered.setdefault(version, interface.get("url"))
    for version in _METHODS:
        if isinstance(address := offered.get(version), str):
            return version, address
    raise Failure(Exit.NO_ANSWER, "The agent card offers neither A2A 1.0 nor 0.3 over JSON-RPC")


def _message(version: str, data: Json) -> Json:
    message: Json = {"messageId": str(uuid.uuid4())}
    if version == "1.0":
        return message | {"role": "ROLE_USER", "parts": [{"data": data}]}
    return message | {"kind": "message", "role": "user", "parts": [{"kind": "data", "data": data}]}


def _data_in(parts: list[Json]) -> Any:
    return next((part["data"] for part in reversed(parts) if part.get("data") is not None), None)


def _text_in(parts: list[Json]) -> str:
    return "\n".join(str(part["text"]) for part in parts if "text" in part)
