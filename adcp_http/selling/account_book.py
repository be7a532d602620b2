"""`AccountBook`: accounts that buyers declare themselves, kept in `ctx.store`."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

from adcp_http.core.accounts import account_id_of, countries_in, former_id_of
from adcp_http.core.context import Context
from adcp_http.core.documents.collections import Documents
from adcp_http.core.documents.records import new_id
from adcp_http.core.errors import AdcpError
from adcp_http.core.jobs import JobTransaction
from adcp_http.core.models import Fields, fields_of
from adcp_http.core.paging import Page, paging
from adcp_http.json import Json, encode
from adcp_http.selling.lifecycles import ACCOUNT
from adcp_http.selling.subscribers import AgentUrl, Registration, is_active, shown
from adcp_http.timestamps import now

if TYPE_CHECKING:
    from adcp_http.types import ListAccountsResponse, SyncAccountsResponse

Work = Context | JobTransaction

_ACCOUNTS = "accounts"
_SUBSCRIBERS = "adcp.account_subscribers"
"""The active ones, with their credentials, which thus stay out of `ctx.account`."""
_STATUS_CHANGED = "account.status_changed"
_REASONS = {"payment_required": "payment_required", "closed": "seller_closed"}
_MOST_BYTES = 64 * 1024
_MOST_BYTES_SYNCED = 4 * 1024 * 1024
_IDENTITY = ("brand", "operator", "operator_unit", "currency", "timezone")
_SETTINGS = ("billing", "billing_entity", "payment_terms")
_UNSUPPORTED = ("destination_billing_entity", "reporting_delivery_configs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AccountTerms:
    """What a seller grants one caller, in all its accounts."""

    payment_terms: Sequence[str] = ("net_30",)
    """Those that an account may choose. The first is for one that has not chosen."""
    overrides_choice: bool = False
    """Whether the first also replaces what an account has chosen before."""
    credit_limits: Mapping[str, Decimal] = dataclasses.field(default_factory=dict)
    """By currency. They are shown to the buyer; it is for the handlers to enforce them."""
    timezone: str | None = None
    """The one in which all accounts' days begin, if there is one. No account may choose another."""

    def payment_terms_of(self, account: Json) -> str:
        chosen: str | None = None if self.overrides_choice else account.get("payment_terms")
        return chosen or self.payment_terms[0]


async def _standard_terms(ctx: Context) -> AccountTerms:
    return AccountTerms()


