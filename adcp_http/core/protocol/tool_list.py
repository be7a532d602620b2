"""`tools/list` entries, with input schemas small enough for a model's context.

They guide the caller and are never stricter than the full schemas, which do the judging. Some
clients drop what is not listed, so an object's outline is open, and names all its fields or none.
Some models refuse `const`, a list of types, or a schema with no type, so outlines have none.
"""

import re
from collections.abc import Collection

from adcp_http.core.call import Tool
from adcp_http.core.protocol import dialects
from adcp_http.core.protocol.shapes import Shape, request_shape
from adcp_http.json import Json

_LONGEST_TOOL_TEXT = 300
_LONGEST_FIELD_TEXT = 100
_LONGEST_ENUM = 10
_MOST_FIELDS_IF_OPTIONAL = 4
_DEEPEST = 2
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

_OPEN: Json = {"type": "object", "additionalProperties": True}

_WHO_PAYS = frozenset({"account", "brand"})
_TERMS = _WHO_PAYS | {
    "frequency_cap", "max_spend", "new_packages", "packages", "purchases", "targeting_overlay",
    "total_budget",
}  # fmt: skip
"""Optional objects that are outlined even so, in a tool that changes something."""

_COMMIT_MONEY = frozenset({
    "accept_proposal", "acquire_rights", "activate_signal", "buy_products", "create_media_buy",
})  # fmt: skip
_REMOVE = ("decline_", "delete_", "si_terminate_")
_REACH_OUTSIDE = _COMMIT_MONEY | {
    "build_creative", "control_media_buy", "get_creative_features", "get_products", "get_signals",
    "list_products", "preview_creative", "refine_proposals", "request_proposals", "search_brands",
    "si_initiate_session", "si_send_message", "sync_accounts", "sync_agent_notification_configs",
    "sync_audiences", "sync_catalogs", "sync_creatives", "sync_governance", "sync_principal",
    "update_media_buy", "update_rights",
}  # fmt: skip
"""These change what the public sees, or may turn to other parties or to a URL in the request."""


def describe(tool: Tool) -> Json:
    texts = tool.descriptions
    request = request_shape(*reversed(tool.contracts.values()))
    schema = _object(request, 0, _TERMS if tool.mutating else _WHO_PAYS, detailed=True)
    for name, outline in schema["properties"].items():
        if text := texts["fields"].get(name):
            parts = _opening(text, _LONGEST_FIELD_TEXT), outline.get("description")
            outline["description"] = " ".join(filter(None, parts))
    schema["properties"].setdefault("adcp_version", {"type": "string"})
    title = _title(tool.name)
    return {
        "name": tool.name,
        "title": title,
        "description": _opening(texts["tool"], _LONGEST_TOOL_TEXT),
        "inputSchema": schema,
        "annotations": {
            "title": title,  # where MCP 2025-03-26 has it
            "readOnlyHint": not tool.mutating,
            "destructiveHint": _is_destructive(tool.name),
            "idempotentHint": not tool.mutating or "idempotency_key" in request.required,
            "openWorldHint": tool.name in _REACH_OUTSIDE,
        },
    }


def _title(name: str) -> str:
    words = re.sub(r"^si_(.*)", r"\1 (sponsored intelligence)", name).replace("_", " ")
    return words.capitalize().replace("adcp", "AdCP")


def _is_destructive(name: str) -> bool:
    """Clients ask their user first, as they should before money is committed for good."""
    return dialects.is_update(name) or name.startswith(_REMOVE) or name in _COMMIT_MONEY


def _outline(shape: Shape, depth: int, wanted: Collection[str], *, detailed: bool) -> Json:
    arms: list[Json] = []
    for name in filter(shape.types.__contains__, _TYPES):
        if name == "object":
            arms.append(_object(shape, depth, wanted, detailed=detailed))
        elif name == "array":
            items = _outline(shape.items, depth, wanted, detailed=detailed)
            arms.append({"type": name, "items": items})
        else:
            arms += _strings(shape, depth) if name == "string" else [{"type": name}]
    if not arms:
        return {"anyOf": [{"type": name} for name in ("string", "number", "boolean")] + [_OPEN]}
    return {"anyOf": arms} if len(arms) > 1 else arms[0]


def _strings(shape: Shape, depth: int) -> list[Json]:
    if shape.strings and len(shape.strings) <= _LONGEST_ENUM and depth <= _DEEPEST:
        return [{"type": "string", "enum": sorted(shape.strings)}]
    if shape.format != "date-time":
        return [{"type": "string"}]
    words = [{"type": "string", "enum": sorted(set(shape.literals))}] if shape.literals else []
    return [{"type": "string", "format": shape.format}, *words]


def _object(shape: Shape, depth: int, wanted: Collection[str], *, detailed: bool) -> Json:
    outline = dict(_OPEN)
    required = [name for name in shape.fields if name in shape.required]
    if depth and (shape.is_map or not detailed):
        return outline
    outline["properties"] = {name: _field(name, shape, depth + 1, wanted) for name in shape.fields}
    if required or not depth:
        outline["required"] = required
    if depth and (alternatives := shape.alternatives):
        choices = dict.fromkeys(" and ".join(names) for names in alternatives)
        outline["description"] = f"Send {', or '.join(choices)}."
    return outline


def _field(name: str, parent: Shape, depth: int, wanted: Collection[str]) -> Json:
    shape = parent.fields[name]
    small = depth == 1 and len(shape.fields) <= _MOST_FIELDS_IF_OPTIONAL
    detailed = depth <= _DEEPEST and (small or name in parent.required or name in wanted)
    if name == "brand" and depth > 1 and "domain" in shape.required:
        # Every tool's `account` has one, so its outline would be a tenth of the list.
        return _OPEN | {"description": "Send domain."}
    return _outline(shape, depth, wanted, detailed=detailed)


def _opening(text: str, longest: int) -> str:
    """As many whole sentences as fit, or as many words of the first."""
    text = " ".join(text.split())
    if len(text) <= longest:
        return text
    sentences = re.match(r".*[a-z0-9)`]{2}\.(?= [A-Z])", text[: longest + 2])
    return sentences[0] if sentences else text[:longest].rpartition(" ")[0] + "…"
