"""Keeps proposals, from draft to hold to acceptance, and bounds what each caller has of them.

A proposal is among its caller's documents. Once it is more than a draft, a shared entry lists it.
"""

import hashlib
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import NamedTuple

from msgspec import convert, to_builtins
from msgspec.structs import replace

from adcp_http.core.context import Context
from adcp_http.core.documents.collections import Documents
from adcp_http.core.documents.records import new_id
from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields, fields_of
from adcp_http.core.paging import Page
from adcp_http.json import Json, encode
from adcp_http.selling.money import to_decimal
from adcp_http.selling.proposals import Proposal
from adcp_http.timestamps import in_seconds, to_the_second

Hook = Callable[[Proposal, Context], Awaitable[None]]

_PROPOSALS = "proposals"
_ROLLS = "proposal_rolls"
_EVERYONE = "*"
_DAY = 86_400
_KEPT_SECONDS = 30 * _DAY
_CLOSED = {
    "submitted": "has been accepted, and waits for the seller",
    "accepted": "has been accepted already",
    "declined": "has been declined",
    "rejected": "was not approved by the seller",
    "withdrawn": "was withdrawn by the seller",
}


class _Entry(NamedTuple):
    """A line in the roll of one caller's proposals that are not accepted, oldest first."""

    fingerprint: str
    held_until: str


async def _nothing(proposal: Proposal, ctx: Context) -> None:
    pass


