"""What the schemas allow at one place in a message, whichever arm of a union is meant."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any

from adcp_http.core.protocol import schemas
from adcp_http.json import Json

Declaration = tuple[str, Any]
"""A release, and one of its schemas."""

_Allowed = frozenset[str] | None
"""None stands for anything."""

_TYPE_NAMES = {
    bool: "boolean", dict: "object", float: "number", int: "number", list: "array", str: "string",
    type(None): "null",
}  # fmt: skip


class Shape:
    """The union of all the declarations of a value, so it may allow more than they do together.

    Its parts are worked out on first use, because some schemas contain themselves.
    """

    def __init__(self, declarations: Iterable[Declaration]) -> None:
        self._all = [each for each in declarations if isinstance(each[1], dict)]

    @cached_property
    def types(self) -> frozenset[str]:
        """Empty if no type is declared."""
        found = {name for each in self._all for name in _allowed(*each, _own_types) or ()}
        return frozenset(found - {"integer"} if "number" in found else found)

    @cached_property
    def strings(self) -> _Allowed:
        """The strings that it can be, unless it can be any."""
        return _union(_allowed(*each, _own_strings) for each in self._typed)

    @cached_property
    def format(self) -> str | None:
        """The format of its strings, other than its `literals`."""
        free = (form for _, form in self._forms if _literals(form) is None)
        formats = {form.get("format") for form in free if "string" in _type_names(form)}
        return formats.pop() if len(formats) == 1 else None

    @cached_property
    def literals(self) -> list[Any]:
        return [each for _, form in self._forms for each in _literals(form) or ()]

    @cached_property
    def fields(self) -> dict[str, "Shape"]:
        found: dict[str, list[Declaration]] = {}
        for release, form in self._forms:
            for name, schema in form.get("properties", {}).items():
                found.setdefault(name, []).append((release, schema))
        return {name: Shape(declarations) for name, declarations in found.items()}

    @cached_property
    def required(self) -> frozenset[str]:
        """The fields that every form of it needs."""
        return _common(_required(*each) for each in self._typed)

    @cached_property
    def alternatives(self) -> list[list[str]]:
        """What each arm needs besides, if it is a union of objects that differ in that."""
        arms = self._forms[0][1].get("oneOf", ()) if self._forms else ()
        needs = [sorted(_required(self._forms[0][0], arm) - self.required) for arm in arms]
        return needs if all(needs) else []

    @cached_property
    def others(self) -> "Shape":
        """The values of a map, whose keys the sender chooses."""
        return Shape(
            (release, schema)
            for release, form in self._forms
            for schema in (
                form.get("additionalProperties"),
                *form.get("patternProperties", {}).values(),
            )
        )

    @cached_property
    def is_map(self) -> bool:
        """Whether some declaration leaves the names of its fields to the sender."""
        shapes = (Shape([each]) for each in self._typed)
        return bool(self.others.types) or any(
            "object" in shape.types and not shape.fields for shape in shapes
        )

    @cached_property
    def is_closed(self) -> bool:
        return any(form.get("additionalProperties") is False for _, form in self._forms)

    @cached_property
    def items(self) -> "Shape":
        return Shape((release, form.get("items")) for release, form in self._forms)

    @cached_property
    def _typed(self) -> list[Declaration]:
        """A declaration with no type only adds a rule to one that has."""
        return [each for each in self._all if _allowed(*each, _own_types)] or self._all

    @cached_property
    def _forms(self) -> list[Declaration]:
        return [(each[0], form) for each in self._all for form in schemas.variants(*each)]


@cache
def request_shape(*contracts: schemas.Contract) -> Shape:
    return Shape((contract.release, {"$ref": contract.request_path}) for contract in contracts)


def _unions(schema: Json) -> list[list[Json]]:
    return [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]


def _allowed(release: str, schema: Json, own: Callable[[Json], _Allowed]) -> _Allowed:
    """What `own` reads from one schema, narrowed by each `allOf` and each union in it."""
    schema = schemas.resolved(release, schema)
    limits = [
        own(schema),
        *(_allowed(release, part, own) for part in schema.get("allOf", ())),
        *(_union(_allowed(release, arm, own) for arm in arms) for arms in _unions(schema)),
    ]
    known = [limit for limit in limits if limit is not None]
    return _common(known) if known else None


def _required(release: str, schema: Json) -> frozenset[str]:
    schema = schemas.resolved(release, schema)
    return frozenset(schema.get("required", ())).union(
        *(_required(release, part) for part in schema.get("allOf", ())),
        *(_common(_required(release, arm) for arm in arms) for arms in _unions(schema)),
    )


def _union(sets: Iterable[_Allowed]) -> _Allowed:
    found: frozenset[str] = frozenset()
    for each in sets:
        if each is None:
            return None
        found |= each
    return found


def _common(sets: Iterable[frozenset[str]]) -> frozenset[str]:
    first, *rest = [*sets] or [frozenset()]
    return first.intersection(*rest)


def _literals(schema: Json) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _type_names(schema: Json) -> list[str]:
    declared = schema.get("type") or [_TYPE_NAMES[type(each)] for each in _literals(schema) or ()]
    return [declared] if isinstance(declared, str) else declared


def _own_types(schema: Json) -> _Allowed:
    names = _type_names(schema)
    return frozenset([*names, "integer"] if "number" in names else names) or None


def _own_strings(schema: Json) -> _Allowed:
    if (literals := _literals(schema)) is not None:
        return frozenset(each for each in literals if isinstance(each, str))
    names = _type_names(schema)
    return frozenset() if names and "string" not in names else None
