"""What the user has declared of an agent. It holds no options and no store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakSet

from adcp_http.core.protocol.dialects import CONTROLLER
from adcp_http.core.protocol.schemas import RELEASES
from adcp_http.core.protocol.versions import Versions
from adcp_http.core.tools import Handler, Tool, as_handler, define_tool

CAPABILITIES = "get_adcp_capabilities"


class Watcher(Protocol):
    def tools_changed(self) -> None: ...


@dataclass(eq=False)
class Registry:
    name: str
    version: str
    written_for: Versions
    """The releases that the handlers are written for."""
    resolve_account: Handler | None
    capabilities: Mapping[str, Any]
    tools: dict[str, Tool] = field(default_factory=dict)
    extend_capabilities: Handler | None = None
    scenarios: dict[str, Handler] = field(default_factory=dict)
    watchers: WeakSet[Watcher] = field(default_factory=WeakSet)
    """Told of a tool that is registered after they were built."""

    def register(self, function: Callable[..., Any], **traits: Any) -> None:
        """Adds a function of the seller's, under its own name."""
        name = function.__name__
        if name in self.tools or (name == CAPABILITIES and self.extend_capabilities):
            raise ValueError(f"{name} is already registered on {self.name}")
        if name == CAPABILITIES:
            self.extend_capabilities = as_handler(function)
        else:
            releases = RELEASES if name == CONTROLLER else self.written_for.releases
            self.tools[name] = define_tool(name, function, releases, **traits)
        for watcher in self.watchers:
            watcher.tools_changed()
