"""Builds costly requests from the schemas: each place in each tool, filled in each way."""

import random
from typing import NamedTuple

from adcp_http import json
from adcp_http.core.protocol import schemas
from adcp_http.testing import build_request
from adcp_http.testing.instances import Instances, load

HOLE = "\0hole"


class Place(NamedTuple):
    """An array, union, pattern or open object, in the smallest request that reaches it."""

    release: str
    tool: str
    path: str
    kind: str
    request: dict
    example: object
    """A value that fits there, as far as one was found. For an array, an item."""


class Shape(NamedTuple):
    place: Place
    filling: str

    def __str__(self):
        place = self.place
        return f"{place.tool} {place.release}, `{place.path or '.'}`: {self.filling}"

    def arguments(self, values, size):
        """As JSON, with at most about this many values and bytes."""
        place = self.place
        request = place.request | {"adcp_version": place.release}
        if "idempotency_key" in request:
            request["idempotency_key"] = f"key-{random.SystemRandom().getrandbits(128):x}"
        frame = json.encode(request)
        values -= 20 + _values_in(frame)
        filling = FILLINGS[place.kind][self.filling](place.example, values, size - len(frame) - 300)
        return frame.replace(json.encode(HOLE), filling)


def _values_in(text):
    return 1 + text.count(b",") + text.count(b"[") + text.count(b"{")


def _many(make, *, named=False, last=b"", weight=None):
    """A filling that repeats `make(example, n)`, in an array or under names in an object."""

    def fill(example, values, size):
        item = make(example)
        sample = item(values)
        length = min(
            values // (weight or _values_in(sample)), size // (len(sample) + 1 + 9 * named)
        )
        if named:
            return b"{%b}" % b",".join(b'"k%x":%b' % (n, item(n)) for n in range(length))
        return b"[%b]" % b",".join([*map(item, range(length)), *filter(None, [last])])

    return fill


def _same(text):
    return lambda example: lambda n: text


def _copies(example):
    text = json.encode(example)
    return lambda n: text


def _as_text(example):
    return _copies(json.encode(example).decode())


def _distinct(example):
    if isinstance(example, dict):
        before, after = json.encode(example | {"x": HOLE}).split(json.encode(HOLE))
        return lambda n: b"%b%d%b" % (before, n, after)
    return lambda n: (b'"a%d"' if isinstance(example, str) else b"%d") % n


def _numbers_from(first):
    return lambda example: lambda n: b"%d" % (first + n)


def _hashed_alike(example):
    """Distinct values with the same leaves."""
    return lambda n: b"[%b]" % b",".join((b"[]", b"{}")[n >> bit & 1] for bit in range(16))


def _chain(example):
    return lambda n: b'{"a%x":{"b%x":{"c%x":{"d%x":{"e%x":%d}}}}}' % ((n,) * 6)


def _beside(fill):
    """The example, with the filling as one more member."""

    def inside(example, values, size):
        text = json.encode((example if isinstance(example, dict) else {}) | {"x": HOLE})
        return text.replace(
            json.encode(HOLE), fill(None, values - _values_in(text), size - len(text))
        )

    return inside


