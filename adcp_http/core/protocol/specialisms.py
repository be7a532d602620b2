"""What an agent must serve to earn each specialism that it declares."""

from collections.abc import Collection, Iterator

from adcp_http.json import Json

_SALES = "get_products create_media_buy sync_governance"

# The protocol, and the tools without which the specialism's storyboard does not run.
_NEEDS = {
    "audience-sync": ("media_buy", "list_accounts sync_audiences"),
    "brand-rights": ("brand", "get_brand_identity"),
    "collection-lists": ("governance", "create_collection_list"),
    "content-standards": ("governance", "list_content_standards"),
    "creative-ad-server": ("creative", "build_creative"),
    "creative-generative": ("creative", "build_creative"),
    "creative-template": ("creative", "build_creative"),
    "creative-transformers": ("creative", "list_transformers build_creative"),
    "governance-aware-seller": ("media_buy", "sync_governance create_media_buy"),
    "governance-delivery-monitor": ("governance", "check_governance"),
    "governance-spend-authority": ("governance", "sync_plans check_governance"),
    "property-lists": ("governance", "create_property_list"),
    "sales-broadcast-tv": ("media_buy", _SALES),
    "sales-catalog-driven": ("media_buy", _SALES),
    "sales-guaranteed": ("media_buy", _SALES),
    "sales-non-guaranteed": ("media_buy", _SALES),
    "sales-proposal-mode": ("media_buy", "get_products create_media_buy"),
    "sales-social": (
        "media_buy",
        "sync_governance sync_audiences sync_catalogs sync_creatives sync_event_sources "
        "preview_creative",
    ),
    "signal-marketplace": ("signals", "get_signals activate_signal"),
    "signal-owned": ("signals", "get_signals"),
    "sponsored-intelligence": ("sponsored_intelligence", ""),
}
_DELIVERY_TYPES = {"sales-guaranteed": "guaranteed", "sales-non-guaranteed": "non_guaranteed"}


def shortfalls(
    capabilities: Json, tools: Collection[str], products: list[Json] | None
) -> Iterator[str]:
    """A sentence for each specialism that falls short. `products` is all on sale, if known."""
    for name in capabilities.get("specialisms", ()):
        if name not in _NEEDS:
            yield f"{name} is declared, and what it needs is not checked here"
        elif lacking := list(_lacking(name, capabilities, tools, products)):
            yield f"{name} is declared, but the agent lacks {', '.join(lacking)}"


def _lacking(
    name: str, capabilities: Json, tools: Collection[str], products: list[Json] | None
) -> Iterator[str]:
    protocol, needed = _NEEDS[name]
    if protocol not in capabilities["supported_protocols"]:
        yield f"{protocol} in supported_protocols"
    yield from (f"the tool {tool}" for tool in needed.split() if tool not in tools)
    has_proposals = capabilities.get("media_buy", {}).get("supports_proposals")
    if name == "sales-proposal-mode" and not has_proposals:
        yield "media_buy.supports_proposals"
    kind = _DELIVERY_TYPES.get(name)
    if kind and products is not None and all(p.get("delivery_type") != kind for p in products):
        yield f"a {kind} product"