class AccountBook:
    """Gives a seller its `resolve_account`, two tools and two controller scenarios.

    Any brand and operator name an active account, so a new buyer needs no set-up. With an
    `agent_url`, buyers may subscribe to an account's status, and to the `events` that you send.
    """

    def __init__(
        self,
        *,
        billing: Sequence[str] = ("operator",),
        terms: Callable[[Context], Awaitable[AccountTerms]] = _standard_terms,
        agent_url: AgentUrl | None = None,
        events: Sequence[str] = (),
    ) -> None:
        if events and agent_url is None:
            raise TypeError("events need agent_url, which each subscriber's challenge names")
        self._agent_url = agent_url or ""
        self._events = list(dict.fromkeys([_STATUS_CHANGED, *events])) if agent_url else []
        self.billing = list(billing)
        self._terms_for = terms

    @property
    def capabilities(self) -> Json:
        """For the `account` block of `get_adcp_capabilities`."""
        block: Json = {
            "supported_billing": self.billing,
            "identity_updates": {"supported": True, "supported_changes": ["operator_unit_name"]},
        }
        if self._events:
            block["notifications"] = {
                "supported": True,
                "registration_task": "sync_accounts",
                "read_task": "list_accounts",
                "event_types": [_STATUS_CHANGED],
            }
        return block

    async def resolve(self, reference: Fields, ctx: Context) -> Json | None:
        """The account, which is stored only once it is synced or kept."""
        reference = dict(fields_of(reference))
        stored = await _find(reference, ctx)
        if stored or not ("brand" in reference or ctx.sandbox_caller):
            return stored
        return self._new(reference, ctx)

    async def keep(self, ctx: Context) -> None:
        """Stores the call's account, so that it is listed and its id can be used."""
        if ctx.account and not await ctx.store.get(_ACCOUNTS, ctx.account["account_id"]):
            await _save(ctx.store, _small(ctx.account))

    async def amend(self, ctx: Context, account: Json, **settings: Any) -> None:
        """Stores an account that `resolve` gave, with these settings."""
        if (amended := account | settings) != account:
            await _save(ctx.store, _revised(_small(amended)))

    @staticmethod
    async def get(store: Documents, account_id: str) -> Json | None:
        """An account as it is stored, among one caller's documents."""
        account: Json | None = await store.get(_ACCOUNTS, account_id)
        return account

    @staticmethod
    async def list_of(store: Documents, *, limit: int, cursor: str | None = None) -> Page[Json]:
        """One caller's live accounts, as they are stored."""
        return await store.list(_ACCOUNTS, where={"sandbox": False}, limit=limit, cursor=cursor)

    @staticmethod
    async def notify(
        work: Work, account_id: str, event: Json, *, principal: str | None = None
    ) -> None:
        """Sends an event to the account's subscribers, in the commit of `work`.

        That is a handler's `ctx`, or else a transaction, with the `principal` of the account.
        """
        store, send = _reach(work, principal)
        event = {"notification_id": new_id("ntf"), "account_id": account_id} | event
        for subscriber in await store.get(_SUBSCRIBERS, account_id) or ():
            await send(subscriber, event)

    async def set_status(
        self, work: Work, account_id: str, status: str, *, principal: str | None = None
    ) -> Json:
        """Moves an account and tells its subscribers, as `notify` does. Returns both states."""
        store, _ = _reach(work, principal)
        if (account := await self.get(store, account_id)) is None:
            raise AdcpError("REFERENCE_NOT_FOUND", "There is no such account")
        states = ACCOUNT.move(account, status)
        if states["previous_state"] != status:
            await _save(store, _revised(account))
            event = _status_changed(states["previous_state"], status)
            await self.notify(work, account_id, event, principal=principal)
        return states

    async def payment_terms(self, ctx: Context) -> str:
        """Those that hold for the call's account."""
        return (await self._terms_for(ctx)).payment_terms_of(ctx.account or {})

    async def sync_accounts(self, request: Fields, ctx: Context) -> "SyncAccountsResponse":
        request = fields_of(request)
        if request.get("delete_missing"):
            message = "Accounts are closed by the seller: leave delete_missing out"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field="delete_missing")
        results: list[Any] = []
        size, terms = 0, await self._terms_for(ctx)
        dry_run = bool(request.get("dry_run"))
        registration = Registration(ctx, self._events, self._agent_url, dry_run=dry_run)
        for entry in request["accounts"]:
            reference = entry.get("account", entry)
            if ctx.sandbox_caller:
                reference = reference | {"sandbox": True}
            stored = await _find(reference, ctx)
            # A few bytes can name a large account, and do so again and again.
            size += max(len(encode(entry)), len(encode(stored)))
            if size > _MOST_BYTES_SYNCED:
                message = f"One request can sync {_MOST_BYTES_SYNCED:,} bytes of accounts: split it"
                raise AdcpError("INVALID_REQUEST", message, field="accounts")
            result = await self._sync(entry, reference, stored, terms, registration, ctx)
            if dry_run and stored and "operator_identity" in entry and "errors" not in result:
                result = _shown(stored, terms) | {"action": result["action"]}
                result["identity_change_preview"] = _preview(entry["operator_identity"])
            results.append(result)
        if dry_run:
            ctx.discard_writes()
            return {"accounts": results, "dry_run": True}
        return {"accounts": results}

    async def list_accounts(self, request: Fields, ctx: Context) -> "ListAccountsResponse":
        request = fields_of(request)
        where: Json = {name: request[name] for name in ("status", "sandbox") if name in request}
        if ctx.account_id:
            account = await ctx.store.get(_ACCOUNTS, ctx.account_id)
            page = Page([account] if account and where.items() <= account.items() else [])
        else:
            page = await ctx.store.list(_ACCOUNTS, where=where, **paging(request))
        terms = await self._terms_for(ctx)
        accounts: list[Any] = [_shown(account, terms) for account in page]
        return {"accounts": accounts, "pagination": page.pagination}

    async def force_account_status(self, params: Json, ctx: Context) -> Json:
        return await self.set_status(ctx, params["account_id"], params["status"])

    async def seed_account(self, params: Json, ctx: Context) -> Json:
        fixture = params.get("fixture", {})
        account = self._new(fixture | {"account_id": params["account_id"]}, ctx)
        account |= fixture | {"account_id": params["account_id"], "sandbox": True}
        ctx.require_valid(account, "core/account.json")
        await _save(ctx.store, account)
        return {}

    def _new(self, reference: Json, ctx: Context) -> Json:
        identity = {name: reference[name] for name in _IDENTITY if name in reference}
        account_id = account_id_of(reference)
        return {
            "account_id": account_id,
            "name": identity.get("brand", {}).get("domain", account_id),
            **identity,
            "billing": self.billing[0],
            "status": "active",
            "sandbox": ctx.sandbox or reference.get("sandbox", False),
        }

    async def _sync(
        self,
        entry: Json,
        reference: Json,
        stored: Json | None,
        terms: AccountTerms,
        registration: Registration,
        ctx: Context,
    ) -> Json:
        before = stored or self._new(reference, ctx)
        if "brand" not in before:
            raise AdcpError("ACCOUNT_NOT_FOUND", "There is no such account for this caller")
        try:
            _require_as_expected(entry, stored)
            settings = self._settings_in(entry, before, terms) | _renamed(entry, before, ctx)
            account = _small(before | settings)
            has_new_subscribers = await _subscribe(entry, account, registration, ctx.store)
        except AdcpError as error:
            # A request to open an account is what is rejected, even if the account exists.
            status = stored["status"] if stored and "account" in entry else "rejected"
            failure = {"action": "failed", "status": status, "errors": [error.to_json()]}
            return {"brand": before["brand"], "operator": before["operator"], **failure}
        is_same = account == stored and not has_new_subscribers
        action = "created" if not stored else "unchanged" if is_same else "updated"
        if action != "unchanged":
            account = _revised(account) if stored else account
            await _save(ctx.store, account)
        return _shown(account, terms) | {"action": action}

    def _settings_in(self, entry: Json, account: Json, terms: AccountTerms) -> Json:
        if ACCOUNT.is_final(account["status"]):
            raise AdcpError("INVALID_STATE", f"The account is {account['status']}")
        if entry.get("billing", self.billing[0]) not in self.billing:
            raise AdcpError(
                "BILLING_NOT_SUPPORTED",
                f"This seller bills only: {', '.join(self.billing)}",
                field="billing",
                details={"scope": "capability", "supported_billing": self.billing},
            )
        accepted = dict.fromkeys([*terms.payment_terms, terms.payment_terms_of(account)])
        if "payment_terms" in entry and entry["payment_terms"] not in accepted:
            raise AdcpError(
                "PAYMENT_TERMS_NOT_SUPPORTED",
                f"The payment terms that this seller accepts are: {', '.join(accepted)}",
                field="payment_terms",
            )
        if terms.timezone and entry.get("timezone", terms.timezone) != terms.timezone:
            message = f"Every account here is in the time zone {terms.timezone}: leave timezone out"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field="timezone")
        for name in _UNSUPPORTED:
            if entry.get(name):
                raise AdcpError("UNSUPPORTED_FEATURE", f"{name} is not supported", field=name)
        settings = {name: entry[name] for name in _SETTINGS if name in entry}
        if terms.overrides_choice:  # They are granted, not chosen, and so end with the grant.
            settings.pop("payment_terms", None)
        current = account | {"payment_terms": terms.payment_terms_of(account)}
        if account["status"] == "suspended" and current | settings != current:
            message = "The account is suspended, so how it is billed cannot change"
            raise AdcpError("ACCOUNT_SUSPENDED", message)
        if "operator_unit" in entry:  # Its id is part of the key, and its name may change.
            settings["operator_unit"] = entry["operator_unit"]
        if "notification_configs" in entry:
            settings["notification_configs"] = [
                shown(each) for each in entry["notification_configs"]
            ]
        return settings


