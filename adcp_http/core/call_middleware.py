"""The seller's middleware, which may watch or refuse a call, and cannot make it book twice."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NoReturn, Protocol

from adcp_http import json
from adcp_http.caller import AuthInfo
from adcp_http.concurrency import background_tasks
from adcp_http.core.call import Call, HttpInfo
from adcp_http.core.pipeline import Pipeline, Run
from adcp_http.core.replies import ToolResponse

log = logging.getLogger(__name__)


class ToolCall:
    """An AdCP call as middleware sees it, to read only."""

    __slots__ = ("_arguments", "_call", "_may_run", "_mutation", "_pipeline", "_reply")

    def __init__(self, call: Call, pipeline: Pipeline) -> None:
        self._call = call
        self._pipeline = pipeline
        self._arguments: Mapping[str, Any] | None = None
        self._may_run = True
        self._mutation: asyncio.Task[ToolResponse] | None = None
        self._reply: ToolResponse | None = None

    @property
    def tool_name(self) -> str:
        return self._call.tool.name

    @property
    def arguments(self) -> Mapping[str, Any]:
        """What the handler gets, such as an object that was sent as text. They may be invalid."""
        if self._arguments is None:
            self._pipeline.examine(self._call)
            self._arguments = _frozen(json.decode(getattr(self._call, "text", b"{}")))
        return self._arguments

    @property
    def auth_info(self) -> AuthInfo | None:
        return self._call.auth_info

    @property
    def http(self) -> HttpInfo | None:
        return self._call.http

    @property
    def state(self) -> Any:
        """The same as `ctx.state`."""
        return self._call.agent.state


class CallNext(Protocol):
    def __call__(self, call: ToolCall = ..., /) -> Awaitable[ToolResponse]: ...


Middleware = Callable[[ToolCall, CallNext], Awaitable[ToolResponse]]


def with_middleware(run: Run, middleware: list[Middleware], pipeline: Pipeline) -> Run:
    """The first is outermost."""
    step: _Step = partial(_run_once, run)
    for position, function in reversed(list(enumerate(middleware))):
        step = partial(_run_middleware, function, step, position == 0)
    return lambda call: step(ToolCall(call, pipeline))


_Step = Callable[..., Awaitable[ToolResponse]]
"""Takes the call, and then whatever middleware passed to `call_next`."""


async def _run_once(run: Run, view: ToolCall, passed: object = None) -> ToolResponse:
    if passed is not view and passed is not None:
        raise TypeError(_SAME_CALL)
    if view._may_run:
        view._may_run, call = False, view._call
        if call.tool.mutating:
            # In a task that we keep, so that its reply outlasts a middleware's time-out.
            call.has_own_task = True
            view._mutation = background_tasks.spawn(_awaiting(run(call)))
        else:
            view._reply = await run(call)
    if view._mutation is not None:
        view._reply = await asyncio.shield(view._mutation)
    if view._reply is None:
        raise RuntimeError("call_next runs a call only once, and only until its middleware ends")
    return view._reply


async def _awaiting(reply: Awaitable[ToolResponse]) -> ToolResponse:
    return await reply


async def _run_middleware(
    function: Middleware, inner: _Step, outermost: bool, view: ToolCall, passed: object = None
) -> ToolResponse:
    """Gives a reply whatever `function` does, so that outer middleware sees what the buyer gets."""
    if passed is not view and passed is not None:
        raise TypeError(_SAME_CALL)
    result: object
    try:
        result = await function(view, partial(inner, view))
    except Exception as error:
        result = error
    except asyncio.CancelledError as cancelled:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        result = RuntimeError("The middleware awaited something that was cancelled")
        result.__cause__ = cancelled
    finally:
        if outermost:  # A task that it left behind must not book after the buyer has an error.
            view._may_run = False
    if (reply := view._reply) is not None and result is reply:
        return reply
    return await _overrule(getattr(function, "__name__", repr(function)), result, view)


async def _overrule(name: str, result: object, view: ToolCall) -> ToolResponse:
    """The middleware's own result stands, unless the call may have had an effect."""
    reply = view._reply
    if view._mutation is not None:
        reply = view._reply = await asyncio.shield(view._mutation)
    if reply is not None and (
        view._mutation is not None or view._call.wrote or reply.handed_off_as
    ):
        log.error(
            "Middleware %s %s after %s had begun, so the buyer gets that call's own reply",
            name,
            "failed" if isinstance(result, Exception) else "returned another reply",
            view.tool_name,
            exc_info=result if isinstance(result, Exception) else None,
        )
        return reply
    if isinstance(result, ToolResponse):
        return result
    if not isinstance(result, Exception):
        kind = type(result).__name__
        result = TypeError(f"Middleware {name} returned {kind}: return what call_next gives")
    return view._pipeline.refuse(view._call, result)


_SAME_CALL = "call_next takes the call that the middleware was given: a call cannot be changed"


def _refuse_change(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("Middleware cannot change a call's arguments: copy.deepcopy gives a free copy")


class _FrozenObject(dict[str, Any]):
    """Still a dict, so that it can be compared, logged and written as JSON."""

    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _FrozenArray(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _frozen(value: Any) -> Any:
    if type(value) is dict:
        return _FrozenObject(zip(value, map(_frozen, value.values()), strict=True))
    return _FrozenArray(map(_frozen, value)) if type(value) is list else value
