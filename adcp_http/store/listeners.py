"""Carries notices to this loop's listeners: its own at once, other workers' by broadcast."""

import asyncio
import itertools
import logging
import secrets
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextvars import Context
from functools import partial

from adcp_http.store.backends.base import TIMEOUT, Backend
from adcp_http.store.base import Listener, Notify, StoreUnavailable
from adcp_http.store.connections import Primary, Reconnector

log = logging.getLogger(__name__)

MAX_MESSAGE = 4000
RETRY_PAUSE = 0.25


class _Subscription:
    """Calling it stops the listening. There may be thousands, so it is small."""

    __slots__ = ("channel", "channels", "listener")

    def __init__(self, channels: "Channels", channel: str, listener: Listener) -> None:
        self.channels = channels
        self.channel = channel
        self.listener: Listener | None = listener
        channels.setdefault(channel, []).append(self)

    def __call__(self) -> None:
        if self.listener is not None:
            self.listener = None
            self.channels[self.channel].remove(self)
            if not self.channels[self.channel]:
                del self.channels[self.channel]

    def notify(self, message: str | None) -> None:
        try:
            if self.listener is not None:
                self.listener(message)
        except Exception:
            log.exception("A store listener failed")


Channels = dict[str, list[_Subscription]]


class Listeners:
    def __init__(self, backend: Backend, primary: Primary) -> None:
        self._backend = backend
        self._primary = primary
        primary.on_change = self._disconnect
        self._origin = secrets.token_hex(8)
        self._serial = itertools.count()
        self._channels: Channels = {}
        self._watcher: asyncio.Task[None] | None = None
        self._hearing = self._moving = False
        self._joining: list[asyncio.Future[StoreUnavailable | None]] = []

    async def add(self, channel: str, listener: Listener) -> Callable[[], None]:
        if not self._hearing:
            self._joining.append(joined := asyncio.get_running_loop().create_future())
            self._start()
            if error := await joined:
                raise type(error)(*error.args)
        return _Subscription(self._channels, channel, listener)

    def broadcast_of(self, notice: Notify) -> str:
        """One line of ASCII. It is numbered because PostgreSQL merges equal notifications."""
        message = notice.message.encode(errors="surrogatepass")
        if len(message) > MAX_MESSAGE:
            raise ValueError(f"A message has at most {MAX_MESSAGE} bytes, not {len(message)}")
        return f"{self._origin} {next(self._serial)} {b64encode(message).decode()} {notice.channel}"

    def wake(self, channel: str, message: str | None) -> None:
        for subscription in tuple(self._channels.get(channel, ())):
            subscription.notify(message)

    def release_if_idle(self) -> None:
        """Gives up the connection if nobody listens."""
        if not self._channels:
            self._disconnect()

    def _disconnect(self) -> None:
        """Those who still listen get a new connection."""
        if self._hearing and self._watcher is not None:
            self._hearing, self._moving = False, True
            self._watcher.cancel()

    async def close(self) -> None:
        for subscription in list(itertools.chain(*self._channels.values())):
            subscription()
        self._admit(StoreUnavailable("The store was closed"))
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    def _start(self) -> None:
        if self._watcher is None and (self._joining or self._channels):
            self._watcher = asyncio.create_task(self._watch(), context=Context())
            self._watcher.add_done_callback(self._finished)

    def _finished(self, _: object) -> None:
        self._watcher = None
        if self._joining or self._moving:
            self._moving = False
            self._start()

    async def _watch(self) -> None:
        reconnector = Reconnector(self._backend, self._primary)
        while self._channels or self._joining:
            try:
                async with asyncio.timeout(TIMEOUT) as limit:
                    connection = await reconnector.connected()
                    await connection.watch(partial(self._ready, reconnector, limit), self._hear)
            except Exception as error:
                self._admit(reconnector.failed(error))
            finally:
                self._hearing = False
                await reconnector.drop(RETRY_PAUSE)
            await asyncio.sleep(RETRY_PAUSE)

    def _ready(self, reconnector: Reconnector, limit: asyncio.Timeout) -> None:
        limit.reschedule(None)
        reconnector.worked()
        self._hearing = True
        for channel in list(self._channels):
            self.wake(channel, None)
        self._admit(None)

    def _admit(self, error: StoreUnavailable | None) -> None:
        joining, self._joining = self._joining, []
        for joined in joining:
            if not joined.done():
                joined.set_result(error)

    def _hear(self, broadcast: str) -> None:
        origin, _, message, channel = broadcast.split(" ", 3)
        if origin != self._origin and channel in self._channels:
            self.wake(channel, b64decode(message).decode(errors="surrogatepass"))
