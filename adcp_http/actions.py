"""Who the operator is, and the record of what operators did, which is kept for good.

actions/all/POSITION         an action
actions/on/TARGET/POSITION   the same again, so that one thing's past costs only its page
"""

import getpass
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import msgspec

from adcp_http import json
from adcp_http.json import Json
from adcp_http.store import Put, Store, StoreUnavailable, key_of
from adcp_http.store.timelines import position_at

log = logging.getLogger(__name__)

ALL, BY_TARGET = "actions/all/", "actions/on/"
_LONGEST_TARGET_IN_KEY = 120

_operator: ContextVar[str | None] = ContextVar("operator", default=None)


class Action(msgspec.Struct, frozen=True):
    at: datetime
    operator: str
    action: str
    target: str
    details: Json


read_action = msgspec.json.Decoder(Action).decode


@contextmanager
def acting_as(name: str) -> Iterator[None]:
    """Says who does the operator's actions in this block. Otherwise it is the process's user."""
    if not isinstance(name, str) or not name.strip():
        raise ValueError("acting_as needs the operator's name")
    token = _operator.set(name)
    try:
        yield
    finally:
        _operator.reset(token)


def current_operator() -> str:
    try:
        return _operator.get() or getpass.getuser()
    except (KeyError, OSError):  # A container may run as a number that has no name.
        return "unknown"


def prefix_of(target: str) -> str:
    return BY_TARGET + key_of(target[:_LONGEST_TARGET_IN_KEY]) + "/"


def recording(action: str, target: str, /, **details: Any) -> list[Put]:
    """The writes that record an action, for the commit that carries it out."""
    now = time.time()
    done = Action(datetime.fromtimestamp(now, UTC), current_operator(), action, target, details)
    position, value = position_at(done.at.timestamp()), json.encode(done)
    return [Put(ALL + position, value), Put(prefix_of(target) + position, value)]


async def record(store: Store, action: str, target: str, /, **details: Any) -> None:
    """For an action that is done, and so must not seem to fail: in an outage the log has it."""
    writes = recording(action, target, **details)
    try:
        await store.commit(writes)
    except StoreUnavailable as error:
        log.error("This action could not be stored: %s (%s)", writes[0].value.decode(), error)
