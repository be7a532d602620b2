"""Makes values that fit the official schemas, out of those schemas alone."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, product
from typing import Any

import jsonschema_rs

from adcp_http.core.protocol import schemas
from adcp_http.json import Json

Rules = list[Any]
"""Schemas that one value must fit, all at once."""

FORMATS = {
    "date-time": "2099-01-01T00:00:00Z",
    "date": "2099-01-01",
    "email": "ann@buyer.example",
    "uri": "https://buyer.example/a",
    "uuid": "123e4567-e89b-42d3-a456-426614174000",
}
TEXTS = [
    "abc", "buyer.example", "US", "USD", "US-CA", "en", "3.1", "1.0.0", "1", "12345678", "09:00",
    "2099-01", "#aabbcc", "a" * 16, "a" * 32, "a" * 43, "a" * 64, "sha256:" + "a" * 43,
    "sha256:" + "a" * 64, "P1D", "PT1H", "16:9", "/a", "a/b", "A" * 43, *FORMATS.values(),
]  # fmt: skip
MOST_TRIES = 40

load = cache(schemas.load)


class Instances:
    def __init__(self, release: str, *, backwards: bool = False) -> None:
        """`backwards` prefers the last arm of each union, and the last optional fields."""
        self.release = release
        self._step = -1 if backwards else 1
        # Both are keyed by the ids of rules, which the values therefore keep alive.
        self._validators: dict[int, tuple[Any, jsonschema_rs.Validator]] = {}
        self._made: dict[tuple[int, ...], tuple[Rules, Any]] = {}

    def make(self, rules: Rules, depth: int = 0, nth: int = 0) -> Any:
        """The nth value found, or None. It has optional fields too, `depth` levels down."""
        key = (*map(id, rules), depth, nth)
        if key not in self._made:
            self._made[key] = rules, None  # ends a schema that contains itself
            values = (v for parts in self._forms(rules) for v in self._values(parts, depth))
            valid = (value for value in values if self.fits(rules, value))
            self._made[key] = rules, next(islice(valid, nth, None), None)
        return self._made[key][1]

    def complete(self, rules: Rules, given: Any) -> Any:
        """`given`, with what its objects lack at any depth. If nothing fits, the nearest try."""
        if not isinstance(given, dict | list) or self.fits(rules, given):
            return given
        tries: list[Any] = []
        for parts in self._forms(rules):
            if isinstance(given, list):
                tries.append([self.complete(_said(parts, "items"), item) for item in given])
            else:
                tries.append(next(self._objects(parts, 0, given), self._object(parts, 0, given)))
        return min(tries, key=lambda value: (not self.fits(rules, value), len(value)))

    def fits(self, rules: Rules, value: Any) -> bool:
        for rule in rules:
            if id(rule) not in self._validators:
                self._validators[id(rule)] = rule, self._compile(rule)
            if not self._validators[id(rule)][1].is_valid(value):
                return False
        return True

    def flat(self, rules: Rules) -> list[Json]:
        """With each `$ref` and `allOf` followed."""
        parts = []
        for rule in filter(lambda rule: isinstance(rule, dict), rules):
            if "$ref" in rule:
                parts += self.flat([load(self.release, rule["$ref"])])
            else:
                parts += [rule, *self.flat(rule.get("allOf", ()))]
        return parts

    def _compile(self, rule: Any) -> jsonschema_rs.Validator:
        if isinstance(rule, dict) and "$ref" in rule:
            return schemas.validator(self.release, rule["$ref"].lstrip("/"))
        return jsonschema_rs.Draft7Validator(
            rule,
            base_uri="adcp://schemas/rule.json",
            retriever=lambda uri: load(self.release, uri.removeprefix("adcp://schemas")),
            validate_formats=True,
        )

    def _forms(self, rules: Rules) -> Iterator[list[Json]]:
        return islice(self._choices(self.flat(rules)), MOST_TRIES)

    def _choices(
        self, parts: list[Json], done: Sequence[tuple[int, str]] = ()
    ) -> Iterator[list[Json]]:
        """The parts, with one arm of each union among them."""
        for part, key in product(parts, ("oneOf", "anyOf")):
            if key in part and (id(part), key) not in done:
                chosen = [arm for arm in part[key] if self._is_among(arm, parts)]
                for arm in chosen or part[key][:: self._step]:
                    yield from self._choices(parts + self.flat([arm]), (*done, (id(part), key)))
                return
        yield parts

    def _is_among(self, arm: Json, parts: list[Json]) -> bool:
        return all(any(each is part for part in parts) for each in self.flat([arm]))

    def _values(self, parts: list[Json], depth: int) -> Iterator[Any]:
        options = [each for listed in _said(parts, "enum") for each in listed]
        if literals := _said(parts, "const") or options:
            yield from sorted(literals, key=lambda each: each != "completed")
            return
        types = [
            name
            for each in _said(parts, "type")
            for name in ([each] if type(each) is str else each)
        ]
        has_fields = _said(parts, "properties") or _said(parts, "required")
        if "object" in types or (has_fields and not types):
            yield from self._objects(parts, depth, {})
        elif "array" in types:
            count, rules = (
                max([1 if depth else 0, *_said(parts, "minItems")]),
                _said(parts, "items"),
            )
            items = [self.make(rules, depth, nth) for nth in range(count or 1)]
            yield [each or items[0] for each in items[:count]]
            yield [self.make(rules + _said(parts, "contains"), depth)]
        elif "number" in types or "integer" in types:
            yield from (1, *_said(parts, "minimum"), *_said(parts, "maximum"), 0.5, 2)
        elif "boolean" in types:
            yield from (True, False)
        else:
            yield from (FORMATS[name] for name in _said(parts, "format") if name in FORMATS)
            yield from TEXTS

    def _objects(self, parts: list[Json], depth: int, given: Json) -> Iterator[Json]:
        declared = (name for fields in _said(parts, "properties") for name in fields)
        names = list(dict.fromkeys(declared))[:: self._step]
        # Where the required fields are not enough, one more usually is.
        for extra in ([], *([name] for name in names), ["abc"]):
            value = self._object(parts, depth, given, extra)
            if not self.fits(parts, value):
                continue
            for name in names if depth else ():
                larger = self._object(parts, depth, given, [*value, name])
                value = larger if self.fits(parts, larger) else value
            yield value

    def _object(
        self, parts: list[Json], depth: int, given: Json, extra: Sequence[str] = ()
    ) -> Json:
        value: Json = {}
        for _ in range(3):
            rules = parts + self._consequences(parts, value) if value else parts
            names = [*given, *extra, *(name for each in _said(rules, "required") for name in each)]
            value = {
                name: self.complete(_rules_for(name, rules), given[name])
                if name in given
                else self.make(_rules_for(name, rules), max(depth - 1, 0))
                for name in dict.fromkeys(names)
            }
            if self.fits(parts, value):
                break
        return value

    def _consequences(self, parts: list[Json], value: Json) -> list[Json]:
        found = []
        for part in parts:
            if "if" in part:
                found.append(part.get("then" if self.fits([part["if"]], value) else "else", {}))
            for name, needs in part.get("dependencies", {}).items():
                if name in value:
                    found.append({"required": needs} if isinstance(needs, list) else needs)
        found = next(self._forms(found))
        return found and found + self._consequences(found, value)


def _said(parts: list[Json], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _rules_for(name: str, parts: list[Json]) -> Rules:
    rules = [fields[name] for fields in _said(parts, "properties") if name in fields]
    return rules or [each for each in _said(parts, "additionalProperties") if type(each) is dict]
