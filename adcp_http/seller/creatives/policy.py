"""A product's `creative_policy`: the provenance that its creatives must declare."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from msgspec import json

from adcp_http import AdcpError, Context, Json, canonical_url
from adcp_http.seller.catalogue.products import Catalogue

SEEDED_POLICY = ("seeded_policy", "latest")
"""That of the product which a caller's tests seeded last."""

_Policies = dict[str, list[Json]]
_verifiers_of = WeakKeyDictionary[Catalogue, dict[str, Json]]()
_of_catalogue = WeakKeyDictionary[Catalogue, _Policies]()

# For each requirement, the field that meets it, and the word in the error if that is missing.
_REQUIREMENTS = (
    ("require_digital_source_type", "digital_source_type", "DIGITAL_SOURCE_TYPE"),
    ("require_synthetic_depiction", "synthetic_depiction", "SYNTHETIC_DEPICTION"),
    ("require_disclosure_metadata", "disclosure", "DISCLOSURE"),
    ("require_embedded_provenance", "embedded_provenance", "EMBEDDED"),
)
_MEDIA = ("image", "video", "audio", "zip", "html", "javascript", "vast", "daast", "display_tag")


class Breach(AdcpError):
    """The creative is well formed, but a product's policy rules it out."""


class LibraryPolicy:
    """The library is for all products, so it refuses only what none of them would run."""

    def __init__(
        self, by_format: _Policies, seeded: Json | None, verifiers: dict[str, Json]
    ) -> None:
        self._by_format, self._seeded, self._verifiers = by_format, seeded, verifiers

    @classmethod
    async def of(cls, catalogue: Catalogue, ctx: Context) -> "LibraryPolicy":
        if catalogue not in _of_catalogue:
            _of_catalogue[catalogue] = _by_format(catalogue)
            _verifiers_of[catalogue] = _verifiers_by_format(catalogue)
        seeded = await ctx.store.get(*SEEDED_POLICY) if ctx.sandbox else None
        verifiers = {} if ctx.sandbox else _verifiers_of[catalogue]  # They may charge.
        return cls(_of_catalogue[catalogue], seeded, verifiers)

    def verifier_for(self, format: Json) -> Json | None:
        if self._seeded:
            return _verifier_to_ask(self._seeded)
        return self._verifiers.get(format.get("format_option_id", ""))

    def enforce(self, creative: Json, format: Json, field: str) -> None:
        id = format.get("format_option_id", "")
        policies = [self._seeded] if self._seeded else self._by_format.get(id, ())
        breaches = [breach(creative, each, field) for each in policies]
        if breaches and breaches[0] and all(breaches):
            raise breaches[0]


def breach(creative: Json, policy: Json | None, field: str) -> Breach | None:
    if not policy:
        return None
    declared = list(_resolved(creative, field))
    if policy.get("provenance_required"):
        for provenance, place in declared:
            if provenance is None:
                message = "The product's creative_policy requires provenance: declare it"
                return Breach("PROVENANCE_REQUIRED", message, field=place)
    if verifiers := policy.get("accepted_verifiers"):
        accepted = {canonical_url(each["agent_url"]) for each in verifiers}
        for url, place in _verifiers(declared):
            if canonical_url(url) not in accepted:
                message = "This verifier is not among the product's accepted_verifiers"
                return Breach("PROVENANCE_VERIFIER_NOT_ACCEPTED", message, field=place)
    required = (
        policy.get("provenance_requirements", {}) if policy.get("provenance_required") else {}
    )
    for requirement, name, word in _REQUIREMENTS:
        for provenance, place in declared if required.get(requirement) else ():
            if not _declares(provenance or {}, name):
                message = f"The product's creative_policy requires provenance.{name}"
                if name == "disclosure":
                    message += ", with `required`, and with `jurisdictions` if that is true"
                return Breach(f"PROVENANCE_{word}_MISSING", message, field=f"{place}.{name}")
    return None


def source_types(creative: Json, field: str) -> dict[str, str]:
    """Each `digital_source_type` that the creative declares, by its field."""
    return {
        f"{place}.digital_source_type": provenance["digital_source_type"]
        for provenance, place in _resolved(creative, field)
        if provenance and "digital_source_type" in provenance
    }


def _verifier_to_ask(policy: Json) -> Json | None:
    named = (each for each in _objects(policy.get("accepted_verifiers")) if "feature_id" in each)
    return next(named, None)


def _verifiers_by_format(catalogue: Catalogue) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for id, entry in catalogue.entries.items():
        if verifier := _verifier_to_ask(catalogue.products[id].get("creative_policy", {})):
            found = dict.fromkeys(entry.formats, verifier) | found
    return found


def _resolved(creative: Json, field: str) -> Iterator[tuple[Json | None, str]]:
    """Each declaration that holds, and where. An asset's own replaces the creative's whole."""
    is_inherited, has_own = False, False
    for id, held in creative["assets"].items():
        for number, asset in enumerate(held if isinstance(held, list) else [held]):
            if "provenance" in asset:
                has_own, index = True, f"[{number}]" if asset is not held else ""
                yield asset["provenance"], f"{field}.assets.{id[:100]}{index}.provenance"
            elif asset.get("asset_type") in _MEDIA:
                is_inherited = True
    if is_inherited or not has_own or "provenance" in creative:
        yield creative.get("provenance"), f"{field}.provenance"


def _verifiers(declared: list[tuple[Json | None, str]]) -> Iterator[tuple[str, str]]:
    for provenance, place in declared:
        for name in ("embedded_provenance", "watermarks"):
            for number, layer in enumerate(_objects((provenance or {}).get(name))):
                for agent in _objects([layer.get("verify_agent")]):
                    url = str(agent.get("agent_url"))
                    yield url, f"{place}.{name}[{number}].verify_agent.agent_url"


def _objects(value: object) -> list[Json]:
    """The schema of 3.0 does not know these fields, and so lets them hold anything."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _declares(provenance: Json, name: str) -> bool:
    value = provenance.get(name)
    if name == "disclosure" and value:
        return value.get("required") is False or bool(
            value.get("required") and value.get("jurisdictions")
        )
    return isinstance(value, bool) if name == "synthetic_depiction" else bool(value)


def _by_format(catalogue: Catalogue) -> _Policies:
    """For each format whose products all have a policy, those policies."""
    found: dict[str, dict[bytes, Json]] = {}
    for id, entry in catalogue.entries.items():
        policy = catalogue.products[id].get("creative_policy", {})
        for format in entry.formats:
            found.setdefault(format, {})[json.encode(policy)] = policy
    return {id: list(each.values()) for id, each in found.items() if all(each.values())}
