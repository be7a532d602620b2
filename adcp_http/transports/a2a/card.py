"""The agent card: one document that clients of both versions can read."""

from adcp_http.json import Json
from adcp_http.runtime import Runtime
from adcp_http.transports.a2a.dialects import DIALECTS
from adcp_http.transports.a2a.names import PROFILE
from adcp_http.transports.a2a.requests import EXAMPLE

_BEARER = {
    "securitySchemes": {
        "bearer": {
            "type": "http",
            "scheme": "bearer",
            "httpAuthSecurityScheme": {"scheme": "bearer"},
        }
    },
    "security": [{"bearer": []}],
    "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
}


# Not required, because the official AdCP clients do not activate it.
_PROFILE = {"uri": PROFILE, "description": f"Send a data part like {EXAMPLE}", "required": False}


class Card:
    def __init__(self, runtime: Runtime, description: str, *, secured: bool) -> None:
        self._runtime = runtime
        self._description = description
        self._secured = secured
        self._listed: tuple[int, list[Json]] = (-1, [])

    def at(self, url: str) -> Json:
        return {
            "name": self._runtime.name,
            "description": self._description,
            "version": self._runtime.version,
            "supportedInterfaces": [
                {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": version}
                for version in DIALECTS
            ],
            "url": url,
            "protocolVersion": "0.3.0",
            "preferredTransport": "JSONRPC",
            "capabilities": {
                "streaming": True,
                "pushNotifications": True,
                "extensions": [_PROFILE],
            },
            **(_BEARER if self._secured else {}),
            "defaultInputModes": ["application/json"],
            "defaultOutputModes": ["application/json"],
            "skills": self._skills(),
        }

    def _skills(self) -> list[Json]:
        if self._listed[0] != len(self._runtime.tools):
            self._listed = len(self._runtime.tools), list(map(_skill, self._runtime.tool_list()))
        return self._listed[1]


def _skill(tool: Json) -> Json:
    name = tool["name"]
    return {"id": name, "name": name, "description": tool["description"], "tags": ["adcp"]}
