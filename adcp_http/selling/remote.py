"""What the parts that call a buyer's other agents share: the guarded client, and a cache."""

import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from adcp_http.core.call import Agent, Call
from adcp_http.outbound.client import OutboundClient

Value = TypeVar("Value")

_clients: WeakKeyDictionary[Agent, OutboundClient] = WeakKeyDictionary()


def client_for(call: Call) -> OutboundClient:
    """One for each runtime, since loading the system's certificates is slow."""
    if call.agent not in _clients:
        _clients[call.agent] = OutboundClient(call.options)
    return _clients[call.agent]


class Cache(Generic[Value]):
    """In one worker's memory. Past its capacity, what was used least lately goes."""

    def __init__(self, capacity: int) -> None:
        self._room, self._left_by_sweep = capacity, 0
        self._entries: OrderedDict[Hashable, tuple[Value, float, int]] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        value, until, _ = self._entries[key]
        return value if time.time() < until else None

    def put(self, key: Hashable, value: Value, *, until: float, size: int) -> None:
        if key in self._entries:
            self._room += self._entries.pop(key)[2]
        self._entries[key] = value, until, size
        self._room -= size
        if len(self._entries) > 2 * self._left_by_sweep:  # So rarely that a put stays cheap.
            self._drop_expired()
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1][2]

    def _drop_expired(self) -> None:
        now = time.time()
        for key in [key for key, (_, until, _) in self._entries.items() if until <= now]:
            self._room += self._entries.pop(key)[2]
        self._left_by_sweep = len(self._entries)