def _renamed(entry: Json, account: Json, ctx: Context) -> Json:
    """The unit with its new name. The rest of an identity makes the account's id, so it stays."""
    if (identity := entry.get("operator_identity")) is None:
        return {}
    if ctx.adcp_version < "3.2" or _key_of(identity) != _key_of(account):
        message = "Only a unit's name can change, in AdCP 3.2: open another account for the rest"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field="operator_identity")
    return {name: identity[name] for name in ["operator_unit"] if name in identity}


def _key_of(identity: Json) -> tuple[str, str | None]:
    return identity["operator"], identity.get("operator_unit", {}).get("id")


def _preview(identity: Json) -> Json:
    impacts = [{"area": area, "effect": "preserved"} for area in ("account_id", "media_buys")]
    return {"outcome": "would_apply", "requested_operator_identity": identity, "impacts": impacts}


async def _subscribe(
    entry: Json, account: Json, registration: Registration, store: Documents
) -> bool:
    """Replaces the active subscribers, once all have proved themselves. True if they changed."""
    if (wanted := entry.get("notification_configs")) is None:
        return False
    registration.check(wanted)
    _small(account | {"notification_configs": wanted})
    id = account["account_id"]
    before, active = await store.get(_SUBSCRIBERS, id) or [], list(filter(is_active, wanted))
    await registration.prove(wanted, before, account_id=id)
    if active != before:
        await store.put(_SUBSCRIBERS, id, active, sandbox=account["sandbox"])
    return active != before