def _text(unit, start=b"", end=b""):
    return lambda example, values, size: b'"%b%b%b"' % (start, unit * (size // len(unit)), end)


_chains = _many(_chain)
_ARRAY = {
    "wrong items": _many(_same(b"1")),
    "empty objects": _many(_same(b"{}")),
    "copies of an item": _many(_copies),
    "items sent as text": _many(_as_text, weight=4),
    "distinct items": _many(_distinct),
    "a wrong last item": _many(_distinct, last=b"null"),
    "31-digit integers": _many(_numbers_from(10**30), weight=32),
    "integers near 2^64": _many(_numbers_from(2**64 - 10**7)),
    "huge floats": _many(_same(b"1e308"), weight=309),
    "items that hash alike": _many(_hashed_alike),
    "nested objects": _chains,
}
_OBJECT = {
    "many wrong members": _many(_same(b"1"), named=True),
    "many empty members": _many(_same(b"{}"), named=True),
    "many nulls": _many(_same(b"null"), named=True),
    "many fitting members": _many(_copies, named=True),
    "a member of nested objects": _beside(_chains),
    "a member of nested arrays": _beside(_many(_same(b"[" * 40 + b"]" * 40))),
    "a credential at the end": _beside(_many(_chain, last=b'{"api_key":1}')),
    "a long name": lambda example, values, size: b'{"%b":1}' % (b"a" * size),
}
_TEXT = {
    "a long word": _text(b"a"),
    "a long word with a wrong end": _text(b"a", end=b"!"),
    "a long host name": _text(b"a.", b"https://", b"!"),
    "a long duration": _text(b"1", b"P", b"!"),
    "escapes": _text(b'\\"\\\\\\n'),
    "wide characters": _text(b"a", end="\U0001f600".encode()),
}
FILLINGS = {
    "array": _ARRAY,
    "unique array": _ARRAY,
    "open object": _OBJECT,
    "text": _TEXT,
    "union": _ARRAY | _OBJECT | _TEXT,
}


def _resolved(release, schema):
    """The schema, with its `$ref` followed and its `allOf` folded in."""
    while isinstance(schema, dict) and "$ref" in schema:
        schema = load(release, schema["$ref"])
    if not isinstance(schema, dict):
        return {}
    whole = {keyword: value for keyword, value in schema.items() if keyword != "allOf"}
    for member in schema.get("allOf", ()):
        whole = _joined(whole, _resolved(release, member))
    return whole


def _joined(one, other):
    properties = other.get("properties", {}) | one.get("properties", {})
    required = list(dict.fromkeys([*one.get("required", ()), *other.get("required", ())]))
    return other | one | {"properties": properties, "required": required}


def _forms(release, schema):
    """Each arm of a union, joined with what the arms share."""
    schema = _resolved(release, schema)
    keyword = next((keyword for keyword in ("oneOf", "anyOf") if keyword in schema), None)
    if keyword is None:
        return [schema]
    common = {name: value for name, value in schema.items() if name != keyword}
    return [_joined(common, form) for arm in schema[keyword] for form in _forms(release, arm)]


def _example(release, schema):
    return Instances(release).make([schema or {}])


def places(release, tool, seen):
    """`seen` holds the schemas already visited, each of which is visited once."""

    def visit(schema, path, put):
        if (key := json.encode([path.rpartition(".")[2], schema])) in seen:
            return
        seen.add(key)

        def place(kind, of):
            return Place(release, tool, path.lstrip("."), kind, put(HOLE), _example(release, of))

        forms = _forms(release, schema)
        if len(forms) > 1 and path:
            yield place("union", schema)
        for form in forms:
            if "items" in form:
                yield place("unique array" if form.get("uniqueItems") else "array", form["items"])
                yield from visit(form["items"], f"{path}[]", lambda value: put([value]))
            elif "pattern" in form or "format" in form:
                yield place("text", form)
            elif form.get("type") == "object" or form.get("properties"):
                base = (
                    _example(release, form) if path else build_request(tool, adcp_version=release)
                )
                base = base if isinstance(base, dict) else {}
                members = dict(form.get("properties", {}))
                for others in (
                    form.get("additionalProperties", True),
                    *form.get("patternProperties", {}).values(),
                ):
                    if isinstance(others, dict):
                        members["any"] = others
                if path and ("any" in members or form.get("additionalProperties", True)):
                    yield place("open object", members.get("any", form))
                for name, member in members.items():

                    def put_member(value, name=name, base=base):
                        return put(base | {name: value})

                    yield from visit(member, f"{path}.{name}", put_member)

    yield from visit({"$ref": schemas.contracts(tool)[release].request_path}, "", lambda v: v)


def all_shapes(seed, tools=None):
    """Every filling of every place, in an order set by the seed. So is which tool stands for a
    schema that several share."""
    chance = random.Random(seed)
    found, seen = [], set()
    for release in reversed(schemas.RELEASES):
        names = [name for name in schemas.manifest(release)["tools"] if name in (tools or [name])]
        chance.shuffle(names)
        for tool in names:
            if tool not in schemas.UNLISTED_TOOLS:
                found += places(release, tool, seen)
    every = [Shape(place, filling) for place in found for filling in FILLINGS[place.kind]]
    chance.shuffle(every)
    return every
