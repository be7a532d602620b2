"""What the user has declared of an agent: their functions, checked and made into tools."""

import inspect
import typing
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar, cast
from weakref import WeakSet

from pydantic import BaseModel

from adcp_http.core.call import Handler, Tool
from adcp_http.core.call_middleware import Middleware
from adcp_http.core.context import run_in_thread
from adcp_http.core.jobs import Job
from adcp_http.core.lifespan import Opener
from adcp_http.core.models import as_model
from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.dialects import CONTROLLER
from adcp_http.core.protocol.schemas import RELEASES
from adcp_http.core.protocol.versions import Versions
from adcp_http.json import Json
from adcp_http.settings import nearest

Function = TypeVar("Function", bound=Callable[..., Any])

_RERUNNABLE = "__adcp_rerunnable__"


def rerunnable(function: Function) -> Function:
    """Promises that a function which completes a task has no effect outside the store."""
    if inspect.ismethod(function):  # A bound method takes no attribute.
        return rerunnable(cast(Function, update_wrapper(partial(function), function)))
    setattr(function, _RERUNNABLE, True)
    return function


def is_rerunnable(function: Callable[..., Any]) -> bool:
    return getattr(function, _RERUNNABLE, False) is True


def define_tool(
    name: str,
    function: Callable[..., Any],
    releases: tuple[str, ...],
    *,
    public: bool = False,
    rerunnable: bool = False,
    reconcile: Callable[..., Any] | None = None,
    approve: Callable[..., Any] | None = None,
    release: Callable[..., Any] | None = None,
    scopes: Iterable[str] = (),
    replays: bool = True,
) -> Tool:
    known = schemas.contracts(name)
    contracts = {release: known[release] for release in releases if release in known}
    if not contracts:
        raise ValueError(_why_unknown(name, known))
    mutating = any(contract.mutating for contract in contracts.values())
    rerunnable = rerunnable or not mutating or is_rerunnable(function)
    has_tasks = any(contract.can_hand_off for contract in contracts.values())
    for trait, given in ("reconcile", reconcile), ("approve", approve), ("release", release):
        if given is not None and not callable(given):
            raise TypeError(f"{name}'s {trait} must be a function of (request, ctx)")
    if approve:
        as_handler(approve)  # A wrong signature shows now, and not at the first approval.
    if (approve or release) and not has_tasks:
        trait = "approve" if approve else "release"
        raise ValueError(f"{name} cannot hand work off, so it has no task: drop {trait}")
    if reconcile and rerunnable and not has_tasks:
        raise ValueError(f"{name} is rerunnable, so it never needs reconciling: drop one of them")
    return Tool(
        name,
        as_handler(function),
        contracts,
        public,
        mutating,
        rerunnable,
        as_handler(reconcile) if reconcile else None,
        replays,
        is_plain(function),
        reconcile is not None and is_plain(reconcile),
        approve,
        as_handler(release) if release else None,
        scopes=_checked_scopes(name, scopes, public),
    )


def _checked_scopes(name: str, given: Iterable[str], public: bool) -> tuple[str, ...]:
    scopes = tuple(given)
    if isinstance(given, str) or not all(type(s) is str and s.split() == [s] for s in scopes):
        raise TypeError(f'{name}\'s scopes must be a list of single words, such as ["buy"]')
    if scopes and public:
        raise ValueError(f"{name} is public, so its callers may have no scopes: drop one of them")
    return scopes


def is_plain(function: Callable[..., Any]) -> bool:
    """Whether it needs a thread."""
    return not inspect.iscoroutinefunction(function)


def _why_unknown(name: str, contracts: dict[str, schemas.Contract]) -> str:
    if contracts:
        return f"{name} is a tool of AdCP {min(contracts)} and later: raise adcp_version"
    names = {tool for release in schemas.RELEASES for tool in schemas.manifest(release)["tools"]}
    return (
        f"{name} is not an AdCP tool: did you mean {nearest(name, names, 0)}? "
        "A tool of your own goes on server.mcp"
    )


def as_handler(function: Callable[..., Any]) -> Handler:
    """Adapts a function that may be plain, leave out `ctx`, or want a pydantic model."""
    signature = inspect.signature(function)
    count = next((n for n in (2, 1) if _accepts(signature, n)), None)
    if count is None:
        raise TypeError(f"{function.__name__} must take (request, ctx) or (request)")
    model = _model_of(function, next(iter(signature.parameters.values())).annotation)
    is_async = not is_plain(function)
    if is_async and count == 2 and model is None:
        return function

    async def handler(request: Json, context: Any) -> Any:
        given = request if model is None else as_model(model, request, context.schema_error_code)
        if is_async:
            return await function(*(given, context)[:count])
        result = await run_in_thread(function, given, context, count)
        if inspect.isawaitable(result):
            # A plain wrapper around an `async def`: the rest of it runs on the loop.
            return await result
        return result

    return handler


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _model_of(function: Callable[..., Any], annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, str):
        holder = SimpleNamespace(__annotations__={"request": annotation})
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        annotation = typing.get_type_hints(holder, namespace)["request"]
    is_class = isinstance(annotation, type) and typing.get_origin(annotation) is None
    return annotation if is_class and issubclass(annotation, BaseModel) else None


CAPABILITIES = "get_adcp_capabilities"


class Watcher(Protocol):
    def tools_changed(self) -> None: ...

    def jobs_changed(self) -> None: ...


@dataclass(eq=False)
class Registry:
    name: str
    version: str
    written_for: Versions
    """The releases that the handlers are written for."""
    resolve_account: Handler | None
    capabilities: Mapping[str, Any]
    lifespan: Opener | None = None
    tools: dict[str, Tool] = field(default_factory=dict)
    extend_capabilities: Handler | None = None
    jobs: dict[str, Job] = field(default_factory=dict)
    middleware: list[Middleware] = field(default_factory=list)
    scenarios: dict[str, Handler] = field(default_factory=dict)
    well_known: dict[str, Callable[[], Awaitable[Json]]] = field(default_factory=dict)
    watchers: WeakSet[Watcher] = field(default_factory=WeakSet)
    """Told of a tool that is registered after they were built."""

    def schedule(self, job: Job) -> None:
        if job.name in self.jobs:
            raise ValueError(f"{self.name} already has a job named {job.name}")
        self.jobs[job.name] = job
        for watcher in self.watchers:
            watcher.jobs_changed()

    def add_middleware(self, function: Middleware) -> None:
        is_async = callable(function) and not (
            is_plain(function) and is_plain(type(function).__call__)
        )
        if not is_async or not _accepts(inspect.signature(function), 2):
            raise TypeError("Middleware must be an async def that takes (call, call_next)")
        self.middleware.append(function)
        for watcher in self.watchers:
            watcher.tools_changed()

    def register(self, function: Callable[..., Any], **traits: Any) -> None:
        """Adds a function of the seller's, under its own name."""
        name = function.__name__
        if name in self.tools or (name == CAPABILITIES and self.extend_capabilities):
            raise ValueError(f"{name} is already registered on {self.name}")
        if name == CAPABILITIES:
            if traits.get("scopes"):
                raise ValueError(f"AdCP has {name} answer everyone, so it takes no scopes")
            self.extend_capabilities = as_handler(function)
        else:
            releases = RELEASES if name == CONTROLLER else self.written_for.releases
            self.tools[name] = define_tool(name, function, releases, **traits)
        for watcher in self.watchers:
            watcher.tools_changed()
