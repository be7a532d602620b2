"""A product names its formats by `format_ids`, by `format_options`, or both.

AdCP 3.0 needs the first, and the official clients drop a product that lacks the second. Each is
worked out from the other where the specification says how.
"""

import logging
from functools import cache, lru_cache
from typing import Any

from adcp_http import json
from adcp_http.core.protocol import schemas
from adcp_http.json import Json

log = logging.getLogger(__name__)


def with_format_ids(product: Any) -> Any:
    """Takes them from the `v1_format_ref` of each option."""
    if type(product) is not dict or "format_ids" in product:
        return product
    try:
        found = [id for each in product["format_options"] for id in each.get("v1_format_ref", ())]
    except (AttributeError, KeyError, TypeError):
        return product  # Validation will say what is wrong with it.
    ids = [id for position, id in enumerate(found) if id not in found[:position]]
    return product | {"format_ids": ids} if ids else product


def with_format_options(products: list[Any]) -> list[Any]:
    """What is added is valid if the `format_ids` are, and is shared, so must not be changed."""
    completed, ids, options = [], None, None
    for product in products:
        if type(product) is dict and "format_options" not in product and "format_ids" in product:
            if product["format_ids"] != ids:  # Neighbours often have the same.
                options = _options_for(json.encode(ids := product["format_ids"]))
            if options:
                product = product.copy()
                product["format_options"] = options
            else:
                _warn_once(str(product.get("product_id")))
        completed.append(product)
    return completed


def advice(product_id: str) -> str:
    return (
        f"Product {product_id!r} has no format_options, and its format_ids are not all in AdCP's "
        "registry of formats. Buyers' clients may drop it: add format_options"
    )


@lru_cache(maxsize=1024)
def _warn_once(product_id: str) -> None:
    log.warning("%s", advice(product_id))


@lru_cache(maxsize=1024)
def _options_for(format_ids: bytes) -> list[Any] | None:
    """All or none, because the two lists must describe the same formats."""
    try:
        options = list(map(_option_for, json.decode(format_ids)))
    except (KeyError, TypeError):
        return None  # Validation will say what is wrong with them.
    return options if all(options) else None


def _option_for(format_id: Json) -> Json | None:
    if (entry := _registry().get(format_id["id"])) is None:
        return None
    params = dict(entry.get("parameters", {}))
    rules = {rule["source_field"]: rule for rule in entry.get("parameter_mappings", ())}
    for name in sorted(format_id.keys() - {"agent_url", "id"}):
        if name not in rules:
            return None
        listed = rules[name].get("transform") == "singleton_array"
        params[rules[name]["target_parameter"]] = [format_id[name]] if listed else format_id[name]
    return {"format_kind": entry["canonical"], "params": params, "v1_format_ref": [format_id]}


@cache
def _registry() -> dict[str, Json]:
    mappings = schemas.load(schemas.RELEASES[-1], "registries/v1-canonical-mapping.json")
    return {
        each["v1_pattern"]["format_id_glob"]: each["v2"]
        for each in mappings["mappings"]
        if "format_id_glob" in each["v1_pattern"]
    }
