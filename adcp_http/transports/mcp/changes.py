"""Carries change notifications to their subscribers on every worker."""

from collections.abc import Callable

from mcp.server.subscriptions import ListenHandler
from mcp.shared.subscriptions import (
    ResourceUpdated,
    ServerEvent,
    event_from_wire,
    event_to_notification,
)

from adcp_http.jsontext import decode
from adcp_http.store import Notify, Store
from adcp_http.transports.jsonrpc import request_message
from adcp_http.transports.mcp.call import LISTS
from adcp_http.transports.mcp.dispatch import Dispatcher
from adcp_http.transports.mcp.signals import Signals

CHANNEL = "mcp.changes"


def notice_of(event: ServerEvent) -> tuple[str, bytes]:
    """The event's topic, and its notification for a client that shook hands."""
    method = event_to_notification(event, {}).method
    if isinstance(event, ResourceUpdated):
        return event.uri, request_message(method, {"uri": event.uri})
    return LISTS, request_message(method, None)


class Changes:
    """The SDK's `SubscriptionBus`, on the store."""

    def __init__(self, dispatcher: Callable[[], Dispatcher]) -> None:
        self._signals: dict[Store, Signals] = {}
        # The transports cap streams, for each caller.
        self.listen = ListenHandler(self, max_subscriptions=2**31)
        self._dispatcher = dispatcher
        self._listeners: dict[object, Callable[[ServerEvent], None]] = {}
        self._has_new_listeners = False

    @property
    def signals(self) -> Signals:
        core = self._dispatcher().core
        if core.store not in self._signals:
            self._signals[core.store] = Signals(core, CHANNEL, self._hear)
        return self._signals[core.store]

    def close(self, store: Store) -> None:
        self.end_listening()
        if signals := self._signals.pop(store, None):
            signals.stop()

    async def publish(self, event: ServerEvent) -> None:
        topic, notice = notice_of(event)
        dispatcher = self._dispatcher()
        await dispatcher.core.store.commit([Notify(CHANNEL, notice.decode())], durable=False)
        if dispatcher.sessions is not None:
            await dispatcher.sessions.announce(topic, notice)

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        token = object()
        self._listeners[token] = listener
        self._has_new_listeners = True

        def unsubscribe() -> None:
            self._listeners.pop(token, None)

        return unsubscribe

    async def relay(self, deliver: Callable[[str, bytes], None]) -> Callable[[], None]:
        """Calls `deliver` with each topic and notification. Returns how to stop."""
        await self.signals.start()
        return self.subscribe(lambda event: deliver(*notice_of(event)))

    def end_listening(self) -> None:
        """Ends the `subscriptions/listen` streams. Their clients listen again and refetch."""
        if self._has_new_listeners:  # at shutdown, every stream asks for this
            self._has_new_listeners = False
            self.listen.close()

    def _hear(self, message: str | None) -> None:
        if message is None:
            self.end_listening()
            return
        notice = decode(message)
        if event := event_from_wire(notice["method"], notice.get("params")):
            for listener in list(self._listeners.values()):
                listener(event)
