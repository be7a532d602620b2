"""`get_adcp_capabilities`: derived from what is registered and configured, then extended."""

import hashlib
from collections.abc import Mapping
from typing import Any

from adcp_http import json
from adcp_http.core.call import Tool
from adcp_http.core.options import CoreOptions
from adcp_http.core.protocol.versions import MAJOR, Versions
from adcp_http.json import Json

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
_EITHER_SIDE = ("list_creative_formats", "list_creatives", "sync_creatives", "validate_input")
_LIFECYCLE_TOOLS = (
    "list_products", "request_proposals", "refine_proposals", "decline_proposals", "buy_products",
    "accept_proposal", "control_media_buy",
)  # fmt: skip
_EXPERIMENTAL = "experimental_features"
_EXPERIMENTAL_TOOLS = {
    "account.change_feed": ("list_account_changes",),
    "brand.rights_lifecycle": ("search_brands", "get_rights", "acquire_rights", "update_rights"),
    "governance.campaign": (
        "sync_plans", "check_governance", "report_plan_outcome", "report_plan_adjustment",
        "get_plan_audit_logs",
    ),
    "media_buy.reporting_delivery": (
        "get_reporting_status", "sync_reporting_status", "sync_reporting_receipts",
    ),
    "protocol.principal": ("get_principal", "sync_principal"),
    "sponsored_intelligence.core": (
        "si_get_offering", "si_initiate_session", "si_send_message", "si_terminate_session",
    ),
    "trusted_match.core": ("context_match", "identity_match"),
}  # fmt: skip
_CHANGES = {
    "cache_ttl_seconds": 3600,
    "notifications": {
        "supported": True,
        "registration_task": "sync_agent_notification_configs",
        "event_types": ["capabilities.changed"],
    },
}
_AGENT_TYPES = {
    "media_buy": "sales",
    "signals": "signals",
    "creative": "creative",
    "governance": "governance",
    "measurement": "measurement",
}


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
    if features := [id for id, names in _EXPERIMENTAL_TOOLS.items() if served.keys() & names]:
        derived[_EXPERIMENTAL] = features
    if "sync_agent_notification_configs" in served:
        derived["adcp"]["capability_changes"] = _CHANGES
    return derived


def with_version(capabilities: Json) -> Json:
    """Adds the version that `capabilities.changed` names, unless the agent has its own.

    It is a digest, so that all workers agree on it. `identity` follows the request's host.
    """
    changes = capabilities["adcp"].get("capability_changes")
    if not changes or "capabilities_version" in changes:
        return capabilities
    digest = hashlib.sha256(json.encode({**capabilities, "identity": None})).hexdigest()[:32]
    changes = changes | {"capabilities_version": digest}
    return capabilities | {"adcp": capabilities["adcp"] | {"capability_changes": changes}}


def agent_type(tools: Mapping[str, Tool], release: str, declared: Mapping[str, Any]) -> str:
    """The agent's role in `brand.json`. It has one: a URL that is listed twice is ambiguous."""
    served = {name: tool for name, tool in tools.items() if release in tool.contracts}
    protocols = declared.get("supported_protocols") or _protocols(served, release)
    licenses_only = "get_rights" in served and "get_brand_identity" not in served
    types = (type for protocol, type in _AGENT_TYPES.items() if protocol in protocols)
    return next(types, "rights" if licenses_only else "brand")


def merge(base: Json, extension: Any) -> Json:
    """Objects merge, key by key, and experimental features add up. Anything else replaces."""
    merged = dict(base)
    for name, value in json.decode(json.encode(extension)).items():
        if name == _EXPERIMENTAL and isinstance(value, list):
            value = [*value, *(id for id in merged.get(name, ()) if id not in value)]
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
