"""`Governance`: which agent governs an account, and its check before a commitment."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

import msgspec

from adcp_http import json
from adcp_http.core import accounts as core_accounts
from adcp_http.core.call import Call
from adcp_http.core.context import Context
from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields, fields_of
from adcp_http.json import Json
from adcp_http.outbound.guard import Blocked, Unreachable, vet
from adcp_http.outbound.tools import Refused, RemoteAgent, require_bearer
from adcp_http.outbound.urls import canonical_url, parse_url
from adcp_http.selling.account_book import AccountBook
from adcp_http.selling.governance.brands import Brands, BrandUnreadable, BuyerIdentity
from adcp_http.selling.governance.issuers import Issuers
from adcp_http.selling.governance.tokens import SKEW_SECONDS, Claims, Untrusted, read_token
from adcp_http.selling.money import to_decimal
from adcp_http.selling.remote import Cache, client_for
from adcp_http.signing.revocations import Jws
from adcp_http.timestamps import Instant, in_seconds

if TYPE_CHECKING:
    from adcp_http.types import SyncGovernanceResponse

log = logging.getLogger(__name__)

_AGENTS = "governance_agents"
_RECORDS = "governance_records"
_SPENT = "governance_spent"
"""Shared: the intents that have been used, until they expire. It names no buyer."""
_RETRY_AFTER_SECONDS = 0.25
_DOWN_SECONDS = 5
_UNKNOWN = (
    "%s names a governance agent, which cannot be checked against its brand.json: record the "
    "buyer's domain and agent URL (docs/governance.md)"
)


class _Verdict(msgspec.Struct):
    verdict: Literal["approved", "denied", "conditions"]
    check_id: str
    explanation: str = ""
    findings: list[Json] = []
    conditions: list[Json] = []
    expires_at: Instant | None = None
    governance_context: str | None = None


class _Accepted(msgspec.Struct):
    governance_context: str
    claims: Claims
    accepted_at: str


class _Record(msgspec.Struct):
    """One governed request: its intent, and then each approval of what the seller planned."""

    downstream_key: str | None
    media_buy_id: str | None
    tokens: list[_Accepted]
    checks: list[Json]


@dataclass
class _Action:
    phase: str
    planned: Json
    amount: Decimal
    summary: str | None = None


class _Unchecked(AdcpError):
    """For the operator who approves a task."""

    def __init__(self) -> None:
        super().__init__(
            "PERMISSION_DENIED",
            "The buyer has since named a governance agent, which never saw this request. "
            "Reject it, and ask the buyer to send it again",
            field="governance_context",
            details={"reason": "governance_token_not_applicable"},
        )


class Governance:
    """Gives a seller `sync_governance`, and the checks to make before it commits.

    `agent_url` is the seller's own URL, as its `adagents.json` has it, or a function that gives
    it. With `accounts`, an account that has no governance agent costs no read. `identify` gives
    what the seller has on record for the caller, which two of AdCP's checks need.
    """

    def __init__(
        self,
        agent_url: str | Callable[[], Awaitable[str]],
        accounts: AccountBook | None = None,
        *,
        identify: Callable[[Context], Awaitable[BuyerIdentity | None]] | None = None,
    ) -> None:
        self._identify = identify
        self._brands = Brands()
        self._agent_url = agent_url
        self._accounts = accounts
        self._issuers = Issuers()
        self._approvals: WeakKeyDictionary[Call, dict[bytes, _Verdict]] = WeakKeyDictionary()
        self._down: Cache[bool] = Cache(1000)

    async def capabilities(self, ctx: Context, tools: Iterable[str]) -> Json:
        """For `get_adcp_capabilities`, given the tools that make the checks.

        Enforcement promises all of AdCP's checks, so only a caller that gets them is told of it.
        """
        declared = {"experimental_features": ["governance.campaign"]}
        if ctx.adcp_version < "3.2" or not await self._identity(ctx):
            return declared
        modes = ["signed_context", "online_execution_check"]
        tasks = [{"task": tool, "modes": modes} for tool in tools if tool in ctx._call.agent.tools]
        return declared | {"adcp": {"governance_enforcement": {"tasks": tasks}}}

    async def sync_governance(self, request: Fields, ctx: Context) -> "SyncGovernanceResponse":
        results: list[Any] = []
        for entry in fields_of(request)["accounts"]:
            try:
                outcome = {"status": "synced", "governance_agents": await self._sync(entry, ctx)}
            except AdcpError as error:
                if error.recovery == "transient":
                    raise
                outcome = {"status": "failed", "errors": [error.to_json()]}
            results.append({"account": entry["account"], **outcome})
        if not await self._identity(ctx):
            log.warning(_UNKNOWN, ctx._call.principal)
        return {"accounts": results}

    async def applies(self, ctx: Context, account_id: str | None) -> bool:
        """False if a check would have nothing to do, so that no delivery need be planned."""
        has_context = "governance_context" in ctx._call.arguments
        return has_context or await self._agent_of(ctx, account_id) is not None

    async def check_purchase(self, ctx: Context, planned_delivery: Fields) -> bool:
        """Raises unless the buy may be made. Gives whether a governance agent approved it."""
        planned = dict(fields_of(planned_delivery))
        action = _Action("purchase", planned, to_decimal(planned["total_budget"]))
        return await self._check(ctx, ctx.account_id, action)

    async def check_change(
        self,
        ctx: Context,
        planned_delivery: Fields,
        *,
        account_id: str | None,
        increase: Decimal | float,
        summary: str | None = None,
    ) -> bool:
        """Likewise for a change to a buy of that account, unless it only stops or reduces it."""
        amount = max(to_decimal(increase), Decimal(0))
        action = _Action("modification", dict(fields_of(planned_delivery)), amount, summary)
        return await self._check(ctx, account_id, action)

    async def _sync(self, entry: Json, ctx: Context) -> list[Json]:
        agent = _one_usable_agent(entry["governance_agents"], ctx._call)
        account, account_id, sandbox = await core_accounts.look_up(ctx._call, entry["account"])
        shown: list[Json] = [{name: agent[name] for name in ("url", "categories") if name in agent}]
        if self._accounts:
            await self._accounts.amend(ctx, account, governance_agents=[{"url": agent["url"]}])
        await ctx.store.put(_AGENTS, account_id, agent, sandbox=sandbox)
        return shown

    async def _identity(self, ctx: Context) -> BuyerIdentity | None:
        return await self._identify(ctx) if self._identify and ctx.auth_info else None

    async def _agent_of(self, ctx: Context, account_id: str | None) -> Json | None:
        # A task has its account as it was when the request came.
        is_known = self._accounts and account_id == ctx.account_id and not ctx.task_id
        if account_id is None or (is_known and "governance_agents" not in ctx.account):
            return None
        agent: Json | None = await ctx.store.get(_AGENTS, account_id)
        return agent

    async def _check(self, ctx: Context, account_id: str | None, action: _Action) -> bool:
        call = ctx._call
        if (agent := await self._agent_of(ctx, account_id)) is None:
            # With a signed one, the buyer takes it to be governed. Any other is only passed on.
            is_signed = str(call.arguments.get("governance_context")).count(".") == 2
            if is_signed and ctx.adcp_version >= "3.2":
                problem = "the account has no governance agent: register it with sync_governance"
                raise Untrusted("issuer_not_authorized", problem)
            return False
        request = json.decode(call.text)
        if ctx.task_id and not _is_from(agent, request):
            raise _Unchecked
        if "governance_context" not in request:
            raise Untrusted("token_invalid", "the account has a governance agent, so it needs one")
        own_url = self._agent_url if isinstance(self._agent_url, str) else await self._agent_url()
        _, intent = read_token(request["governance_context"])
        _require_issuer(intent, agent)
        if intent.binds_request or intent.authorized_commitment:
            intent.require_covers(action.amount, action.planned["currency"])
        id = hashlib.sha256(json.encode([intent.iss, intent.jti])).hexdigest()
        buyer = await self._identity(ctx)
        if ctx.task_id:
            record = await _record_of_task(ctx, id)
        else:
            _require_intent(intent, request, own_url, call)
            if buyer:
                intent.require_caller(buyer.agent_url)
            if await ctx.shared.get(_SPENT, id) or await ctx.store.get(_RECORDS, id):
                raise Untrusted("token_replayed", "it has been used")
            first = _Accepted(request["governance_context"], intent, in_seconds())
            record = _Record(ctx.downstream_key, None, [first], [])
        question = _question(action, record, request, own_url)
        verdict = await self._approval(call, agent, buyer, record, question)

        record.media_buy_id = action.planned.get("media_buy_id")
        record.checks.append(
            {"check_id": verdict.check_id, "verdict": "approved", "at": in_seconds()}
        )
        if token := verdict.governance_context:
            _, claims = read_token(token)
            if claims.authorized_commitment:
                claims.require_covers(action.amount, action.planned["currency"])
            record.tokens.append(_Accepted(token, claims, in_seconds()))
        await ctx.store.put(_RECORDS, id, record, index={"media_buy_id": record.media_buy_id})
        if not ctx.task_id:
            lasts = max(intent.exp - time.time(), 0) + 2 * SKEW_SECONDS
            await ctx.shared.put(_SPENT, id, True, ttl=lasts)
        return True

    async def _approval(
        self, call: Call, agent: Json, buyer: BuyerIdentity | None, record: _Record, question: Json
    ) -> _Verdict:
        """A handler that is run again does not ask again, unless it plans something else."""
        # A start of "asap" moves on with each run.
        unlike = {"start_time": None} if question["phase"] == "purchase" else {}
        asked = question | {"planned_delivery": question["planned_delivery"] | unlike}
        approvals, key = self._approvals.setdefault(call, {}), json.encode([agent, asked])
        if key not in approvals:
            async with self._reaching(call, agent):
                client, intent = client_for(call), record.tokens[0].claims
                keys_url = None
                if buyer:
                    keys_url = await self._brands.keys_of(client, buyer.domain, intent.iss)
                verify = partial(self._issuers.verify, client, keys_url=keys_url)
                if not call.task_id:
                    await verify(*read_token(question["governance_context"]))
                verdict = _approved(await _ask(call, agent, question))
                await _verify_approval(agent, intent, question, verdict, verify)
            approvals[key] = verdict
        return approvals[key]

    @asynccontextmanager
    async def _reaching(self, call: Call, agent: Json) -> AsyncIterator[None]:
        """Changes to one buy take turns, so a queue of time-outs would keep a pause waiting."""
        who, origin = (call.principal, agent["url"]), parse_url(agent["url"]).origin
        why = "cannot be reached"
        if not self._down.get(who):
            try:
                async with asyncio.timeout(call.options.outbound_timeout_seconds):
                    yield
                return
            except BrandUnreadable as error:
                log.warning("No governance agent of %s can be trusted: %s", call.principal, error)
                why = "cannot be looked up in the buyer's /.well-known/brand.json"
            except (TimeoutError, Unreachable, Blocked, Refused) as error:
                log.warning("The governance agent at %s gave no verdict: %r", origin, error)
                if isinstance(error, TimeoutError):
                    self._down.put(who, True, until=time.time() + _DOWN_SECONDS, size=1)
                if isinstance(error, Refused):
                    why = f"gave no verdict ({error})"
        raise AdcpError(
            "GOVERNANCE_UNAVAILABLE",
            f"The account's governance agent {why}, so nothing was bought or changed",
            suggestion="Try again later. If it lasts, check the agent's URL and credentials, and "
            "that it publishes its keys and its revocation list",
            retry_after=_DOWN_SECONDS,
        )


def _one_usable_agent(agents: list[Json], call: Call) -> Json:
    if len(agents) > 1:
        message = "An account has one governance agent: send only that"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field="governance_agents")
    [agent] = agents
    if agent["authentication"]["schemes"] != ["Bearer"]:
        message, field = "A governance agent is called with Bearer", "authentication.schemes"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"governance_agents[0].{field}")
    try:
        vet(agent["url"], loopback_only=call.options.outbound_loopback_only)
        require_bearer(agent["authentication"]["credentials"])
    except Blocked as error:
        message = f"The governance agent cannot be called: {error}"
        raise AdcpError("INVALID_REQUEST", message, field="governance_agents[0]") from None
    return agent


def _is_from(agent: Json, request: Json) -> bool:
    try:
        _require_issuer(read_token(request.get("governance_context"))[1], agent)
    except Untrusted:
        return False
    return True


def _require_issuer(claims: Claims, agent: Json) -> None:
    if canonical_url(claims.iss) != canonical_url(agent["url"]):
        raise Untrusted("issuer_not_authorized", "its iss is not the account's governance agent")


def _require_intent(intent: Claims, request: Json, own_url: str, call: Call) -> None:
    intent.require_for(own_url, "intent", time.time())
    if intent.binds_request or call.contract.release >= "3.2":
        intent.require_request(call.tool.name, request)
    elif request.get("plan_id", intent.sub) != intent.sub:
        raise Untrusted("token_not_applicable", "it is for another plan")


async def _record_of_task(ctx: Context, id: str) -> _Record:
    """The intent was verified when the request came, and may have expired since."""
    stored = await ctx.store.get(_RECORDS, id)
    if stored is None or stored["downstream_key"] != ctx.downstream_key:
        raise _Unchecked
    return msgspec.convert(stored, _Record)


def _question(action: _Action, record: _Record, request: Json, own_url: str) -> Json:
    """In the release of the buyer's intent, which is one that its governance agent speaks."""
    planned, intent = dict(action.planned), record.tokens[0].claims
    if action.phase == "purchase":  # A rerun or a later approval gives the buy another.
        planned.pop("media_buy_id", None)
    if "proposal_terms_digest" in request and "proposal_id" in request:
        planned |= {name: request[name] for name in ("proposal_id", "proposal_terms_digest")}
    question = {
        "caller": own_url,
        "phase": action.phase,
        "governance_context": record.tokens[-1].governance_context,
        "planned_delivery": planned,
    }
    if action.summary:
        question["modification_summary"] = action.summary[:1000]
    if recipient := request.get("invoice_recipient"):
        question["invoice_recipient"] = {k: v for k, v in recipient.items() if k != "bank"}
    if not intent.binds_request:
        return question | {"plan_id": intent.sub}
    commitment = {"amount": float(action.amount), "currency": planned["currency"]}
    return question | {"adcp_version": "3.2", "execution_commitment": commitment}


