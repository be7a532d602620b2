"""`AccountBook`: accounts that buyers declare themselves, kept in `ctx.store`."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from adcp_http.core.accounts import account_id_of, countries_in, former_id_of
from adcp_http.core.context import Context
from adcp_http.core.documents.collections import Documents
from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields, fields_of
from adcp_http.core.paging import Page, paging
from adcp_http.json import Json, encode
from adcp_http.selling.lifecycles import ACCOUNT

if TYPE_CHECKING:
    from adcp_http.types import ListAccountsResponse, SyncAccountsResponse

_MEDIA_BUY_EVENTS = ("scheduled", "final", "delayed", "adjusted", "window_update", "impairment")


def paused_subscribers(configs: list[Json], ctx: Context) -> list[Json]:
    """The subscribers as they are kept and shown, without credentials.

    No account event is ever sent, so an active subscriber is refused rather than left waiting.
    """
    kept: dict[str, Json] = {}
    for number, config in enumerate(configs):
        field = f"notification_configs[{number}]"
        if config["subscriber_id"] in kept:
            message = "Each subscriber_id may be given once"
            raise AdcpError("INVALID_REQUEST", message, field=f"{field}.subscriber_id")
        for position, event in enumerate(config["event_types"]):
            if event in _MEDIA_BUY_EVENTS:
                message = f"{event} is an event of a media buy, not of an account"
                raise AdcpError(
                    "INVALID_REQUEST", message, field=f"{field}.event_types[{position}]"
                )
        ctx.check_webhook(config, field=f"{field}.url")
        if config.get("active", True):
            message = "This seller sends no account events: a subscriber needs active: false"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"{field}.active")
        kept[config["subscriber_id"]] = {k: v for k, v in config.items() if k != "authentication"}
    return list(kept.values())


_ACCOUNTS = "accounts"
_MOST_BYTES = 64 * 1024
_MOST_BYTES_SYNCED = 4 * 1024 * 1024
_IDENTITY = ("brand", "operator", "operator_unit", "currency", "timezone")
_SETTINGS = ("billing", "billing_entity", "payment_terms")
_UNSUPPORTED = ("operator_identity", "destination_billing_entity", "reporting_delivery_configs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AccountTerms:
    """What a seller grants one caller, in all its accounts."""

    payment_terms: Sequence[str] = ("net_30",)
    """Those that an account may choose. The first is for one that has not chosen."""
    overrides_choice: bool = False
    """Whether the first also replaces what an account has chosen before."""
    credit_limits: Mapping[str, Decimal] = dataclasses.field(default_factory=dict)
    """By currency. They are shown to the buyer; it is for the handlers to enforce them."""

    def payment_terms_of(self, account: Json) -> str:
        chosen: str | None = None if self.overrides_choice else account.get("payment_terms")
        return chosen or self.payment_terms[0]


async def _standard_terms(ctx: Context) -> AccountTerms:
    return AccountTerms()


class AccountBook:
    """Gives a seller its `resolve_account`, two tools and two controller scenarios.

    Any brand and operator name an active account, so a new buyer needs no set-up.
    """

    def __init__(
        self,
        *,
        billing: Sequence[str] = ("operator",),
        terms: Callable[[Context], Awaitable[AccountTerms]] = _standard_terms,
    ) -> None:
        self.billing = list(billing)
        self._terms_for = terms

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
            await _save(ctx, _small(ctx.account))

    async def amend(self, ctx: Context, account: Json, **settings: Any) -> None:
        """Stores an account that `resolve` gave, with these settings."""
        if (amended := account | settings) != account:
            await _save(ctx, _revised(_small(amended)))

    @staticmethod
    async def get(store: Documents, account_id: str) -> Json | None:
        """An account as it is stored, among one caller's documents."""
        account: Json | None = await store.get(_ACCOUNTS, account_id)
        return account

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
            results.append(await self._sync(entry, reference, stored, terms, ctx))
        if request.get("dry_run"):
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
        account = await ctx.store.get(_ACCOUNTS, params["account_id"])
        if account is None:
            raise AdcpError("REFERENCE_NOT_FOUND", "There is no such account")
        states = ACCOUNT.move(account, params["status"])
        await _save(ctx, _revised(account))
        return states

    async def seed_account(self, params: Json, ctx: Context) -> Json:
        fixture = params.get("fixture", {})
        account = self._new(fixture | {"account_id": params["account_id"]}, ctx)
        account |= fixture | {"account_id": params["account_id"], "sandbox": True}
        ctx.require_valid(account, "core/account.json")
        await _save(ctx, account)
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
        self, entry: Json, reference: Json, stored: Json | None, terms: AccountTerms, ctx: Context
    ) -> Json:
        before = stored or self._new(reference, ctx)
        if "brand" not in before:
            raise AdcpError("ACCOUNT_NOT_FOUND", "There is no such account for this caller")
        try:
            _require_as_expected(entry, stored)
            account = _small(before | self._settings_in(entry, before, terms, ctx))
        except AdcpError as error:
            # A request to open an account is what is rejected, even if the account exists.
            status = stored["status"] if stored and "account" in entry else "rejected"
            failure = {"action": "failed", "status": status, "errors": [error.to_json()]}
            return {"brand": before["brand"], "operator": before["operator"], **failure}
        action = "created" if not stored else "unchanged" if account == stored else "updated"
        if action != "unchanged":
            account = _revised(account) if stored else account
            await _save(ctx, account)
        return _shown(account, terms) | {"action": action}

    def _settings_in(self, entry: Json, account: Json, terms: AccountTerms, ctx: Context) -> Json:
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
        for name in _UNSUPPORTED:
            if entry.get(name):
                raise AdcpError("UNSUPPORTED_FEATURE", f"{name} is not supported", field=name)
        settings = {name: entry[name] for name in _SETTINGS if name in entry}
        if "operator_unit" in entry:  # Its id is part of the key, and its name may change.
            settings["operator_unit"] = entry["operator_unit"]
        if "notification_configs" in entry:
            settings["notification_configs"] = paused_subscribers(
                entry["notification_configs"], ctx
            )
        return settings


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


async def _save(ctx: Context, account: Json) -> None:
    index = {"status": account["status"], "sandbox": account["sandbox"]}
    await ctx.store.put(
        _ACCOUNTS, account["account_id"], account, index=index, sandbox=account["sandbox"]
    )


def _shown(account: Json, terms: AccountTerms) -> Json:
    shown = account | {
        "revision": _revision(account),
        "payment_terms": terms.payment_terms_of(account),
    }
    if entity := account.get("billing_entity"):  # Bank details are write-only.
        shown["billing_entity"] = {k: v for k, v in entity.items() if k != "bank"}
    currency = account.get("currency") or next(iter(terms.credit_limits), "")
    if currency in terms.credit_limits and not account["sandbox"]:
        limit = float(terms.credit_limits[currency])
        shown["credit_limit"] = {"amount": limit, "currency": currency}
    return shown
