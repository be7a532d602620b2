"""A tool, a call to it, and that call as it is stored for another process to finish."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from adcp_http import json
from adcp_http.caller import AuthInfo
from adcp_http.core.documents.transaction import Transaction
from adcp_http.core.options import CoreOptions
from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.schemas import Contract
from adcp_http.core.protocol.versions import release_of
from adcp_http.json import Json
from adcp_http.store import Store
from adcp_http.threads import ThreadPool
from adcp_http.webhooks import Webhooks

Progress = Callable[[float, float | None, str | None], Awaitable[None]]


Handler = Callable[[Json, Any], Awaitable[Any]]
"""Takes the request and the `Context`."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    handler: Handler
    contracts: dict[str, Contract]
    public: bool
    mutating: bool
    rerunnable: bool
    reconcile: Handler | None
    replays: bool
    """Whether a call that carries an idempotency key is answered from its first reply."""
    handler_is_plain: bool
    reconcile_is_plain: bool
    approve: Callable[..., Any] | None = None
    """Completes this tool's task when an operator approves it."""
    release: Handler | None = None
    """Runs in the commit in which this tool's task is rejected or fails."""
    seller_keeps_tasks: bool = False
    """Whether buyers poll a tool of the seller's own, which may know tasks that we do not."""
    admit: Callable[["Call"], Awaitable[None]] | None = None
    """Decides whose account the call is for, in the place of the pipeline's own step."""
    scopes: tuple[str, ...] = ()
    """What a caller must have, all of them."""

    @property
    def description(self) -> str:
        return str(self.descriptions["tool"])

    @property
    def descriptions(self) -> Json:
        """The oldest wording wins: newer ones point to tools that this agent may not have."""
        texts = [
            schemas.load(release, f"descriptions/{self.name}.json") for release in self.contracts
        ]
        fields = {name: text for each in reversed(texts) for name, text in each["fields"].items()}
        return {"tool": texts[0]["tool"], "fields": fields}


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


class Agent(Protocol):
    """What calls run against: a runtime, or a server, which stands for its current runtime."""

    @property
    def name(self) -> str: ...

    @property
    def options(self) -> CoreOptions: ...

    @property
    def store(self) -> Store: ...

    @property
    def tools(self) -> Mapping[str, Tool]: ...

    @property
    def webhooks(self) -> Webhooks: ...

    @property
    def resolve_account(self) -> Handler | None: ...

    @property
    def state(self) -> Any:
        """What the seller's lifespan yielded."""

    async def start(self) -> None:
        """Enters the seller's lifespan if it is not open. Call it before any code of theirs."""


def begin(agent: Agent) -> Transaction:
    return Transaction(agent.store, agent.options.lease_seconds)


class Call:
    # Each step of the pipeline fills in more of these.
    examined = False
    refusal: Exception | None = None
    """Why its arguments are not fit to use."""
    has_own_task = False
    """Whether it already runs where a caller who hangs up cannot cancel it."""
    version: str | None = None
    contract: Contract
    text: bytes
    """The arguments as JSON, safe from anything that the handler does to them."""
    context: Json | None = None
    wrote = False
    """Whether the handler's documents or webhooks have been committed."""
    account: Any = None
    account_id: str | None = None
    former_account_id: str | None = None
    """What the first release stored this account's keys and tasks under, if that differs."""
    downstream_key: str | None = None
    progress: Progress | None = None
    http: HttpInfo | None = None
    push: Json | None = None
    """A transport's own registration for news of a task."""
    task_id: str | None = None
    """The task that this call is completing, if it is."""
    task_state: bytes = b"null"
    reserved_thread: ThreadPool | None = None
    """The pool that keeps a place for this call's next plain function."""
    recorded = False
    """Whether its record in the history is part of its commit."""
    report_failure: Callable[["Call", Any], None] | None = None
    """Is given the error's reply, if nobody waits for that any more."""
    exception: Exception | None = None
    """What went wrong, if the buyer could not be told."""

    def __init__(
        self, agent: Agent, tool: Tool, arguments: Json, auth_info: AuthInfo | None
    ) -> None:
        self.agent = agent
        self.tool = tool
        self.arguments = arguments
        self.auth_info = auth_info
        self.principal = auth_info.principal if auth_info else ""
        self.store = store = agent.store
        self.options = options = agent.options
        self.transaction = Transaction(store, options.lease_seconds)
        self.sandbox_caller = bool(auth_info and auth_info.principal in options.sandbox_callers)
        if self.sandbox_caller:
            self.transaction.sandbox = True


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
        return json.decode(self.arguments)

    @property
    def shown_request(self) -> Any:
        return fit_to_show(self.request)

    def restore(self, agent: Agent) -> Call:
        if self.tool not in agent.tools:
            raise LookupError(f"That call was to {self.tool}, which {agent.name} does not have")
        caller = AuthInfo(self.principal) if self.principal else None
        call = Call(agent, agent.tools[self.tool], self.request, caller)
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


_SECRET_FIELDS = ("auth_token", "credentials", "token")


def fit_to_show(request: Json) -> Any:
    private = ("idempotency_key", "governance_context")
    return without_secrets({name: each for name, each in request.items() if name not in private})


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: "***" if name in _SECRET_FIELDS else without_secrets(member)
            for name, member in value.items()
        }
    return [without_secrets(member) for member in value] if isinstance(value, list) else value
