"""`ctx`: what a handler gets beside the request, on the event loop or in a thread."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, cast

from adcp_http.caller import AuthInfo
from adcp_http.core.call import Call, HttpInfo
from adcp_http.core.documents.collections import SHARED, Documents, private
from adcp_http.core.errors import AdcpError, busy
from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.violations import find_violations, schema_error
from adcp_http.core.sending import as_object, queue_webhook
from adcp_http.core.tasks import records as task_records
from adcp_http.core.tasks import webhooks as task_webhooks
from adcp_http.core.tasks.ending import reject_within
from adcp_http.json import Json, decode, encode
from adcp_http.threads import PoolFull, ThreadPool, pool_for

if TYPE_CHECKING:
    from collections.abc import Mapping

    from typing_extensions import TypeVar

    Reply = TypeVar("Reply", bound=Mapping[str, Any], default=Json)
    """A hand-off stands in for whichever response the handler is declared to return."""

log = logging.getLogger(__name__)


class Context:
    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def auth_info(self) -> AuthInfo | None:
        return self._call.auth_info

    @property
    def state(self) -> Any:
        """What the server's `lifespan` yielded, or None if it has none."""
        return self._call.agent.state

    @property
    def account(self) -> Any:
        """What `resolve_account` returned, else the reference as sent; None if none was."""
        return self._call.account

    @property
    def account_id(self) -> str | None:
        """One stable name for the account, however the request spelt it."""
        return self._call.account_id

    @property
    def sandbox(self) -> bool:
        """Whether the account is a test account, for which nothing real may happen."""
        return bool(self._call.transaction.sandbox)

    @property
    def sandbox_caller(self) -> bool:
        """Whether the caller has test credentials, and so has only sandbox accounts."""
        return self._call.sandbox_caller

    @property
    def adcp_version(self) -> str:
        """The release that answers this call, such as "3.1"."""
        return self._call.contract.release

    @property
    def http(self) -> HttpInfo | None:
        return self._call.http

    @property
    def downstream_key(self) -> str | None:
        """An idempotency key for your own ad server: the same on every retry of this request."""
        return self._call.downstream_key

    @property
    def task_id(self) -> str | None:
        """The task that is being completed or reconciled; None in a buyer's call."""
        return self._call.task_id

    @property
    def task_state(self) -> Any:
        """A fresh copy of the `state` that the task was submitted with, or None."""
        return decode(self._call.task_state)

    @property
    def schema_error_code(self) -> str:
        """The code with which this agent refuses a request that breaks a schema."""
        return self._call.options.schema_error_code

    @property
    def store(self) -> Documents:
        """The caller's private documents."""
        return Documents(private(self._principal()), lambda: self._call.transaction)

    @property
    def shared(self) -> Documents:
        """The seller's own documents, written in the same commit."""
        return Documents(SHARED, lambda: self._call.transaction)

    async def progress(
        self, done: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Tells the buyer how far the call has got, if the buyer asked to know."""
        if self._call.progress:
            try:
                await self._call.progress(done, total, message)
            except Exception as error:
                log.debug("Progress did not reach the buyer: %r", error)

    async def submit(
        self, message: str | None = None, *, task_id: str | None = None, state: Any = None
    ) -> "Reply":
        """Hands the work off as a task, and gives the `submitted` reply to return.

        `state` is JSON for the function that completes the task. The buyer never sees it.
        """
        self._principal()
        return cast("Reply", await task_records.open_task(self._call, message, task_id, state))

    async def reject_task(self, task_id: str, error: AdcpError) -> bool:
        """Rejects an earlier task of this caller in this call's commit, as when it is overtaken.

        Gives False if the caller has no such open task. The tool's `release` does not run.
        """
        return await reject_within(self._call, task_id, error)

    def send_webhook(self, config: Any, payload: Any) -> Coroutine[Any, Any, bool]:
        """Puts a webhook in the outbox, in this call's commit. `config` is the registration.

        Gives False, and sends nothing, if there is no registration, it does not want this event,
        its URL is refused, or the caller has reached its cap.
        """
        call = self._call
        context = call.context if config in call.arguments.values() else None
        return queue_webhook(call.agent, call.transaction, config, payload, call.principal, context)

    def check_webhook(self, config: Any, *, field: str | None = None) -> None:
        """Refuses the call if nothing could be sent to this registration. Ask before you book."""
        if config is not None:
            task_webhooks.require_usable(self._call, as_object(config, "config"), field)

    async def challenge_webhook(self, subscriber: Any, **about: str) -> bool:
        """Whether a subscriber's URL proves its control, as AdCP asks before it is made active.

        `about` completes the challenge: `seller_agent_url`, and `account_id` or `scope`.
        """
        return await self._call.agent.webhooks.challenge(as_object(subscriber, "config"), about)

    def discard_writes(self) -> None:
        """Drops what this call has written so far, as a dry run must. A task is kept."""
        task_records.discard_all_but_the_task(self._call.transaction)

    def require_valid(self, value: Any, schema: str) -> None:
        """Refuses the call unless the value fits a schema of this release: "core/product.json"."""
        validator = schemas.validator(self.adcp_version, schema)
        text = encode(value)  # It may hold a model or a date, so its JSON form is judged.
        if not validator.is_valid(sent := decode(text)):
            violations = find_violations(validator, sent, len(text))
            raise schema_error(self.schema_error_code, violations)

    def _principal(self) -> str:
        if self._call.auth_info is None:
            raise AdcpError("AUTH_MISSING", "This request needs credentials")
        return self._call.auth_info.principal


def pool_of(call: Call) -> ThreadPool:
    """Reads have a pool apart, so that no number of slow ones keeps a booking from running."""
    return pool_for((id(call.options), call.tool.mutating), call.options.handler_threads)


async def reserve_thread(call: Call) -> ThreadPool:
    pool = pool_of(call)
    try:
        await pool.reserve(call.principal)
    except PoolFull:
        log.warning("%s was refused: every thread is in use (MCP_HANDLER_THREADS)", call.tool.name)
        raise busy("The seller is busy") from None
    return pool


async def run_in_thread(
    function: Callable[..., Any], request: Any, ctx: Context, count: int
) -> Any:
    """Gives the function `request` and, if it takes `count` of 2 arguments, `ctx`."""
    call = ctx._call
    reserved, call.reserved_thread = call.reserved_thread, None
    try:
        pool = reserved or await reserve_thread(call)
    except AdcpError as error:
        error.no_effect = True  # The function has not begun.
        raise
    return await pool.run(function, *(request, Blocking(ctx, pool))[:count])


class Blocking:
    """Stands in for an object, and runs its coroutines on the event loop until they finish."""

    def __init__(
        self,
        target: Any,
        pool: ThreadPool,
        home: tuple[asyncio.AbstractEventLoop, int] | None = None,
    ):
        self._target = target
        self._pool = pool
        self._home = home or (asyncio.get_running_loop(), threading.get_ident())

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if threading.get_ident() == self._home[1]:
            return member
        if isinstance(member, Documents):
            return Blocking(member, self._pool, self._home)
        if name == "hold":
            return lambda *args, **kwargs: self._wait(self._idly(member(*args, **kwargs)))
        if inspect.isasyncgenfunction(member):
            return lambda *args, **kwargs: self._iterate(member(*args, **kwargs))
        is_step = name == "send_webhook" or isinstance(self._target, Documents)
        if is_step or inspect.iscoroutinefunction(member):
            return lambda *args, **kwargs: self._wait(member(*args, **kwargs))
        return member

    def _wait(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._home[0]).result()

    def _iterate(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        end = object()

        async def following() -> Any:
            return await anext(items, end)

        while (item := self._wait(following())) is not end:
            yield item

    async def _idly(self, waiting: Awaitable[Any]) -> Any:
        """A thread that waits for a document gives up its place, which the holder may need."""
        with self._pool.lending_a_place():
            return await waiting
