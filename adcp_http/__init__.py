"""Put an Ad Context Protocol agent on the internet.

Names load on first use, so importing the package does nothing and costs nothing.
"""

import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from adcp_http.actions import acting_as as acting_as
    from adcp_http.applications import create_app as create_app
    from adcp_http.buyers.service import Buyer as Buyer
    from adcp_http.buyers.service import Erasure as Erasure
    from adcp_http.buyers.service import NewToken as NewToken
    from adcp_http.caller import AuthInfo as AuthInfo
    from adcp_http.core.accounts import account_id_of as account_id_of
    from adcp_http.core.call_middleware import CallNext as CallNext
    from adcp_http.core.call_middleware import ToolCall as ToolCall
    from adcp_http.core.context import Context as Context
    from adcp_http.core.documents.collections import Documents as Documents
    from adcp_http.core.documents.records import new_id as new_id
    from adcp_http.core.documents.transaction import DocumentChanged as DocumentChanged
    from adcp_http.core.errors import AdcpError as AdcpError
    from adcp_http.core.errors import UnknownTool as UnknownTool
    from adcp_http.core.execution import NO_EFFECT as NO_EFFECT
    from adcp_http.core.jobs import JobContext as JobContext
    from adcp_http.core.paging import Page as Page
    from adcp_http.core.paging import each_item as each_item
    from adcp_http.core.paging import paginate as paginate
    from adcp_http.core.paging import paging as paging
    from adcp_http.core.registry import rerunnable as rerunnable
    from adcp_http.core.replies import ToolResponse as ToolResponse
    from adcp_http.core.tasks.completion import Task as Task
    from adcp_http.json import Json as Json
    from adcp_http.options import HttpTransportOptions as HttpTransportOptions
    from adcp_http.outbound.urls import canonical_url as canonical_url
    from adcp_http.routing import public as public
    from adcp_http.selling.account_book import AccountBook as AccountBook
    from adcp_http.selling.account_book import AccountTerms as AccountTerms
    from adcp_http.selling.capability_changes import CapabilityChanges as CapabilityChanges
    from adcp_http.selling.governance.brands import BuyerIdentity as BuyerIdentity
    from adcp_http.selling.governance.service import Governance as Governance
    from adcp_http.selling.lifecycles import ACCOUNT as ACCOUNT
    from adcp_http.selling.lifecycles import CREATIVE as CREATIVE
    from adcp_http.selling.lifecycles import MEDIA_BUY as MEDIA_BUY
    from adcp_http.selling.lifecycles import Lifecycle as Lifecycle
    from adcp_http.selling.lifecycles import require_changeable as require_changeable
    from adcp_http.selling.lists import InventoryList as InventoryList
    from adcp_http.selling.lists import InventoryLists as InventoryLists
    from adcp_http.selling.manifests import canonical_slots as canonical_slots
    from adcp_http.selling.manifests import slot_violations as slot_violations
    from adcp_http.selling.money import round_money as round_money
    from adcp_http.selling.money import to_decimal as to_decimal
    from adcp_http.selling.proposal_book import ProposalBook as ProposalBook
    from adcp_http.selling.proposals import Proposal as Proposal
    from adcp_http.selling.provenance import ask_verifier as ask_verifier
    from adcp_http.selling.terms import terms_digest as terms_digest
    from adcp_http.server import AdcpServer as AdcpServer
    from adcp_http.settings import ConfigError as ConfigError
    from adcp_http.settings import Settings as Settings
    from adcp_http.settings import TextList as TextList
    from adcp_http.settings import beside_file as beside_file
    from adcp_http.settings import nearest as nearest
    from adcp_http.settings import option as option
    from adcp_http.settings import read_text as read_text
    from adcp_http.settings import syntax_problem as syntax_problem
    from adcp_http.store import StoreUnavailable as StoreUnavailable
    from adcp_http.transports.jsonrpc import RpcError as RpcError

    app: Starlette

_HOMES = {
    "ACCOUNT": "selling.lifecycles",
    "AccountBook": "selling.account_book",
    "AccountTerms": "selling.account_book",
    "AdcpError": "core.errors",
    "AdcpServer": "server",
    "AuthInfo": "caller",
    "Buyer": "buyers.service",
    "BuyerIdentity": "selling.governance.brands",
    "CREATIVE": "selling.lifecycles",
    "CallNext": "core.call_middleware",
    "CapabilityChanges": "selling.capability_changes",
    "ConfigError": "settings",
    "Context": "core.context",
    "DocumentChanged": "core.documents.transaction",
    "Documents": "core.documents.collections",
    "Erasure": "buyers.service",
    "Governance": "selling.governance.service",
    "HttpTransportOptions": "options",
    "InventoryList": "selling.lists",
    "InventoryLists": "selling.lists",
    "JobContext": "core.jobs",
    "Json": "json",
    "Lifecycle": "selling.lifecycles",
    "MEDIA_BUY": "selling.lifecycles",
    "NO_EFFECT": "core.execution",
    "NewToken": "buyers.service",
    "Page": "core.paging",
    "Proposal": "selling.proposals",
    "ProposalBook": "selling.proposal_book",
    "RpcError": "transports.jsonrpc",
    "Settings": "settings",
    "StoreUnavailable": "store",
    "Task": "core.tasks.completion",
    "TextList": "settings",
    "ToolCall": "core.call_middleware",
    "ToolResponse": "core.replies",
    "UnknownTool": "core.errors",
    "account_id_of": "core.accounts",
    "acting_as": "actions",
    "ask_verifier": "selling.provenance",
    "beside_file": "settings",
    "canonical_slots": "selling.manifests",
    "canonical_url": "outbound.urls",
    "create_app": "applications",
    "each_item": "core.paging",
    "nearest": "settings",
    "new_id": "core.documents.records",
    "option": "settings",
    "paginate": "core.paging",
    "paging": "core.paging",
    "public": "routing",
    "read_text": "settings",
    "require_changeable": "selling.lifecycles",
    "rerunnable": "core.registry",
    "round_money": "selling.money",
    "slot_violations": "selling.manifests",
    "syntax_problem": "settings",
    "terms_digest": "selling.terms",
    "to_decimal": "selling.money",
}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        value = list(_HOMES)
    elif name in _HOMES:
        value = getattr(import_module(f"adcp_http.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module 'adcp_http' has no attribute {name!r}")
    globals()[name] = value
    return value


@cache
def _default_app() -> Any:
    return import_module("adcp_http.loading").default_app()


async def _serve_default_app(scope: Any, receive: Any, send: Any) -> None:
    await _default_app()(scope, receive, send)


class _Package(ModuleType):
    """`app` is built when it is asked for. Hypercorn asks `vars(module)`, and gets a stand-in."""

    app = property(lambda _: _default_app())

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "app"]  # so `help` builds no app


globals()["app"] = _serve_default_app
sys.modules[__name__].__class__ = _Package
