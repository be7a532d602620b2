"""The tools that a seller registers, those that come with them, and which are served."""

from collections.abc import Callable, Mapping
from typing import Any

from adcp_http.core.protocol.dialects import CONTROLLER
from adcp_http.core.protocol.schemas import RELEASES, contracts
from adcp_http.core.tools import Handler, Tool, as_handler, define_tool

Function = Callable[..., Any]

CAPABILITIES = "get_adcp_capabilities"


class Registry:
    def __init__(
        self, agent: str, releases: tuple[str, ...], task_tools: Mapping[str, Function]
    ) -> None:
        """`releases` are those that the handlers are written for."""
        self.tools: dict[str, Tool] = {}
        """All but the test controller."""
        self.extend_capabilities: Handler | None = None
        self._agent = agent
        self._releases = releases
        self._task_tools = task_tools
        self._registered: set[str] = set()
        self._controller: Tool | None = None
        self._served: dict[str, Tool] = {}
        self._served_releases: tuple[str, ...] = ()
        self._sandbox = False

    def register(self, function: Function, **traits: Any) -> None:
        """Adds a function of the seller's, under its own name."""
        name = function.__name__
        if name in self._registered:
            raise ValueError(f"{name} is already registered on {self._agent}")
        if name == CAPABILITIES:
            self.extend_capabilities = as_handler(function)
        else:
            self.add(name, function, **traits)
            if name != CONTROLLER and _can_hand_off(self.tools[name]):
                self._add_task_tools()
        self._registered.add(name)

    def add(self, name: str, function: Function, **traits: Any) -> None:
        if name == CONTROLLER:
            self._controller = define_tool(name, function, RELEASES, **traits)
        else:
            self.tools[name] = define_tool(name, function, self._releases, **traits)
        self._update_served()

    def serve(self, releases: tuple[str, ...], *, sandbox: bool) -> dict[str, Tool]:
        """The tools of these releases. Those that are added later join the same dict."""
        self._served, self._served_releases, self._sandbox = {}, releases, sandbox
        self._update_served()
        return self._served

    def _update_served(self) -> None:
        for name, tool in self.tools.items():
            if min(tool.contracts) in self._served_releases:
                self._served[name] = tool
        if self._sandbox and self._controller:
            self._served[CONTROLLER] = self._controller

    def _add_task_tools(self) -> None:
        for name, function in self._task_tools.items():
            if name not in self.tools and min(contracts(name)) in self._releases:
                self.add(name, function, replays=False)


def _can_hand_off(tool: Tool) -> bool:
    return any(contract.can_hand_off for contract in tool.contracts.values())