async def _ask(call: Call, agent: Json, question: Json) -> Json:
    async def once() -> Json:
        token = agent["authentication"]["credentials"]
        async with RemoteAgent(client_for(call), agent["url"], token) as remote:
            return await remote.call("check_governance", question)

    try:
        return await once()
    except Unreachable:
        await asyncio.sleep(_RETRY_AFTER_SECONDS)
        return await once()


async def _verify_approval(
    agent: Json,
    intent: Claims,
    question: Json,
    verdict: _Verdict,
    verify: Callable[[Jws, Claims], Awaitable[None]],
) -> None:
    if verdict.governance_context is None and not intent.binds_request:
        return
    try:
        signed, claims = read_token(verdict.governance_context)
        _require_issuer(claims, agent)
        claims.require_for(question["caller"], question["phase"], time.time())
        claims.require_caller(question["caller"])
        named = question["planned_delivery"].get("media_buy_id")
        is_other_buy = intent.binds_request and claims.media_buy_id != named
        if claims.sub != intent.sub or is_other_buy:
            raise Untrusted("token_not_applicable", "it is for another action")
        await verify(signed, claims)
    except Untrusted as error:
        message = f"The governance agent's approval cannot be accepted: {error.problem}"
        raise AdcpError("PERMISSION_DENIED", message, details=error.details) from None


def _approved(reply: Json) -> _Verdict:
    try:  # AdCP 3.0 has the verdict in `status`.
        verdict = msgspec.convert({"verdict": reply.get("status")} | reply, _Verdict)
    except msgspec.ValidationError:
        raise Refused("with something else") from None
    if verdict.verdict == "approved":
        if verdict.expires_at is None or verdict.expires_at.timestamp() <= time.time():
            raise Refused("with an approval that has lapsed")
        return verdict
    # An order is booked as it was sent or not at all, so conditions are the buyer's to meet.
    said = "denied this" if verdict.verdict == "denied" else "has set conditions"
    details = {name: getattr(verdict, name) for name in ("check_id", "findings", "conditions")}
    raise AdcpError(
        "GOVERNANCE_DENIED",
        f"The account's governance agent {said}: {verdict.explanation[:1000]}",
        suggestion="Change the request, and send it with a new governance_context",
        details={name: value for name, value in details.items() if value},
    )
