"""A proposal: its record, and the two forms in which AdCP shows it."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct

from adcp_http.json import Json
from adcp_http.selling.money import to_decimal
from adcp_http.selling.terms import terms_digest
from adcp_http.timestamps import in_seconds

Status = Literal["draft", "committed", "submitted", "accepted", "declined", "rejected", "withdrawn"]


class Proposal(Struct, kw_only=True, omit_defaults=True):
    proposal_id: str
    principal: str
    account_id: str | None
    sandbox: bool
    status: Status
    """`submitted` is accepted by the buyer, and waits for the seller, who may reject it."""
    name: str
    description: str
    commercial_terms: Json
    """AdCP 3.2's, with a `total_budget`, and a `budget` in each purchase."""
    created_at: str
    expires_at: str
    state: Json = {}
    """The seller's own notes, which the buyer never sees."""
    kind: str = "new_media_buy"
    parent_id: str | None = None
    successor_id: str | None = None
    """What a draft was last finalised as."""
    opportunity_id: str | None = None
    io_id: str | None = None
    io_acceptance: Json | None = None
    task_id: str | None = None
    media_buy_id: str | None = None
    base_revision: int | None = None
    """That of the media buy which it would change."""
    accepted_at: str | None = None
    decline: Json | None = None
    """The buyer's `reason` and `detail`."""
    withdrawn_for: str | None = None

    @property
    def has_expired(self) -> bool:
        return self.status in ("draft", "committed") and self.expires_at <= in_seconds()

    @property
    def is_held(self) -> bool:
        return self.status == "committed" and not self.has_expired

    @property
    def digest(self) -> str:
        return terms_digest(self.commercial_terms)

    def to_json(self) -> Json:
        """As AdCP 3.2's proposal tools show it."""
        optional = {
            "parent_proposal_id": self.parent_id,
            "opportunity_id": self.opportunity_id,
            "media_buy_id": self.media_buy_id,
            "base_media_buy_revision": self.base_revision,
            "accepted_at": self.accepted_at,
        }
        return self._heading() | {
            "proposal_kind": self.kind,
            "commercial_terms": self.commercial_terms,
            "terms_digest": self.digest,
            **{name: value for name, value in optional.items() if value},
        }

    def as_allocations(self, *, with_dates: bool = True) -> Json:
        """As `get_products` shows it. The percentages add up to 100."""
        total = self.commercial_terms["total_budget"]
        named = ["product_id", "pricing_option_id", *["start_time", "end_time"] * with_dates]
        allocations, passed, given = [], Decimal(0), Decimal(0)
        for purchase in self.commercial_terms["purchases"]:
            passed += to_decimal(purchase["budget"])
            share = round(100 * passed / to_decimal(total["amount"]), 2) - given
            given += share
            allocation = {name: purchase[name] for name in named}
            allocations.append(allocation | {"allocation_percentage": float(share)})
        guidance = dict.fromkeys(("min", "recommended", "max"), total["amount"])
        shown = self._heading() | {
            "allocations": allocations,
            "total_budget_guidance": guidance | {"currency": total["currency"]},
        }
        if self.io_id:
            terms = {"advertiser": self.commercial_terms["brand"]["domain"], "total_budget": total}
            if with_dates:
                terms["flight_start"] = min(each["start_time"] for each in allocations)
                terms["flight_end"] = self.commercial_terms["end_time"]
            order = {"io_id": self.io_id, "requires_signature": False, "terms": terms}
            shown["insertion_order"] = order
        return shown

    def _heading(self) -> Json:
        return {
            "proposal_id": self.proposal_id,
            "proposal_status": self.status,
            "name": self.name,
            "description": self.description,
            "expires_at": self.expires_at,
        }