class ProposalBook:
    """`hold` reserves a proposal's stock until its `expires_at`, or raises `AdcpError`.

    `release` frees that stock early. Both run in the commit of the call that causes them.
    """

    def __init__(
        self,
        *,
        hold: Hook = _nothing,
        release: Hook = _nothing,
        draft_seconds: float = _DAY,
        hold_seconds: float = _DAY,
        most_kept: int = 200,
        most_held: int = 20,
    ) -> None:
        self._hold, self._release = hold, release
        self._draft_seconds, self._hold_seconds = draft_seconds, hold_seconds
        self._most_kept, self._most_held = most_kept, most_held

    @staticmethod
    async def get(store: Documents, proposal_id: str) -> Proposal | None:
        stored = await store.get(_PROPOSALS, proposal_id)
        return convert(stored, Proposal) if stored else None

    async def require(self, ctx: Context, proposal_id: str, field: str = "proposal_id") -> Proposal:
        """The caller's proposal, unless the call names another account than it is for."""
        found = await self.get(ctx.store, proposal_id)
        if found and ctx.account_id:
            is_its_own = found.account_id in (None, ctx.account_id) and found.sandbox == ctx.sandbox
            found = found if is_its_own else None
        if found is None:
            message = "There is no such proposal for this account: ask for a new one"
            raise AdcpError("PROPOSAL_NOT_FOUND", message, field=field)
        return found

    async def draft(
        self,
        ctx: Context,
        commercial_terms: Fields,
        *,
        name: str,
        description: str = "",
        state: Json | None = None,
        parent: Proposal | None = None,
        opportunity_id: str | None = None,
        kind: str = "new_media_buy",
        base_revision: int | None = None,
    ) -> Proposal:
        """Stores a draft. If the caller has a fresh one just like it, gives that instead."""
        store, terms = ctx.store, dict(fields_of(commercial_terms))
        assert ctx.auth_info
        proposal = Proposal(
            proposal_id="",
            principal=ctx.auth_info.principal,
            account_id=parent.account_id if parent else ctx.account_id,
            sandbox=parent.sandbox if parent else ctx.sandbox,
            status="draft",
            name=name,
            description=description,
            commercial_terms=terms,
            created_at="",
            expires_at="",
            state=state or {},
            kind=kind,
            parent_id=parent.proposal_id if parent else None,
            opportunity_id=parent.opportunity_id if parent else opportunity_id,
            media_buy_id=parent.media_buy_id if parent else None,
            base_revision=base_revision,
        )
        fingerprint = hashlib.sha256(encode(to_builtins(proposal))).hexdigest()[:20]
        roll = await _roll(store, proposal)
        for id in (id for id, entry in roll.items() if entry.fingerprint == fingerprint):
            same = await self.get(store, id)
            if same and same.expires_at >= _deadline(terms, self._draft_seconds / 2):
                return same
        proposal.proposal_id, proposal.created_at = new_id("prop"), in_seconds()
        proposal.expires_at = _deadline(terms, self._draft_seconds)
        await self._keep(ctx.store, ctx.shared, proposal, fingerprint)
        return proposal

    async def finalize(
        self, ctx: Context, draft: Proposal, field: str = "proposal_id", *, in_place: bool = False
    ) -> Proposal:
        """Makes a draft firm, and holds its stock. Asked again, it gives the same hold.

        `in_place` is for `get_products`: the id stays, and there is an insertion order.
        """
        if draft.successor_id:
            earlier = await self.get(ctx.store, draft.successor_id)
            if earlier and earlier.is_held:
                return earlier
            if earlier and earlier.status in ("submitted", "accepted", "withdrawn"):
                raise _closed(earlier, field)
        _require_open(draft, field)
        if draft.status == "committed":
            if in_place:
                return draft
            raise AdcpError("INVALID_STATE", "That proposal is final already", field=field)
        now, roll = in_seconds(), await _roll(ctx.store, draft)
        if sum(entry.held_until > now for entry in roll.values()) >= self._most_held:
            message = (
                f"You have {self._most_held} proposals held, which is this seller's limit: "
                "accept or decline one, or let it expire"
            )
            raise AdcpError("PRODUCT_UNAVAILABLE", message, field=field)
        until = _deadline(draft.commercial_terms, self._hold_seconds)
        firm = replace(draft, status="committed", expires_at=until, state=dict(draft.state))
        firm.successor_id = None
        if in_place:
            firm.io_id = new_id("io")
        else:
            firm.proposal_id, firm.parent_id = new_id("prop"), draft.proposal_id
            firm.created_at, draft.successor_id = now, firm.proposal_id
            await self._keep(ctx.store, ctx.shared, draft)
        await self._hold(firm, ctx)
        await self._keep(ctx.store, ctx.shared, firm)
        return firm

    async def to_accept(self, request: Fields, ctx: Context) -> Proposal:
        """The proposal that `accept_proposal` or `create_media_buy` names, if it may be had.

        Book it, and call `accepted`. Its stock is yours to release in that commit.
        """
        request = dict(fields_of(request))
        proposal = await self.require(ctx, request["proposal_id"])
        if ctx.task_id and ctx.task_id == proposal.task_id:
            return proposal
        _require_open(proposal, "proposal_id")
        if proposal.status == "draft":
            hint = f"accept {proposal.successor_id}" if proposal.successor_id else "finalize it"
            message = f"That proposal is a draft: {hint}"
            raise AdcpError("PROPOSAL_NOT_COMMITTED", message, field="proposal_id")
        _require_same_terms(request, proposal, ctx)
        _require_opportunity(request, proposal)
        proposal.opportunity_id = proposal.opportunity_id or _opportunity_in(request)
        if signed := request.get("io_acceptance"):
            if proposal.io_id not in (None, signed["io_id"]):
                message = f"The proposal's insertion order is {proposal.io_id}"
                raise AdcpError("INVALID_REQUEST", message, field="io_acceptance.io_id")
            proposal.io_acceptance = signed
        return proposal

    async def accepted(self, ctx: Context, proposal: Proposal, reply: Fields) -> None:
        """Uses the proposal up. `reply` has the `media_buy_id`, or is that of `ctx.submit`."""
        reply = fields_of(reply)
        proposal.account_id = ctx.account_id
        if reply.get("status") == "submitted":
            proposal.status, proposal.task_id = "submitted", reply["task_id"]
        else:
            proposal.status, proposal.media_buy_id = "accepted", reply["media_buy_id"]
            proposal.accepted_at = proposal.accepted_at or in_seconds()
        await self._keep(ctx.store, ctx.shared, proposal)

    @classmethod
    async def rejected(cls, request: Fields, ctx: Context, *, task_id: str | None = None) -> None:
        """For the `release` of a tool that accepts proposals, or after `ctx.reject_task`."""
        id = fields_of(request).get("proposal_id")
        proposal = await cls.get(ctx.store, id) if isinstance(id, str) else None
        task_id = task_id or ctx.task_id
        if proposal and proposal.status == "submitted" and proposal.task_id == task_id:
            proposal.status = "rejected"
            await cls.save(ctx.store, ctx.shared, proposal)

    async def decline_proposals(self, request: Fields, ctx: Context) -> Json:
        request = dict(fields_of(request))
        if len({each["proposal_id"] for each in request["declines"]}) < len(request["declines"]):
            raise AdcpError("VALIDATION_ERROR", "Name each proposal once", field="declines")
        results = []
        for asked in request["declines"]:
            result = {"proposal_id": asked["proposal_id"], "outcome": "unable"}
            if (proposal := await self.get(ctx.store, asked["proposal_id"])) is None:
                result["reason"] = "There is no such proposal"
            elif proposal.status not in ("draft", "committed", "declined"):
                result["reason"] = f"That proposal {_CLOSED[proposal.status]}"
            else:
                _require_opportunity(request, proposal)
                await self.decline(ctx, proposal, asked["reason"], asked.get("detail"))
                result["outcome"] = "declined"
            results.append(result)
        return {"results": results}

    async def decline(
        self, ctx: Context, proposal: Proposal, reason: str, detail: str | None = None
    ) -> None:
        """Ends a draft or a hold for good. The first reason stays."""
        if proposal.status == "committed":
            await self._release(proposal, ctx)
        if proposal.status in ("draft", "committed"):
            proposal.status, proposal.decline = "declined", {"reason": reason, "detail": detail}
            await self._keep(ctx.store, ctx.shared, proposal)

    async def withdraw(
        self, store: Documents, shared: Documents, proposal: Proposal, reason: str
    ) -> None:
        """The seller ends a hold for good. Its stock is yours to release in that commit."""
        if not proposal.is_held:
            raise ValueError("This proposal is no longer held")
        proposal.status, proposal.withdrawn_for = "withdrawn", reason
        await self._keep(store, shared, proposal)

    async def expire(self, ctx: Context, proposal: Proposal) -> None:
        """Has a draft or a hold run out now, as a test may ask."""
        _require_open(proposal, "proposal_id")
        if proposal.is_held:
            await self._release(proposal, ctx)
        proposal.expires_at = in_seconds()
        await self._keep(ctx.store, ctx.shared, proposal)

    @staticmethod
    async def save(store: Documents, shared: Documents, proposal: Proposal) -> None:
        """Stores a change to a proposal's `state`."""
        id, ttl = proposal.proposal_id, None
        if proposal.status not in ("submitted", "accepted"):
            expires = datetime.fromisoformat(proposal.expires_at)
            left = (expires - datetime.fromisoformat(in_seconds())).total_seconds()
            ttl = max(left, 0) + _KEPT_SECONDS
        await store.put(_PROPOSALS, id, to_builtins(proposal), ttl=ttl, sandbox=proposal.sandbox)
        if proposal.status != "draft" and not proposal.sandbox:
            await shared.put(
                _PROPOSALS,
                id,
                {"proposal_id": id, "principal": proposal.principal},
                ttl=ttl,
                listing={
                    "scopes": [_EVERYONE, _scope(proposal.principal)],
                    "facets": {"status": proposal.status},
                    "sort": {"created_at": proposal.created_at},
                },
            )

    @staticmethod
    async def owner(shared: Documents, proposal_id: str) -> str | None:
        """The caller of a proposal that `search` lists."""
        entry = await shared.get(_PROPOSALS, proposal_id)
        return entry["principal"] if entry else None

    async def search(
        self,
        shared: Documents,
        store_for: Callable[[str], Documents],
        *,
        principal: str | None = None,
        status: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Proposal]:
        """All callers' proposals, newest first, but for drafts and those of sandbox accounts."""
        page = await shared.search(
            _PROPOSALS,
            _scope(principal) if principal else _EVERYONE,
            sort="created_at",
            descending=True,
            where={"status": status} if status else None,
            show=lambda entry: self.get(store_for(entry["principal"]), entry["proposal_id"]),
            limit=limit,
            cursor=cursor,
        )
        return Page(list(filter(None, page)), page.cursor, page.total_count)

    @staticmethod
    async def forget(shared: Documents, principal: str) -> None:
        """For `server.buyers.on_erase`. The rest goes with the caller's own documents."""
        while left := await shared.search(_PROPOSALS, _scope(principal), sort="created_at"):
            for entry in left:
                await shared.delete(_PROPOSALS, entry["proposal_id"])

    async def _keep(
        self, store: Documents, shared: Documents, proposal: Proposal, fingerprint: str = ""
    ) -> None:
        """Saves it, and makes room by dropping the caller's oldest that is not held."""
        roll, now = await _roll(store, proposal), in_seconds()
        roll.pop(proposal.proposal_id, None)
        if proposal.status not in ("submitted", "accepted"):
            spare = [id for id, entry in roll.items() if entry.held_until <= now]
            for id in spare[: max(len(roll) + 1 - self._most_kept, 0)]:
                del roll[id]
                await store.delete(_PROPOSALS, id)
                await shared.delete(_PROPOSALS, id)
            held_until = proposal.expires_at if proposal.is_held else ""
            roll[proposal.proposal_id] = _Entry(fingerprint, held_until)
        lines = [[id, *entry] for id, entry in roll.items()]
        await store.put(_ROLLS, _mode(proposal), lines, sandbox=proposal.sandbox)
        await self.save(store, shared, proposal)


