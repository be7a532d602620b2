"""`validate_input`: whether a creative would fit a format or a product, before it is made."""

from adcp_http import AdcpError, Context, Json, canonical_slots, slot_violations
from adcp_http.seller import refusals
from adcp_http.seller.catalogue.formats import named_by
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import CatalogueView, options_of
from adcp_http.seller.creatives import fit


class Validating:
    def __init__(self, catalogue: LiveCatalogue) -> None:
        self._catalogue = catalogue

    async def validate_input(self, request: Json, ctx: Context) -> Json:
        manifest = request["manifest"]
        refusals.require_at_most(refusals.CREATIVE_BYTES, manifest, "A creative", field="manifest")
        refusals.refuse_unsupported(manifest, ["representation_selection"], "manifest.")
        if "targets" not in request and "format_kind" not in manifest:
            message = "Name the products or canonical formats to check the manifest against"
            raise AdcpError("INVALID_REQUEST", message, field="targets")
        targets = request.get("targets") or [{"kind": "canonical", "id": manifest["format_kind"]}]
        on_sale, results = await CatalogueView.to_search(self._catalogue, ctx), []
        for number, target in enumerate(targets):
            kind, id, field = target["kind"], target["id"], f"targets[{number}]"
            if kind == "canonical":
                verdict = _verdict(slot_violations(manifest["assets"], canonical_slots(id, ctx)))
            elif kind != "product":
                message = "This seller validates against its products and the canonical formats"
                raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"{field}.kind")
            elif product := on_sale.get(id):
                domain = None if ctx.sandbox else on_sale.catalogue.publisher.domain
                verdict = _for_product(manifest, options_of(product), domain)
            else:
                message = "There is no such product: use a product_id from get_products"
                raise AdcpError("PRODUCT_NOT_FOUND", message, field=f"{field}.id")
            results.append({"target": {"kind": kind, "id": id}} | verdict)
        return {"results": results}


def _for_product(manifest: Json, options: list[Json], domain: str | None) -> Json:
    """It needs to fit only one of the formats that it names, which must be those of `domain`."""
    named = (
        each
        for each in named_by(manifest, options)
        if not (domain and fit.foreign_field(manifest, each, domain))
    )
    verdicts = [_for_option(manifest, each) for each in named]
    if not verdicts:
        field = next(n for n in ("format_id", "format_option_ref", "format_kind") if n in manifest)
        expected = fit.names_of(options)
        return _verdict([{"rule": "format", "field": field, "expected": expected}])
    return next((each for each in verdicts if "violations" not in each), verdicts[0])


def _for_option(manifest: Json, option: Json) -> Json:
    params = option["params"]
    if "slots" in params:
        violations = slot_violations(manifest["assets"], params["slots"])
    elif fault := fit.fault(manifest, option) or fit.missing_length(manifest, option):
        violations = [{"rule": fault.rule, "field": f"assets.{fault.slot}", "expected": str(fault)}]
    else:
        violations = []
    if params.get("synthesis_nondeterministic") and not violations:
        return {"result_kind": "unvalidatable_nondeterministic"}
    return _verdict(violations)


def _verdict(violations: list[Json]) -> Json:
    if violations:
        return {"result_kind": "validated_fail", "violations": violations}
    return {"result_kind": "validated_pass"}
