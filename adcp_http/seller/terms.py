"""What the publisher has agreed with each buyer. A buyer is a caller, with all its accounts."""

import msgspec

from adcp_http import Documents

TERMS = "buyer_terms"


class BuyerTerms(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is left unset is as the catalogue's `publisher` has it. Amounts are decimal text."""

    payment_terms: str | None = None
    credit_limits: dict[str, str] = {}
    """By currency."""
    rates: dict[str, dict[str, str]] = {}
    """By product and pricing option: the price, or an auction's floor."""
    trusts_creatives: bool = False
    billing_name: str | None = None
    billing_address: str | None = None
    """For invoices to an account that has no `billing_entity`."""


_STANDARD = BuyerTerms()


async def read(shared: Documents, principal: str) -> BuyerTerms:
    stored = await shared.get(TERMS, principal)
    return msgspec.convert(stored, BuyerTerms) if stored else _STANDARD


async def save(shared: Documents, principal: str, terms: BuyerTerms) -> None:
    await shared.put(TERMS, principal, msgspec.to_builtins(terms))
