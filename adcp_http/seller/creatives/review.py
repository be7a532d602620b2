"""Which creatives are taken into the library, and which status they get there."""

from collections.abc import Collection
from functools import cached_property
from typing import Self

from msgspec import json

from adcp_http import CREATIVE, AdcpError, Context, Json
from adcp_http.seller import clock, refusals, terms
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.creatives import content, fit, library
from adcp_http.seller.creatives.assignments import Batch
from adcp_http.seller.creatives.library import Creative
from adcp_http.seller.creatives.policy import LibraryPolicy
from adcp_http.seller.creatives.verifying import Verifying
from adcp_http.seller.media_buys.buys import Package

EVERY_BUYER = "*"
STATUS_CHANGED = "creative.status_changed"

_EVENT_REASONS = {
    ("processing", "rejected"): "processing_failure",
    ("pending_review", "approved"): "review_passed",
    ("pending_review", "rejected"): "review_failure",
    ("approved", "pending_review"): "seller_rereview",
    ("approved", "suspended"): "policy_revocation",
    ("approved", "rejected"): "policy_revocation",
    ("approved", "archived"): "seller_archive",
    ("suspended", "approved"): "review_passed",
    ("suspended", "rejected"): "policy_revocation",
}
_KEPT = (
    "creative_id", "name", "format_id", "format_kind", "format_option_ref", "assets", "tags",
    "provenance", "industry_identifiers",
)  # fmt: skip
_UNSUPPORTED = frozenset({
    "component_assets", "localization", "placement_ids", "placement_refs",
    "representation_selection", "rights", "status",
    "approved", "click_url", "media_url", "snippet",  # Those of releases before 3.0.
})  # fmt: skip


class Intake:
    """Takes one request's creatives in."""

    def __init__(
        self,
        ctx: Context,
        batch: Batch,
        on_sale: CatalogueView,
        policy: LibraryPolicy,
        rejected: set[str] | None,
        packages: list[Package],
    ) -> None:
        self._ctx, self._batch, self._policy = ctx, batch, policy
        self._options, self._catalogue = on_sale.format_options, on_sale.catalogue
        self._packages = [] if ctx.sandbox else packages
        """Those that the request assigns to. They keep formats that the catalogue has changed."""
        self._rejected = rejected
        """The media that a trusted buyer cannot run unreviewed. None: the buyer is not trusted."""
        self._verifying = Verifying(ctx)
        self._now = clock.now()

    @classmethod
    async def open(
        cls,
        ctx: Context,
        batch: Batch,
        on_sale: CatalogueView,
        trusted: Collection[str],
        packages: list[Package],
    ) -> Self:
        rejected: set[str] | None = None
        if ctx.sandbox:  # Nobody is asked to review a creative that never runs.
            rejected = set()
        elif (
            EVERY_BUYER in trusted
            or batch.buyer in trusted
            or (await terms.read(ctx.shared, batch.buyer)).trusts_creatives
        ):
            rejected = await content.rejected_media(ctx.store)
        policy = await LibraryPolicy.of(on_sale.catalogue, ctx)
        return cls(ctx, batch, on_sale, policy, rejected, packages)

    async def submit(self, given: Json, field: str) -> tuple[str, Creative]:
        """Adds or replaces a creative that fits one of the formats. Returns the action, and it."""
        fields, option = self._checked(given, field)
        old = await self._batch.creative(library.key_of(self._ctx, given["creative_id"]))
        if old and fields == _kept(old.to_json()):
            return "unchanged", old
        creative = Creative.new(fields, self._ctx, self._now)
        is_same = old and content.fingerprint(old.given) == content.fingerprint(fields)
        if old:
            creative.created_date = old.created_date
            creative.replaced_unseen = old.replaced_unseen or not is_same
        # What the publisher has turned down, or has yet to see, goes to the publisher.
        if (old and old.status in ("rejected", "suspended", "pending_review")) or (
            not is_same and self._needs_review(fields, option)
        ):
            creative.status = "pending_review"
        if verifier := self._policy.verifier_for(option):
            if old and is_same and old.given.get("provenance") == fields.get("provenance"):
                creative.audit_observations = old.audit_observations
            elif not (await self._verifying.clears(creative, verifier, field) or self._ctx.sandbox):
                creative.status = "pending_review"
        self._batch.put(creative)
        return "updated" if old else "created", creative

    def _checked(self, given: Json, field: str) -> tuple[Json, Json]:
        """What is kept of a creative, and its format."""
        if asked := _UNSUPPORTED.intersection(given):
            refusals.refuse_unsupported(given, asked, f"{field}.")
        fields = _kept(given)
        _require_small(fields, field)
        option = fit.fitting(given, self._options) or fit.fitting(given, self._booked_options)
        if option is None:
            raise AdcpError("CREATIVE_REJECTED", fit.why_unfit(given, self._options), field=field)
        if not self._ctx.sandbox:  # Buyers' test suites name formats with a placeholder agent.
            self._require_own_format(given, option, field)
        if fault := fit.missing_length(given, option):
            message = "The creative's format has a set length: give the asset's duration_ms"
            place = f"{field}.assets.{fault.slot}.duration_ms"
            raise AdcpError("CREATIVE_REJECTED", message, field=place)
        self._policy.enforce(given, option, field)
        if "v1_format_ref" in option:
            fields.setdefault("format_id", option["v1_format_ref"][0])
        return fields, option

    @cached_property
    def _booked_options(self) -> list[Json]:
        options = (option for each in self._packages for option in each.terms.format_options)
        return list({json.encode(option): option for option in options}.values())

    def _require_own_format(self, given: Json, option: Json, field: str) -> None:
        domain = self._catalogue.publisher.domain
        if (foreign := fit.foreign_field(given, option, domain)) == "format_id":
            message = (
                "That format_id is another agent's, or has another size: this seller's formats "
                f"have the agent_url {self._catalogue.agent_url}"
            )
            raise AdcpError("CREATIVE_REJECTED", message, field=f"{field}.format_id")
        if foreign:
            message = f"That format is another publisher's: this seller has those of {domain}"
            raise AdcpError("CREATIVE_REJECTED", message, field=f"{field}.format_option_ref")

    def _needs_review(self, fields: Json, option: Json) -> bool:
        if self._rejected is None:
            return True
        if self._rejected and not self._rejected.isdisjoint(content.media_of(fields)):
            return True
        # A VAST tag seldom states its length, so a person has to play it.
        return not self._ctx.sandbox and fit.of_unknown_length(fields, option) is not None


