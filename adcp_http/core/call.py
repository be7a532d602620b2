"""What the pipeline knows about one tool call."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from adcp_http.caller import AuthInfo
from adcp_http.core.data.transaction import Transaction
from adcp_http.core.options import CoreOptions
from adcp_http.core.protocol.schemas import Contract
from adcp_http.core.tools import Tool
from adcp_http.jsontext import Json
from adcp_http.store import Store
from adcp_http.threads import ThreadPool

Progress = Callable[[float, float | None, str | None], Awaitable[None]]


class HttpInfo(Protocol):
    """The request as the client sent it, with trusted proxies seen through."""

    ip: str
    scheme: str
    host: str
    request_id: str | None

    @property
    def headers(self) -> Mapping[str, str]: ...

    @property
    def base_url(self) -> str: ...


class Call:
    # Each step of the pipeline fills in more of these.
    version: str | None = None
    contract: Contract
    text: bytes
    """The arguments as JSON, safe from anything that the handler does to them."""
    context: Json | None = None
    account: Any = None
    account_id: str | None = None
    former_account_id: str | None = None
    """What the first release stored this account's keys and tasks under, if that differs."""
    downstream_key: str | None = None
    progress: Progress | None = None
    http: HttpInfo | None = None
    push: Json | None = None
    """A transport's own registration for news of a task."""
    reserved_thread: ThreadPool | None = None
    """The pool that keeps a place for this call's next plain function."""

    def __init__(
        self,
        tool: Tool,
        arguments: Json,
        auth_info: AuthInfo | None,
        store: Store,
        options: CoreOptions,
    ) -> None:
        self.tool = tool
        self.arguments = arguments
        self.auth_info = auth_info
        self.store = store
        self.options = options
        self.transaction = Transaction(store, options.lease_seconds)
        self.sandbox_caller = bool(auth_info and auth_info.principal in options.sandbox_callers)
        if self.sandbox_caller:
            self.transaction.sandbox = True

    @property
    def principal(self) -> str:
        """The caller's name, or "" for a call that has none."""
        return self.auth_info.principal if self.auth_info else ""
