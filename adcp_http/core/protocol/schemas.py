"""The official AdCP schemas, read from the packed archive and compiled on first use."""

import zipfile
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.resources import files
from io import BytesIO
from json import loads
from typing import Any

import jsonschema_rs
from jsonschema_rs.canonical.json import to_string as canonical_json

from adcp_http import json
from adcp_http.json import Json

RELEASES = ("3.0", "3.1", "3.2")

ENVELOPE_FIELDS = frozenset({
    "adcp_major_version", "adcp_version", "context", "context_id", "governance_context",
    "idempotency_key", "push_notification_config",
})  # fmt: skip
"""What every tool accepts, whether or not its schema says so."""

UNLISTED_TOOLS = {
    "tasks/get": "core/tasks-get",
    "tasks_get": "core/tasks-get",
    "tasks/list": "core/tasks-list",
}
"""3.0's polling tools, which no manifest has. They are served, but not advertised."""

MEDIA_BUY_EVENTS = ("scheduled", "final", "delayed", "adjusted", "window_update", "impairment")

DISTINCT_ITEMS = "distinctItems"
"""Our own keyword, which means what `uniqueItems` does."""

_MOST_ITEMS_COMPARED_IN_A_REPLY = 32


@cache
def _archive() -> zipfile.ZipFile:
    # In memory, so that forked workers do not share a file position.
    return zipfile.ZipFile(BytesIO((files(__package__) / "schemas.zip").read_bytes()))


def load(release: str, reference: str) -> Any:
    """The schema at a path in the release, such as "/core/error.json#/properties/code"."""
    path, _, pointer = reference.partition("#")
    schema = json.decode(_archive().read(f"{release}/{path.lstrip('/')}"))
    for step in pointer.split("/")[1:]:
        schema = schema[int(step) if isinstance(schema, list) else step]
    return schema


@cache
def manifest(release: str) -> Json:
    content: Json = load(release, "manifest.json")
    for name, stem in UNLISTED_TOOLS.items():
        content["tools"][name] = {
            "protocol": "protocol",
            "mutating": False,
            "request_schema": f"{stem}-request.json",
            "response_schema": f"{stem}-response.json",
        }
    return content


@cache
def task_types(release: str) -> frozenset[str]:
    return frozenset(load(release, "enums/task-type.json")["enum"])


@cache
def validator(release: str, path: str, *, for_replies: bool = False) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft7Validator(
        _bundled(release, path, for_replies),
        # With any keyword of ours, the library is half as slow again, which replies would feel.
        keywords=None if for_replies else {DISTINCT_ITEMS: _DistinctItems},
        validate_formats=True,
        mask="the value",  # messages reach replies and logs, and a value may be a secret
    )


def _bundled(release: str, path: str, for_replies: bool) -> Json:
    """A schema and all that it refers to, as one document.

    Across documents the library compiles a schema again for each way to it, which takes three
    times the memory and the time.
    """
    definitions: Json = {}
    needed: list[str] = []

    def localised(schema: Json) -> Json:
        if isinstance(reference := schema.get("$ref"), str):
            file, _, pointer = reference.lstrip("/").partition("#")
            needed.append(file)
            schema["$ref"] = f"#/definitions/{file.replace('/', '~1')}{pointer}"
        return _unique_in_linear_time(for_replies, schema)

    root = localised({"$ref": path, "definitions": definitions})
    for file in needed:
        if file not in definitions:
            definitions[file] = loads(_archive().read(f"{release}/{file}"), object_hook=localised)
    if release >= "3.2" and path == "account/sync-accounts-request.json":
        # The schema leaves these out, but its text has them fail one account and not the call.
        subscriber = definitions["core/notification-config.json"]["properties"]
        subscriber["event_types"]["items"]["enum"] += [*MEDIA_BUY_EVENTS, "capabilities.changed"]
    return root


