"""A registered tool: the seller's function, and what each release says about it."""

import inspect
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from adcp_http.core.blocking import run_in_thread
from adcp_http.core.models import as_model
from adcp_http.core.protocol import schemas
from adcp_http.json import Json
from adcp_http.settings import nearest

Handler = Callable[[Json, Any], Awaitable[Any]]
"""Takes the request and the `Context`."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    handler: Handler
    contracts: dict[str, schemas.Contract]
    public: bool
    mutating: bool
    rerunnable: bool
    reconcile: Handler | None
    replays: bool
    """Whether a call that carries an idempotency key is answered from its first reply."""
    handler_is_plain: bool
    reconcile_is_plain: bool
    seller_keeps_tasks: bool = False
    """Whether buyers poll a tool of the seller's own, which may know tasks that we do not."""

    @property
    def description(self) -> str:
        return str(self.descriptions["tool"])

    @property
    def descriptions(self) -> Json:
        """The oldest wording wins: newer ones point to tools that this agent may not have."""
        texts = [
            schemas.load(release, f"descriptions/{self.name}.json") for release in self.contracts
        ]
        fields = {name: text for each in reversed(texts) for name, text in each["fields"].items()}
        return {"tool": texts[0]["tool"], "fields": fields}


def define_tool(
    name: str,
    function: Callable[..., Any],
    releases: tuple[str, ...],
    *,
    public: bool = False,
    rerunnable: bool = False,
    reconcile: Callable[..., Any] | None = None,
    replays: bool = True,
) -> Tool:
    known = schemas.contracts(name)
    contracts = {release: known[release] for release in releases if release in known}
    if not contracts:
        raise ValueError(_why_unknown(name, known))
    mutating = any(contract.mutating for contract in contracts.values())
    rerunnable = rerunnable or not mutating
    if reconcile is not None and not callable(reconcile):
        raise TypeError(f"{name}'s reconcile must be a function of (request, ctx)")
    if reconcile and rerunnable:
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
    )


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