async def _roll(store: Documents, proposal: Proposal) -> dict[str, _Entry]:
    return {id: _Entry(*rest) for id, *rest in await store.get(_ROLLS, _mode(proposal)) or ()}


def _mode(proposal: Proposal) -> str:
    return "sandbox" if proposal.sandbox else "live"


def _scope(principal: str) -> str:
    return f"of {principal}"


def _deadline(terms: Json, seconds: float) -> str:
    """Terms cannot outlast a start that is still to come, or their end."""
    now, moments = in_seconds(), (terms[name] for name in ("start_time", "end_time"))
    texts = (to_the_second(datetime.fromisoformat(each)) for each in moments if each != "asap")
    return min([in_seconds(seconds), *(each for each in texts if each > now)])


def _closed(proposal: Proposal, field: str) -> AdcpError:
    ids = {"media_buy_id": proposal.media_buy_id, "task_id": proposal.task_id}
    details = {name: id for name, id in ids.items() if id}
    message = f"That proposal {_CLOSED[proposal.status]}"
    if proposal.withdrawn_for:
        message += f": {proposal.withdrawn_for}"
    return AdcpError("INVALID_STATE", message, field=field, details=details or None)


def _require_open(proposal: Proposal, field: str) -> None:
    if proposal.status in _CLOSED:
        raise _closed(proposal, field)
    if proposal.has_expired:
        message = f"That proposal expired at {proposal.expires_at}: refine it, or ask for a new one"
        raise AdcpError("PROPOSAL_EXPIRED", message, field=field)