async def decide(batch: Batch, creative: Creative, status: str, reason: str | None) -> Json:
    """Gives a creative the publisher's verdict, in every buy. Returns its two states."""
    states = CREATIVE.move({"status": creative.status}, status)
    if creative.status != status:
        creative.status, creative.rejection_reason = status, reason or None
        creative.updated_date = clock.now()
        if not creative.sandbox:
            await content.note_verdict(batch.store, creative.given, status)
        await batch.save(creative)
    return states


def status_changed(creative: Creative, previous: str) -> Json | None:
    """The event for the account's subscribers, where AdCP has one for this change."""
    if (reason := _EVENT_REASONS.get((previous, creative.status))) is None:
        return None
    transition = {"from": previous, "to": creative.status, "observed_at": creative.updated_date}
    detail = creative.rejection_reason
    return {
        "notification_type": STATUS_CHANGED,
        "creative_id": creative.creative_id,
        "transition": transition,
        "reason_code": reason,
        "initiator": "seller",
        **({"reason_detail": detail[:500]} if detail else {}),
    }


def _require_small(fields: Json, field: str) -> None:
    size = refusals.size_of(fields)
    if size <= refusals.LONGEST_CREATIVE_ID:  # It is then within every limit.
        return
    refusals.require_at_most(refusals.CREATIVE_BYTES, fields, "A creative", field=field)
    for limit, count, what in (
        (refusals.MOST_CREATIVE_VALUES, refusals.count_values(fields), "JSON values"),
        (refusals.LONGEST_CREATIVE_ID, len(fields["creative_id"]), "characters in its id"),
    ):
        refusals.require_few(limit, count, what, field=field, of="A creative")


def _kept(fields: Json) -> Json:
    return {name: fields[name] for name in _KEPT if name in fields}
