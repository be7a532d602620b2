"""`tools/list` entries, with input schemas small enough for a model's context.

They guide the caller and are never stricter than the full schemas, which do the judging.
"""

import re
from typing import Any

from adcp_http.core.protocol import schemas
from adcp_http.core.tools import Tool
from adcp_http.jsontext import Json

_LONGEST_TOOL_TEXT = 300
_LONGEST_FIELD_TEXT = 100
_LONGEST_ENUM = 10
_MOST_OPTIONAL_FIELDS = 8
_REQUIRED_DEPTH = 3
_SCALARS = ("string", "number", "integer", "boolean")


def describe(tool: Tool) -> Json:
    texts = tool.descriptions
    fields: Json = {}
    required: list[set[str]] = []
    # Clients drop arguments that are not listed, so every release's fields must be.
    for release in sorted(tool.contracts, reverse=True):
        root = _merged(release, {"$ref": tool.contracts[release].request_path})
        required.append(set(root["required"]))
        for name, schema in root["properties"].items():
            if name not in fields:
                depth = _REQUIRED_DEPTH if name in root["required"] or name == "packages" else 1
                fields[name] = _outline(release, schema, depth)
                if text := texts["fields"].get(name):
                    fields[name]["description"] = _opening(text, _LONGEST_FIELD_TEXT)
    fields.setdefault("adcp_version", {"type": "string"})
    always = [name for name in fields if all(name in names for names in required)]
    return {
        "name": tool.name,
        "description": _opening(texts["tool"], _LONGEST_TOOL_TEXT),
        "inputSchema": {"type": "object", "properties": fields, "required": always},
        "annotations": {"readOnlyHint": not tool.mutating},
    }


def _merged(release: str, schema: Json) -> Json:
    """The schema with its `$ref` and `allOf` folded in."""
    if "$ref" in schema:
        schema = schemas.load(release, schema["$ref"])
    merged: Json = {"properties": {}, "required": []}
    for part in [*(_merged(release, member) for member in schema.get("allOf", ())), schema]:
        merged |= part | {
            "properties": merged["properties"] | part.get("properties", {}),
            "required": merged["required"] + part.get("required", []),
        }
    return merged


def _outline(release: str, schema: Any, depth: int) -> Json:
    if not isinstance(schema, dict):
        return {}
    schema = _merged(release, schema)
    outline = {name: schema[name] for name in ("type", "format", "const") if name in schema}
    if 0 < len(schema.get("enum", ())) <= _LONGEST_ENUM:
        outline["enum"] = schema["enum"]
    if "items" in schema:
        outline["items"] = _outline(release, schema["items"], depth)
    arms = schema.get("oneOf") or schema.get("anyOf") or ()
    if depth and not schema["properties"] and 0 < len(arms) <= 3:
        outline["anyOf"] = [_outline(release, arm, depth) for arm in arms]
    elif depth and (members := _members(release, schema, depth)):
        outline["properties"] = members
        if required := [name for name in members if name in schema["required"]]:
            outline["required"] = required
    return outline


def _members(release: str, schema: Json, depth: int) -> Json:
    """Every required member, and the first few simple optional ones."""
    required, optional = {}, {}
    for name, member in schema["properties"].items():
        if name in schema["required"]:
            required[name] = _outline(release, member, depth - 1)
        elif depth > 2 or not schema["required"]:
            outline = _outline(release, member, 0)
            if outline.get("type") in _SCALARS and name not in schemas.ENVELOPE_FIELDS:
                optional[name] = outline
    return required | dict(list(optional.items())[:_MOST_OPTIONAL_FIELDS])


def _opening(text: str, longest: int) -> str:
    """As many whole sentences as fit, or as many words of the first."""
    text = " ".join(text.split())
    if len(text) <= longest:
        return text
    sentences = re.match(r".*[a-z0-9)`]{2}\.(?= [A-Z])", text[: longest + 2])
    return sentences[0] if sentences else text[:longest].rpartition(" ")[0] + "…"
