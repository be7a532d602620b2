"""Repairs two habits of agent frameworks: null for what is unset, and objects sent as JSON text.

Only a request that its schema refused comes here, and only what the schema cannot allow changes.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from adcp_http.core.protocol import dialects
from adcp_http.core.protocol.schemas import Contract
from adcp_http.core.protocol.shapes import Shape, request_shape
from adcp_http.core.protocol.violations import Path
from adcp_http.json import Json, encode, opens

Decode = Callable[[str, Path], Any]
"""Reads the JSON text found at a path, within the limits on input."""

_WORTH_A_LOOK = re.compile(rb'null|"(?: |\\[nrt])*+[\[{]')
_REPAIRABLE = frozenset({dict, list, str, type(None)})
_OPAQUE = ("context", "ext")
_MOST_LAYERS = 3  # Text within text is read again at each layer.
_MOST_REPAIRS = 20_000
_RUN = 256

_LIMITING_WORDS = frozenset({
    # Without these, more could be spent,
    "action", "amount", "bid", "bidding", "budget", "cap", "commitment", "cost", "end",
    "governance", "impressions", "limit", "max", "maximum", "min", "minimum", "mode", "paused",
    "plan", "price", "pricing", "spend", "start", "target", "terms",
    # or more people or places be reached,
    "audience", "base", "catalogs", "channels", "countries", "criteria", "exclude", "excluded",
    "filters", "geo", "gtins", "jurisdictions", "placement", "policies", "policy", "restrictions",
    "standards", "targeting",
    # or a test be real.
    "dry", "sandbox", "test",
})  # fmt: skip
_LIMITING_FIELDS = frozenset(
    {"account", "catalog_ids", "payload", "planned_delivery", "valid_until"}
)


def repair(arguments: Json, text: bytes, contract: Contract, decode: Decode) -> Json:
    """The arguments themselves if nothing can be repaired, and otherwise a repaired copy."""
    if contract.tool == "refine_proposals":
        arguments = _without_default_kind(arguments)
    if not _WORTH_A_LOOK.search(text):
        return arguments
    try:
        return _Repair(contract, decode).object(arguments, request_shape(contract), (), 0)
    except _TooManyRepairs:
        return arguments


def _without_default_kind(arguments: Json) -> Json:
    """The official Python client sends this default with `finalize`, which may not have it."""

    def has_it(each: Any) -> bool:
        is_final = type(each) is dict and each.get("action") == "finalize"
        return is_final and each.get("change_kind") == "amendment"

    entries = arguments.get("refinements")
    if type(entries) is not list or len(entries) > _RUN or not all(map(has_it, entries)):
        return arguments
    bare = [{name: each[name] for name in each if name != "change_kind"} for each in entries]
    return arguments | {"refinements": bare}


class _TooManyRepairs(Exception):
    pass


class _Repair:
    def __init__(self, contract: Contract, decode: Decode) -> None:
        self._decode = decode
        self._repairs = 0
        self._is_update = dialects.is_update(contract.tool)
        # check_governance changes nothing, but its answer lets money be spent.
        self._is_read = not contract.mutating and contract.tool != "check_governance"

    def object(self, value: Json, shape: Shape, path: Path, layers: int) -> Json:
        repaired = value
        for name, member in value.items():
            if type(member) not in _REPAIRABLE:
                continue
            if name in _OPAQUE and (path or member is not None):
                continue
            field = shape.fields.get(name, shape.others)
            if member is None:
                refused = "null" not in field.types if field.types else self._is_extra(name, shape)
                if refused and self._means_unset(path, name):
                    repaired = dict(value) if repaired is value else repaired
                    del repaired[name]
            elif (better := self._value(member, field, (*path, name), layers)) is not member:
                repaired = dict(value) if repaired is value else repaired
                repaired[name] = better
        return repaired

    def _array(self, value: list[Any], items: Shape, path: Path, layers: int) -> list[Any]:
        repaired = value
        for position, item in _worth_a_look(value) if items.types & {"object", "array"} else ():
            if not item or type(item) not in _REPAIRABLE:
                continue
            if (better := self._value(item, items, (*path, position), layers)) is not item:
                repaired = list(value) if repaired is value else repaired
                repaired[position] = better
        return repaired

    def _value(self, value: Any, shape: Shape, path: Path, layers: int) -> Any:
        if type(value) is str:
            is_encoded = shape.strings is not None and opens(value) in shape.types
            if not is_encoded or layers == _MOST_LAYERS:
                return value
            self._count()
            value, layers = self._decode(value, path), layers + 1
        if type(value) is dict:
            return self.object(value, shape, path, layers) if "object" in shape.types else value
        return self._array(value, shape.items, path, layers)

    @staticmethod
    def _is_extra(name: str, shape: Shape) -> bool:
        return shape.is_closed and name not in shape.fields

    def _count(self) -> None:
        self._repairs += 1
        if self._repairs > _MOST_REPAIRS:
            raise _TooManyRepairs

    def _means_unset(self, path: Path, name: str) -> bool:
        self._count()
        if name in _OPAQUE:
            return True  # The request's own, which describe this call and so clear nothing.
        if self._is_update:
            return False  # It may mean "clear".
        if self._is_read:
            return (*path[-1:], name) != ("account", "sandbox")
        return name not in _LIMITING_FIELDS and not any(map(_limits, (*path, name)))


def _worth_a_look(items: list[Any]) -> Iterator[tuple[int, Any]]:
    """Passes over the clean runs of a long array, whose text is far quicker to search."""
    for start in range(0, len(items), _RUN):
        run = items[start : start + _RUN]
        if len(run) < _RUN or _WORTH_A_LOOK.search(encode(run)):
            yield from enumerate(run, start)


def _limits(step: str | int) -> bool:
    return isinstance(step, str) and not _LIMITING_WORDS.isdisjoint(step.split("_"))
