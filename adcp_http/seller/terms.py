"""What the publisher has agreed with each buyer. A buyer is a caller, with all its accounts."""

import msgspec

from adcp_http import AccountTerms, BuyerIdentity, Documents, Json, to_decimal
from adcp_http.seller.catalogue.file import Publisher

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
    domain: str | None = None
    agent_url: str | None = None
    """Who the buyer is, for the checks of its governance agent. Both are set, or neither."""

    def identity(self) -> BuyerIdentity | None:
        if self.domain and self.agent_url:
            return BuyerIdentity(self.domain, self.agent_url)
        if self.domain or self.agent_url:
            raise ValueError("Give both the buyer's domain and its agent URL, or neither")
        return None

    def billed_party(self, buyer: str, account: Json, order: Json) -> Json:
        """AdCP's business entity that an order's invoices go to."""
        given: Json | None = order.get("invoice_recipient") or account.get("billing_entity")
        return given or {"legal_name": self.billing_name or account.get("operator", buyer)}

    def granted(self, publisher: Publisher) -> AccountTerms:
        standard = (
            {} if publisher.credit_limit is None else {publisher.currency: publisher.credit_limit}
        )
        limits = {
            code: to_decimal(limit) for code, limit in (standard | self.credit_limits).items()
        }
        choices = publisher.accepted_payment_terms
        return AccountTerms(
            payment_terms=[self.payment_terms] if self.payment_terms else choices,
            overrides_choice=self.payment_terms is not None,
            credit_limits=limits,
            timezone=publisher.timezone,
        )


_STANDARD = BuyerTerms()


async def read(shared: Documents, principal: str) -> BuyerTerms:
    stored = await shared.get(TERMS, principal)
    return msgspec.convert(stored, BuyerTerms) if stored else _STANDARD


async def save(shared: Documents, principal: str, terms: BuyerTerms) -> None:
    await shared.put(TERMS, principal, msgspec.to_builtins(terms))