def _require_same_terms(request: Json, proposal: Proposal, ctx: Context) -> None:
    terms, digest = proposal.commercial_terms, proposal.digest
    if request.get("proposal_terms_digest", digest) != digest:
        message = "That is not the terms_digest of this proposal"
        raise AdcpError("INVALID_REQUEST", message, field="proposal_terms_digest")
    if "packages" in request:
        message = "The proposal has the packages: send proposal_id or packages, not both"
        raise AdcpError("INVALID_REQUEST", message, field="packages")
    total = terms["total_budget"]
    if _money(request.get("total_budget") or total) != _money(total):
        message = (
            f"The proposal is for {total['amount']} {total['currency']}: refine it for another"
        )
        raise AdcpError("TERMS_REJECTED", message, field="total_budget")
    # An account may buy its own proposal under its own brand, whichever one its search named.
    agreed = _brand(terms["brand"])
    account = ctx.account if isinstance(ctx.account, dict) else request.get("account", {})
    own = _brand(account.get("brand") or terms["brand"])
    is_other_account = not proposal.account_id and own != agreed
    if is_other_account or _brand(request.get("brand") or terms["brand"]) not in (agreed, own):
        message = f"The proposal is for the brand {terms['brand']['domain']}"
        raise AdcpError("TERMS_REJECTED", message, field="account" if is_other_account else "brand")


def _money(given: Json) -> tuple[object, ...]:
    return to_decimal(given["amount"]), given["currency"]


def _brand(given: Json) -> tuple[object, ...]:
    return given["domain"], given.get("brand_id")


def _opportunity_in(request: Json) -> str | None:
    """No schema before AdCP 3.2 has checked its shape."""
    given = request.get("opportunity", {})
    if isinstance(given, dict) and isinstance(named := given.get("opportunity_id"), str | None):
        return named
    message = "opportunity must be an object, and its opportunity_id a string"
    raise AdcpError("INVALID_REQUEST", message, field="opportunity")


def _require_opportunity(request: Json, proposal: Proposal) -> None:
    named = _opportunity_in(request)
    is_free = "declines" not in request and not proposal.opportunity_id
    if named and named != proposal.opportunity_id and not is_free:
        message = f"{proposal.proposal_id} does not belong to that opportunity"
        raise AdcpError("INVALID_REQUEST", message, field="opportunity.opportunity_id")
