"""Resolves the request's `account`, and refuses what the account's status does not allow."""

import asyncio
import hashlib
from collections.abc import Mapping
from typing import Any

from adcp_http import json
from adcp_http.core.call import Call, Handler
from adcp_http.core.context import Context
from adcp_http.core.documents.transaction import DocumentChanged
from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields, fields_of
from adcp_http.core.protocol.dialects import CONTROLLER
from adcp_http.json import Json

_SPENDING_TOOLS = ("create_media_buy", "buy_products", "accept_proposal")
_DISCOVERY_TOOLS = ("get_products", "list_products")
_MAX_RUNS = 4


def account_id_of(reference: Fields) -> str:
    """The id that a reference names, or a stable one made from its natural key."""
    fields = fields_of(reference)
    if fields.get("account_id") is not None:
        return str(fields["account_id"])
    countries = countries_in(fields)
    return _natural_id(fields, countries) if countries else _natural_id(fields)


def countries_in(reference: Mapping[str, Any]) -> list[str]:
    brand = reference.get("brand")
    return sorted(brand["countries"]) if brand and brand.get("countries") else []


def former_id_of(reference: Mapping[str, Any]) -> str | None:
    """The id that the first release gave an account with `countries`, which it did not count."""
    return _natural_id(reference) if countries_in(reference) else None


def _natural_id(reference: Mapping[str, Any], *more: Any) -> str:
    brand = reference.get("brand") or {}
    identity = [
        brand.get("domain"),
        brand.get("brand_id"),
        reference.get("operator"),
        (reference.get("operator_unit") or {}).get("id"),
        reference.get("currency"),
        reference.get("timezone"),
        bool(reference.get("sandbox")),
        *more,
    ]
    return "acc_" + hashlib.sha256(json.encode(identity)).hexdigest()[:24]


async def resolve(call: Call, reference: Json, resolver: Handler | None) -> None:
    if call.sandbox_caller:
        reference = reference | {"sandbox": True}
    account = reference if resolver is None else await _ask(call, reference, resolver)
    _require_found(call, reference, account)
    call.account, call.account_id = account, _id_of(account, reference)
    if (former := former_id_of(reference)) and call.account_id == account_id_of(reference):
        call.former_account_id = former
    call.transaction.sandbox = _field(account, "sandbox") is True
    if (status := _field(account, "status")) is not None:
        _check_status(call, getattr(status, "value", status))


async def look_up(call: Call, reference: Json) -> tuple[Any, str, bool]:
    """An account that a request names beside its own: it, its id, and whether it is a sandbox."""
    if call.sandbox_caller:
        reference = reference | {"sandbox": True}
    resolver = call.agent.resolve_account
    account = reference if resolver is None else await resolver(reference, Context(call))
    _require_found(call, reference, account)
    if (status := _field(account, "status")) is not None:
        _check_status(call, getattr(status, "value", status))
    return account, _id_of(account, reference), _field(account, "sandbox") is True


def _require_found(call: Call, reference: Json, account: Any) -> None:
    # A test order must not reach a live account. The controller has a refusal of its own.
    is_test = call.sandbox_caller or (reference.get("sandbox") and call.tool.name != CONTROLLER)
    if account is None or (is_test and _field(account, "sandbox") is not True):
        message = "There is no such account for this caller"
        raise AdcpError("ACCOUNT_NOT_FOUND", message, field="account")


async def resolve_again(call: Call) -> None:
    """Gives a stored call its account. Its status is not judged: the call was let in."""
    reference, resolver = call.arguments.get("account"), call.agent.resolve_account
    if call.account is not None or call.account_id is None or reference is None:
        return
    if call.sandbox_caller:
        reference = reference | {"sandbox": True}
    sandbox = call.transaction.sandbox
    try:
        account = reference if resolver is None else await _ask(call, reference, resolver)
    finally:
        call.transaction.discard()
        call.transaction.sandbox = sandbox
    if account is None or call.account_id not in (
        _id_of(account, reference),
        former_id_of(reference),
    ):
        message = f"resolve_account no longer gives account {call.account_id} for this request"
        raise AdcpError("ACCOUNT_NOT_FOUND", message)
    call.account = account


def _id_of(account: Any, reference: Json) -> str:
    named = account if isinstance(account, (str, int)) else _field(account, "account_id")
    return account_id_of(reference) if named is None else str(named)


async def _ask(call: Call, reference: Json, resolver: Handler) -> Any:
    """The resolver has a commit of its own, so an account that it opens outlasts a failed call."""
    transaction, runs = call.transaction, 1
    while True:
        try:
            async with asyncio.timeout(call.options.call_timeout_seconds):
                account = await resolver(reference, Context(call))
            if transaction.writes:
                transaction.sandbox = _field(account, "sandbox") is True
                await transaction.commit()
            transaction.discard()
            return account
        except DocumentChanged as changed:
            if (runs := runs + 1) > _MAX_RUNS:
                raise
            await transaction.start_again(changed)


def _field(account: Any, name: str) -> Any:
    is_mapping = type(account) is dict or isinstance(account, Mapping)
    return account.get(name) if is_mapping else getattr(account, name, None)


def _check_status(call: Call, status: str) -> None:
    tool = call.tool
    if call.contract.protocol == "compliance" or tool.name == "list_accounts":
        return
    reads_account = call.contract.protocol == "account" and not tool.mutating
    acts = (tool.mutating and tool.name != "report_usage") or tool.name in _DISCOVERY_TOOLS
    if status == "payment_required" and tool.name in _SPENDING_TOOLS:
        raise AdcpError("ACCOUNT_PAYMENT_REQUIRED", "The account has a payment outstanding")
    if status == "suspended" and acts:
        raise AdcpError("ACCOUNT_SUSPENDED", "The account is suspended: contact the seller")
    if status == "pending_approval" and not reads_account:
        raise AdcpError("ACCOUNT_SETUP_REQUIRED", "The account is waiting for approval")
    if status in ("rejected", "closed"):
        raise AdcpError("PERMISSION_DENIED", f"The account is {status}", recovery="terminal")
