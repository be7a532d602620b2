"""`get_adcp_capabilities`: derived from what is registered and configured, then extended."""

from collections.abc import Iterable, Mapping
from typing import Any

from adcp_http import jsontext
from adcp_http.core.options import CoreOptions
from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.versions import MAJOR, Versions
from adcp_http.core.tools import Tool
from adcp_http.jsontext import Json

"""Gives the capabilities that a layer outside the core provides."""

_PROTOCOLS = {
    "brand": "brand",
    "collection": "governance",
    "content-standards": "governance",
    "creative": "creative",
    "governance": "governance",
    "media-buy": "media_buy",
    "property": "governance",
    "signals": "signals",
    "sponsored-intelligence": "sponsored_intelligence",
}
# Sellers and creative agents both have these, so they tell nothing while other tools do.
_EITHER_SIDE = ("list_creative_formats", "list_creatives", "sync_creatives")
_LIFECYCLE_TOOLS = (
    "list_products", "request_proposals", "refine_proposals", "decline_proposals", "buy_products",
    "accept_proposal", "control_media_buy",
)  # fmt: skip


def derive(
    tools: Mapping[str, Tool], release: str, versions: Versions, options: CoreOptions
) -> Json:
    served = {name: tool for name, tool in tools.items() if release in tool.contracts}
    protocols = _protocols(served, release)
    idempotency = {"supported": True, "replay_ttl_seconds": options.replay_ttl_seconds}
    derived: Json = {
        "adcp": {
            "major_versions": [MAJOR],
            "supported_versions": list(versions.supported),
            "idempotency": idempotency,
        },
        "supported_protocols": protocols,
    }
    if "media_buy" in protocols:
        derived["account"] = {"supported_billing": ["operator"]}
    if lifecycle := [name for name in _LIFECYCLE_TOOLS if name in served]:
        derived["media_buy"] = {"lifecycle_tools": lifecycle}
    return derived


def compliance_testing(scenarios: Iterable[str], release: str) -> Json:
    """What an agent with the test controller adds. 3.0 can name only some scenarios here."""
    response = schemas.load(release, "protocol/get-adcp-capabilities-response.json")
    allowed = response["properties"]["compliance_testing"]["properties"]["scenarios"]["items"]
    named = sorted(name for name in scenarios if name in allowed.get("enum", (name,)))
    return {"compliance_testing": {"scenarios": named}} if named else {}


def merge(base: Json, extension: Any) -> Json:
    """Objects merge, key by key. Anything else replaces."""
    merged = dict(base)
    for name, value in jsontext.decode(jsontext.encode(extension)).items():
        both = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = merge(merged[name], value) if both else value
    return merged


def _protocols(tools: Mapping[str, Tool], release: str) -> list[str]:
    telling = {
        "creative" if name == "build_creative" else _PROTOCOLS.get(tool.contracts[release].protocol)
        for name, tool in tools.items()
        if name not in _EITHER_SIDE
    }
    # The schema demands at least one, even of an agent that has no tools yet.
    fallback = "creative" if any(name in tools for name in _EITHER_SIDE) else "media_buy"
    return sorted(protocol for protocol in telling if protocol) or [fallback]