def _reach(
    work: Work, principal: str | None
) -> tuple[Documents, Callable[[Json, Json], Awaitable[bool]]]:
    if isinstance(work, Context):
        return work.store, work.send_webhook
    if principal is None:
        raise TypeError("Outside a call, give the principal whose account it is")
    return work.store_for(principal), partial(work.send_webhook, principal=principal)


def _status_changed(previous: str, status: str) -> Json:
    reason = _REASONS.get(status, "manual_update")
    if previous == "pending_approval":
        reason = "seller_approved" if status == "active" else "seller_rejected"
    return {
        "notification_type": _STATUS_CHANGED,
        "previous_status": previous,
        "status": status,
        "observed_at": now(),
        "reason_code": reason,
    }


def _require_as_expected(entry: Json, stored: Json | None) -> None:
    if stored is None and "account" in entry:
        message = "There is no such account yet: open it with brand, operator and billing"
        raise AdcpError("UNSUPPORTED_PROVISIONING", message, field="account")
    if stored and entry.get("revision", current := _revision(stored)) != current:
        message = f"The account is at revision {current}: read it again with list_accounts"
        raise AdcpError("CONFLICT", message, field="revision")


def _revision(account: Json) -> int:
    return int(account.get("revision", 1))


def _revised(account: Json) -> Json:
    return account | {"revision": _revision(account) + 1}


async def _find(reference: Json, ctx: Context) -> Json | None:
    """An account that the first release stored keeps the id that it was given."""
    if len(account_id := account_id_of(reference)) > _MOST_BYTES:
        return None
    stored: Json | None = await ctx.store.get(_ACCOUNTS, account_id)
    if stored is None and (former_id := former_id_of(reference)):
        former: Json | None = await ctx.store.get(_ACCOUNTS, former_id)
        if former and countries_in(former) == countries_in(reference):
            return former
    return stored


def _small(account: Json) -> Json:
    if (size := len(encode(account))) > _MOST_BYTES:
        message = f"An account can take {_MOST_BYTES:,} bytes as JSON, and this takes {size:,}"
        raise AdcpError("INVALID_REQUEST", message, field="account")
    return account


async def _save(store: Documents, account: Json) -> None:
    index = {"status": account["status"], "sandbox": account["sandbox"]}
    await store.put(
        _ACCOUNTS, account["account_id"], account, index=index, sandbox=account["sandbox"]
    )


def _shown(account: Json, terms: AccountTerms) -> Json:
    result = account | {
        "revision": _revision(account),
        "payment_terms": terms.payment_terms_of(account),
    }
    if terms.timezone:
        result.setdefault("timezone", terms.timezone)
    if entity := account.get("billing_entity"):  # Bank details are write-only.
        result["billing_entity"] = {k: v for k, v in entity.items() if k != "bank"}
    currency = account.get("currency") or next(iter(terms.credit_limits), "")
    if currency in terms.credit_limits and not account["sandbox"]:
        limit = float(terms.credit_limits[currency])
        result["credit_limit"] = {"amount": limit, "currency": currency}
    return result
