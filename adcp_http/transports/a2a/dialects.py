"""How A2A 0.3 and 1.0 spell the same things."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from adcp_http.json import Json
from adcp_http.transports.a2a.tasks import Hook, Task, random_id


class Dialect(ABC):
    version: str
    methods: ClassVar[dict[str, str]]
    """Each JSON-RPC method, with our name for what it does."""
    agent_role: str
    inline_hook: str
    """The member of a message's `configuration` that asks for push notifications."""
    hook_names: tuple[str, str]
    """The parameters that name a task, and one of its push configurations."""
    nothing: ClassVar[Json | None]
    """The result of a method that has none."""

    @abstractmethod
    def state(self, state: str) -> str: ...

    @abstractmethod
    def tagged(self, kind: str, fields: Json) -> Json:
        """Marks an object with its kind, in the version that does so."""

    @abstractmethod
    def event(self, kind: str, fields: Json) -> Json:
        """An object as the result of a send, in a stream or in a push."""

    @abstractmethod
    def returns_at_once(self, configuration: Json) -> bool: ...

    @abstractmethod
    def hook_to_set(self, params: Json) -> Any: ...

    @abstractmethod
    def schemes_in(self, authentication: Json) -> Any: ...

    @abstractmethod
    def hook(self, task: Task, hook: Hook) -> Json:
        """A push configuration, without its token and credentials."""

    @abstractmethod
    def hooks(self, task: Task) -> Any: ...

    def task(self, task: Task) -> Json:
        fields: Json = {"id": task.id, "contextId": task.context_id, "status": self._status(task)}
        if task.has_result:
            fields["artifacts"] = [self._artifact(task)]
        return self.tagged("task", fields)

    def task_event(self, task: Task) -> Json:
        return self.event("task", self.task(task))

    def updates(self, task: Task) -> list[Json]:
        """The events that bring a stream up to the task's present state."""
        ids = {"taskId": task.id, "contextId": task.context_id}
        status = self.event("statusUpdate", self._status_update(task, ids))
        if not task.has_result:
            return [status]
        artifact = {**ids, "artifact": self._artifact(task), "lastChunk": True}
        return [self.event("artifactUpdate", artifact), status]

    def artifact(self, result: Any) -> Json:
        return {"artifactId": "adcp-result", "parts": [self.tagged("data", {"data": result})]}

    def _artifact(self, task: Task) -> Json:
        artifact = self.artifact(task.result)
        if task.handed_off_as is not None:
            artifact["metadata"] = {"adcp_task_id": task.handed_off_as}
        return artifact

    def _status_update(self, task: Task, ids: Json) -> Json:
        return {**ids, "status": self._status(task)}

    def _status(self, task: Task) -> Json:
        status: Json = {"state": self.state(task.state), "timestamp": task.timestamp}
        if task.progress is not None:
            message = {
                "messageId": random_id(),
                "taskId": task.id,
                "contextId": task.context_id,
                "role": self.agent_role,
                "parts": [self.tagged("data", {"data": task.progress})],
            }
            status["message"] = self.tagged("message", message)
        return status


class Version03(Dialect):
    version = "0.3"
    methods: ClassVar = {
        "message/send": "send",
        "message/stream": "stream",
        "tasks/get": "get",
        "tasks/cancel": "cancel",
        "tasks/resubscribe": "subscribe",
        "tasks/pushNotificationConfig/set": "set_hook",
        "tasks/pushNotificationConfig/get": "get_hook",
        "tasks/pushNotificationConfig/list": "list_hooks",
        "tasks/pushNotificationConfig/delete": "delete_hook",
        "agent/getAuthenticatedExtendedCard": "extended_card",
    }
    agent_role = "agent"
    inline_hook = "pushNotificationConfig"
    hook_names = ("id", "pushNotificationConfigId")
    nothing = None

    def state(self, state: str) -> str:
        return state

    def tagged(self, kind: str, fields: Json) -> Json:
        fields["kind"] = kind
        return fields

    def event(self, kind: str, fields: Json) -> Json:
        return self.tagged(kind.replace("Update", "-update"), fields)

    def returns_at_once(self, configuration: Json) -> bool:
        return configuration.get("blocking") is False

    def hook_to_set(self, params: Json) -> Any:
        return params.get("pushNotificationConfig")

    def schemes_in(self, authentication: Json) -> Any:
        return authentication.get("schemes")

    def hook(self, task: Task, hook: Hook) -> Json:
        fields: Json = {"id": hook.id, "url": hook.url}
        if hook.authentication:
            fields["authentication"] = {"schemes": hook.authentication["schemes"]}
        return {"taskId": task.id, "pushNotificationConfig": fields}

    def hooks(self, task: Task) -> Any:
        return [self.hook(task, hook) for hook in task.hooks]

    def _status_update(self, task: Task, ids: Json) -> Json:
        return super()._status_update(task, ids) | {"final": task.state != "working"}


class Version10(Dialect):
    version = "1.0"
    methods: ClassVar = {
        "SendMessage": "send",
        "SendStreamingMessage": "stream",
        "GetTask": "get",
        "ListTasks": "list",
        "CancelTask": "cancel",
        "SubscribeToTask": "subscribe",
        "CreateTaskPushNotificationConfig": "set_hook",
        "GetTaskPushNotificationConfig": "get_hook",
        "ListTaskPushNotificationConfigs": "list_hooks",
        "DeleteTaskPushNotificationConfig": "delete_hook",
        "GetExtendedAgentCard": "extended_card",
    }
    agent_role = "ROLE_AGENT"
    inline_hook = "taskPushNotificationConfig"
    hook_names = ("taskId", "id")
    nothing: ClassVar = {}

    def state(self, state: str) -> str:
        return "TASK_STATE_" + state.upper()

    def tagged(self, kind: str, fields: Json) -> Json:
        return fields

    def event(self, kind: str, fields: Json) -> Json:
        return {kind: fields}

    def returns_at_once(self, configuration: Json) -> bool:
        return configuration.get("returnImmediately") is True

    def hook_to_set(self, params: Json) -> Any:
        return params

    def schemes_in(self, authentication: Json) -> Any:
        return [authentication.get("scheme")]

    def hook(self, task: Task, hook: Hook) -> Json:
        fields: Json = {"taskId": task.id, "id": hook.id, "url": hook.url}
        if hook.authentication:
            fields["authentication"] = {"scheme": hook.authentication["schemes"][0]}
        return fields

    def hooks(self, task: Task) -> Any:
        return {"configs": [self.hook(task, hook) for hook in task.hooks]}


DIALECTS: dict[str, Dialect] = {each.version: each for each in (Version10(), Version03())}
METHODS = {
    method: (dialect, action)
    for dialect in DIALECTS.values()
    for method, action in dialect.methods.items()
}
