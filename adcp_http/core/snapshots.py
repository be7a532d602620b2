"""A call written down, so that another process can finish it later."""

from collections.abc import Mapping
from typing import Any

import msgspec

from adcp_http import jsontext
from adcp_http.caller import AuthInfo
from adcp_http.core.call import Call
from adcp_http.core.options import CoreOptions
from adcp_http.core.protocol.versions import release_of
from adcp_http.core.tools import Tool
from adcp_http.store import Store


class Snapshot(msgspec.Struct):
    tool: str
    version: str
    principal: str
    account_id: str | None
    sandbox: bool | None
    downstream_key: str | None
    arguments: str

    @property
    def request(self) -> Any:
        return jsontext.decode(self.arguments)

    @property
    def shown_request(self) -> Any:
        """The request, fit to be shown again."""
        request = self.request
        for private in ("idempotency_key", "governance_context"):
            request.pop(private, None)
        return _without_secrets(request)

    def restore(self, tools: Mapping[str, Tool], store: Store, options: CoreOptions) -> Call:
        caller = AuthInfo(self.principal) if self.principal else None
        call = Call(tools[self.tool], self.request, caller, store, options)
        call.version = self.version
        call.contract = call.tool.contracts[release_of(self.version)]
        call.text = self.arguments.encode()
        call.context = call.arguments.get("context")
        call.account_id = self.account_id
        call.transaction.sandbox = self.sandbox
        call.downstream_key = self.downstream_key
        return call


def snapshot_of(call: Call, arguments: bytes | None = None) -> Snapshot:
    return Snapshot(
        call.tool.name,
        str(call.version),
        call.principal,
        call.account_id,
        call.transaction.sandbox,
        call.downstream_key,
        (arguments or call.text).decode(),
    )


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: "***" if name in ("credentials", "token") else _without_secrets(member)
            for name, member in value.items()
        }
    return [_without_secrets(member) for member in value] if isinstance(value, list) else value
