"""Reads the catalogue that a publisher edits, and refuses one that is wrong."""

import json
import tomllib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from adcp_http import ConfigError, Json, nearest, read_text, syntax_problem
from adcp_http.seller.catalogue_fields import KNOWN_FIELDS, CatalogueFile

_LISTS = {
    "products": ("product", "product_id"),
    "formats": ("format", "id"),
    "pricing_options": ("pricing option", "pricing_option_id"),
}


def read_catalogue(path: Path) -> CatalogueFile:
    written = _parse(path)
    try:
        file = CatalogueFile.model_validate(written)
        _check_references(file)
    except ValidationError as invalid:
        raise ConfigError(f"Bad catalogue {path}: {_explain(invalid, written)}") from None
    except ValueError as error:
        raise ConfigError(f"Bad catalogue {path}: {error}") from None
    return file


def _parse(path: Path) -> Any:
    text = read_text(path)
    is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    try:
        return json.loads(text, object_pairs_hook=_object) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        kind = "JSON" if is_json else "TOML"
        raise ConfigError(f"{path} is not valid {kind}: {syntax_problem(text, error)}") from None


def _object(pairs: list[tuple[str, Any]]) -> Json:
    _require_distinct("key", (name for name, _ in pairs))
    return {name: value for name, value in pairs if value is not None}


def _check_references(file: CatalogueFile) -> None:
    formats = [each.id for each in file.formats]
    _require_distinct("format", formats)
    _require_distinct("product", (product.product_id for product in file.products))
    known = set(formats)
    for product in file.products:
        where = f"product {product.product_id}"
        prices = (price.pricing_option_id for price in product.pricing_options)
        _require_distinct(f"{where}, pricing_options:", prices)
        _require_distinct(f"{where}, formats:", product.formats)
        for id in set(product.formats) - known:
            raise ValueError(
                f"{where}, formats: there is no format {id}. "
                f"Did you mean {nearest(id, formats, 0)}? If not, add it to the formats"
            )


def _require_distinct(noun: str, names: Iterable[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(f"{noun} {name} is given {times} times: keep one")


def _explain(invalid: ValidationError, written: Any) -> str:
    # A misspelt field is also a missing one, and the misspelling is the better clue.
    error = min(invalid.errors(), key=lambda each: each["type"] != "extra_forbidden")
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        meant = nearest(str(error["loc"][-1]).lower(), KNOWN_FIELDS)
        misplaced = meant == error["loc"][-1]
        hint = "it belongs in another table" if misplaced else f"did you mean {meant}?"
        problem = f"unknown field: {hint}" if meant else "unknown field"
    elif error["type"] == "model_type":
        problem = "it must be a table of fields"
    elif not isinstance(error["input"], dict | list):
        problem += f", not {error['input']!r}"
    return f"{_place(error['loc'], written)}: {problem}"


def _place(steps: tuple[int | str, ...], node: Any) -> str:
    """A path in the publisher's words: "product video, pricing option cpm, fixed_price"."""
    words: list[str] = []
    for step in steps:
        if isinstance(step, str):
            words.append(step)
            node = node.get(step) if isinstance(node, dict) else None
        elif isinstance(node, list) and isinstance(node := node[step], dict):
            noun, key = _LISTS.get(words[-1], (words[-1], ""))
            words[-1] = f"{noun} {node.get(key) or f'number {step + 1}'}"
    return ", ".join(words) or "the file"