def _unique_in_linear_time(for_replies: bool, schema: Json) -> Json:
    """The library's own check is quadratic on items that it hashes alike, which texts are not.

    A reply may repeat a buyer's items, so the quick check of one fails any other long array.
    """
    if schema.get("uniqueItems") is True:
        del schema["uniqueItems"]
        few = _MOST_ITEMS_COMPARED_IN_A_REPLY if for_replies else 1
        choice: Json = {
            "if": {"anyOf": [{"maxItems": few}, {"items": {"type": "string"}}]},
            "then": {"uniqueItems": True},
            "else": False if for_replies else {DISTINCT_ITEMS: True},
        }
        schema.setdefault("allOf", []).append(choice)
    return schema


class _DistinctItems:
    def __init__(self, parent_schema: Json, value: Any, schema_path: list[str | int]) -> None:
        pass

    def validate(self, instance: Any) -> None:
        if has_repeats(instance):
            raise ValueError("has non-unique elements")


def has_repeats(items: list[Any]) -> bool:
    return len(set(map(canonical_json, items))) < len(items)


_load_once = cache(load)


def resolved(release: str, schema: Any) -> Json:
    """What a reference leads to, which is shared, so must not be changed."""
    while isinstance(schema, dict) and "$ref" in schema:
        schema = _load_once(release, schema["$ref"])
    return schema if isinstance(schema, dict) else {}


def variants(release: str, schema: Any) -> Iterator[Json]:
    """A schema, and all that it combines to describe the same value."""
    yield (schema := resolved(release, schema))
    for keyword in ("allOf", "anyOf", "oneOf"):
        for member in schema.get(keyword, ()):
            yield from variants(release, member)


def _fields(release: str, path: str) -> tuple[frozenset[str], bool]:
    """A message's top-level fields, and whether any form of it forbids others."""
    forms = list(variants(release, {"$ref": path}))
    closed = [form for form in forms if form.get("additionalProperties") is False]
    names = frozenset(name for form in closed or forms for name in form.get("properties", ()))
    return names, bool(closed)


class Contract:
    """What one release says about one tool."""

    def __init__(self, release: str, tool: str) -> None:
        entry = manifest(release)["tools"][tool]
        self.release = release
        self.tool = tool
        self.protocol: str = entry["protocol"]
        self.request_path: str = entry["request_schema"]
        self._response_path: str = entry["response_schema"]
        # Discovery tools count as mutating only so that they honour a key when given one.
        self.mutating = entry["mutating"] and entry.get("idempotency_requirement") != "optional"
        self._interim_paths: dict[str, str] = {
            path.removesuffix(".json").rpartition("-async-response-")[2]: path
            for path in entry.get("async_response_schemas", ())
        }

    @cached_property
    def request(self) -> jsonschema_rs.Validator:
        return validator(self.release, self.request_path)

    @cached_property
    def _response(self) -> jsonschema_rs.Validator:
        return validator(self.release, self._response_path, for_replies=True)

    def response(self, status: object, *, exact: bool = False) -> jsonschema_rs.Validator:
        """Unless `exact`, it also fails a reply that has too many items to compare quickly."""
        if status != "completed" and (path := self._interim_paths.get(str(status))):
            return validator(self.release, path)
        return validator(self.release, self._response_path) if exact else self._response

    @cached_property
    def request_fields(self) -> frozenset[str]:
        return _fields(self.release, self.request_path)[0]

    @cached_property
    def undeclared_envelope(self) -> frozenset[str]:
        """Envelope fields that a closed request schema would wrongly refuse."""
        names, closed = _fields(self.release, self.request_path)
        return ENVELOPE_FIELDS - names if closed else frozenset()

    @cached_property
    def response_fields(self) -> frozenset[str] | None:
        """All that a closed response schema allows, or None if it is open."""
        names, closed = _fields(self.release, self._response_path)
        return names if closed else None

    @cached_property
    def can_hand_off(self) -> bool:
        """Whether the release lets this tool answer `submitted`, and poll for it."""
        if self.tool not in task_types(self.release):
            return False
        forms = variants(self.release, {"$ref": self._response_path})
        statuses = (form.get("properties", {}).get("status", {}).get("const") for form in forms)
        return "submitted" in self._interim_paths or "submitted" in statuses


@cache
def contracts(tool: str) -> dict[str, Contract]:
    """The tool's contract in each release that has it, oldest first."""
    return {
        release: Contract(release, tool)
        for release in RELEASES
        if tool in manifest(release)["tools"]
    }
