"""Makes valid messages out of the official schemas alone."""

import itertools
from functools import cache

import jsonschema_rs

from adcp_http.core.protocol import schemas

FORMATS = {
    "date-time": "2030-01-01T00:00:00Z",
    "date": "2030-01-01",
    "email": "ann@buyer.example",
    "uri": "https://buyer.example/a",
    "uuid": "123e4567-e89b-42d3-a456-426614174000",
}
TEXTS = [
    "abc", "buyer.example", "US", "USD", "US-CA", "en", "3.1", "1.0.0", "1", "12345678", "09:00",
    "2030-01", "#aabbcc", "a" * 16, "a" * 32, "a" * 43, "a" * 64, "sha256:" + "a" * 43,
    "sha256:" + "a" * 64, "P1D", "PT1H", "16:9", "/a", "a/b", "A" * 43, *FORMATS.values(),
]  # fmt: skip
MOST_TRIES = 40

load = cache(schemas.load)


class Instances:
    def __init__(self, release):
        self.release = release
        self._validators = {}
        self._made = {}

    def of_each_arm(self, path):
        """The least message for each arm of each union at its top. None where none was found."""
        root = load(self.release, path)
        parts = self._flat([root])
        arms = [arm for part in parts for key in ("oneOf", "anyOf") for arm in part.get(key, ())]
        return [self.make([root, arm]) for arm in arms] or [self.make([root])]

    def full(self, path, backwards=False):
        """With as many optional fields as go together, three levels down."""
        return self.make([load(self.release, path)], 3, backwards)

    def make(self, rules, depth=0, backwards=False, nth=0):
        key = (*map(id, rules), depth, backwards, nth)
        if key not in self._made:
            self._made[key] = rules, None  # ends a schema that contains itself
            choices = itertools.islice(self._choices(self._flat(rules), backwards), MOST_TRIES)
            values = (v for parts in choices for v in self._values(parts, depth, backwards))
            valid = (value for value in values if self._fits(rules, value))
            self._made[key] = rules, next(itertools.islice(valid, nth, None), None)
        return self._made[key][1]

    def _fits(self, rules, value):
        for rule in rules:
            if id(rule) not in self._validators:
                self._validators[id(rule)] = rule, self._compile(rule)
            if not self._validators[id(rule)][1].is_valid(value):
                return False
        return True

    def _compile(self, rule):
        if isinstance(rule, dict) and "$ref" in rule:
            return schemas.validator(self.release, rule["$ref"].lstrip("/"))
        return jsonschema_rs.Draft7Validator(
            rule,
            base_uri="adcp://schemas/rule.json",
            retriever=lambda uri: load(self.release, uri.removeprefix("adcp://schemas")),
            validate_formats=True,
        )

    def _flat(self, rules):
        parts = []
        for rule in filter(lambda rule: isinstance(rule, dict), rules):
            if "$ref" in rule:
                parts += self._flat([load(self.release, rule["$ref"])])
            else:
                parts += [rule, *self._flat(rule.get("allOf", ()))]
        return parts

    def _choices(self, parts, backwards, done=()):
        """The parts, with one arm of each union among them."""
        for part, key in itertools.product(parts, ("oneOf", "anyOf")):
            if key in part and (id(part), key) not in done:
                chosen = [arm for arm in part[key] if self._is_among(arm, parts)]
                for arm in chosen or part[key][:: -1 if backwards else 1]:
                    more = parts + self._flat([arm])
                    yield from self._choices(more, backwards, (*done, (id(part), key)))
                return
        yield parts

    def _is_among(self, arm, parts):
        return all(any(each is part for part in parts) for each in self._flat([arm]))

    def _values(self, parts, depth, backwards):
        def said(keyword):
            return [part[keyword] for part in parts if keyword in part]

        if literals := said("const") or [each for options in said("enum") for each in options]:
            yield from sorted(literals, key=lambda each: each != "completed")
            return
        types = [name for each in said("type") for name in ([each] if type(each) is str else each)]
        if "object" in types or (not types and (said("properties") or said("required"))):
            yield from self._objects(parts, depth, backwards)
        elif "array" in types:
            count = max([1 if depth else 0, *said("minItems")])
            items = [self.make(said("items"), depth, backwards, nth) for nth in range(count or 1)]
            yield [each or items[0] for each in items[:count]]
            yield [self.make(said("items") + said("contains"), depth, backwards)]
        elif "number" in types or "integer" in types:
            yield from (1, *said("minimum"), *said("maximum"), 0.5, 2)
        elif "boolean" in types:
            yield from (True, False)
        else:
            yield from (FORMATS[name] for name in said("format") if name in FORMATS)
            yield from TEXTS

    def _objects(self, parts, depth, backwards):
        names = [name for part in parts for name in part.get("properties", ())]
        names = list(dict.fromkeys(names))[:: -1 if backwards else 1]
        # Where the required fields are not enough, one more usually is.
        for extra in ([], *([name] for name in names), ["abc"]):
            value = self._object(parts, extra, depth, backwards)
            if not self._fits(parts, value):
                continue
            for name in names if depth else ():
                larger = self._object(parts, [*value, name], depth, backwards)
                value = larger if self._fits(parts, larger) else value
            yield value

    def _object(self, parts, extra, depth, backwards):
        value = {}
        for _ in range(3):
            rules = parts + self._consequences(parts, value) if value else parts
            names = [*extra, *(name for part in rules for name in part.get("required", ()))]
            value = {
                name: self.make(self._rules_for(name, rules), max(depth - 1, 0), backwards)
                for name in names
            }
            if self._fits(parts, value):
                break
        return value

    def _consequences(self, parts, value):
        found = []
        for part in parts:
            if "if" in part:
                found.append(part.get("then" if self._fits([part["if"]], value) else "else", {}))
            for name, needs in part.get("dependencies", {}).items():
                if name in value:
                    found.append({"required": needs} if isinstance(needs, list) else needs)
        found = next(self._choices(self._flat(found), False))
        return found and found + self._consequences(found, value)

    def _rules_for(self, name, parts):
        rules = [part["properties"][name] for part in parts if name in part.get("properties", ())]
        others = [part.get("additionalProperties") for part in parts]
        return rules or [each for each in others if isinstance(each, dict)]
