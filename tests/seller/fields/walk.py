"""The fields of a request's schema, and a request that has a given one."""

from copy import deepcopy
from functools import cache
from itertools import islice, product

from jsonschema_rs import Draft7Validator

from adcp_http.core.protocol import schemas

_TEXTS = (
    "sample", "US", "USD", "US-CA", "en", "sample.example", "https://sample.example/a",
    "a@sample.example", "2040-01-01T00:00:00Z", "2040-01-01", "12:00", "1", "1:1", "3.2", "a" * 64,
    "sha256:" + "a" * 64, "sha256:" + "A" * 43, "123e4567-e89b-42d3-a456-426614174000",
)  # fmt: skip
_MOST_TRIED = 12


@cache
def _load(release, reference):
    file = reference.partition("#")[0]

    def anchored(node):
        if isinstance(node, list):
            return [anchored(each) for each in node]
        if not isinstance(node, dict):
            return node
        is_local = str(node.get("$ref")).startswith("#")
        return {k: file + v if k == "$ref" and is_local else anchored(v) for k, v in node.items()}

    return anchored(schemas.load(release, reference))


def _forms(release, node, seen):
    """All that describes one value, or the items of a list, with the references that led there."""
    if not isinstance(node, dict):
        return
    if (reference := node.get("$ref")) and reference not in seen:
        yield from _forms(release, _load(release, reference), seen | {reference})
    yield node, seen
    members = [each for word in ("allOf", "anyOf", "oneOf") for each in node.get(word, ())]
    for each in (*members, *map(node.get, ("then", "else", "items"))):
        yield from _forms(release, each, seen)


@cache
def fields_of(release, request_path):
    """Each field's path, such as "packages.budget", and the schemas that describe it."""
    found = {}

    def visit(node, prefix, seen):
        for form, followed in _forms(release, node, seen):
            for name, schema in form.get("properties", {}).items():
                if schema is not False:
                    found.setdefault(prefix + name, []).append(schema)
                    visit(schema, f"{prefix}{name}.", followed)

    visit({"$ref": request_path}, "", frozenset())
    return found


def requests_with(release, request_path, base, path, samples):
    """Copies of a request that have the field. Most are valid, and the caller picks."""
    fields, steps = fields_of(release, request_path), path.split(".")

    def values(where):
        if where in samples:
            return [samples[where]]
        made = (value for schema in fields.get(where, ()) for value in _values(release, schema))
        return list(islice(made, _MOST_TRIED))

    def put(holder, depth):
        if isinstance(holder, list):
            yield from ([each, *holder[1:]] for each in put(next(iter(holder), {}), depth))
        elif isinstance(holder, dict):
            name, where = steps[depth], ".".join(steps[: depth + 1])
            if depth + 1 == len(steps):
                yield from (holder | {name: value} for value in values(where))
            else:
                for inner in [holder[name]] if name in holder else values(where):
                    yield from (holder | {name: each} for each in put(inner, depth + 1))

    return map(deepcopy, put(base, 0))


def _values(release, schema, depth=0):
    """Small values that are likely to fit. None is false, zero or empty if that can be helped."""
    if not isinstance(schema, dict) or depth > 8:
        yield "sample"
    elif "$ref" in schema or "allOf" in schema:
        rest = {word: value for word, value in schema.items() if word not in ("$ref", "allOf")}
        parts = [_load(release, schema["$ref"])] if "$ref" in schema else schema["allOf"]
        yield from _values(release, _joined(rest, *parts), depth)
    elif word := next((word for word in ("oneOf", "anyOf") if word in schema), None):
        rest = {name: value for name, value in schema.items() if name != word}
        for member in schema[word]:
            yield from islice(_values(release, _joined(rest, member), depth), 2)
    elif "const" in schema or "enum" in schema:
        choices = schema.get("enum") or [schema["const"]]
        yield from sorted(choices, key=lambda each: each == schema.get("default"))
    else:
        yield from _of_type(release, schema, depth)


def _of_type(release, schema, depth):
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "boolean":
            yield not schema.get("default")
        case "integer" | "number":
            yield min(max(schema.get("minimum", 1), 1), schema.get("maximum", float("inf")))
        case "string":
            yield from filter(Draft7Validator(schema, validate_formats=True).is_valid, _TEXTS)
        case "array":
            for item in _values(release, schema.get("items"), depth + 1):
                yield [item] * max(schema.get("minItems", 1), 1)
        case "object":
            known, needed = schema.get("properties", {}), schema.get("required", [])
            for names in (needed, *([*needed, name] for name in known if name not in needed)):
                each = (islice(_values(release, known.get(n), depth + 1), 2) for n in names)
                for values in islice(product(*each), 2):
                    yield dict(zip(names, values, strict=True))


def _joined(*parts):
    joined = {}
    for part in parts:
        joined |= part | {
            "properties": part.get("properties", {}) | joined.get("properties", {}),
            "required": [*joined.get("required", ()), *part.get("required", ())],
        }
    return {word: value for word, value in joined.items() if value not in ({}, [])}
