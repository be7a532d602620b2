"""The options of the MCP and A2A transports."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, field_validator

from adcp_http.core.limits import RequestLimits
from adcp_http.settings import AnyCase, Settings, ascii_host, option


class TransportOptions(RequestLimits):
    mode: Annotated[Literal["http"], AnyCase] = option(
        "http", "MCP_TRANSPORT", "transport.mode", "Always `http`: TLS is the proxy's job."
    )
    host: Annotated[str, AfterValidator(ascii_host)] = option(
        "127.0.0.1", "MCP_BIND_HOST", "transport.host", "The address to listen on.", min_length=1
    )
    port: int = option(8000, "MCP_PORT", "transport.port", "The port to listen on.", ge=1, le=65535)
    stateless: bool = option(
        False,
        "MCP_STATELESS",
        "transport.stateless",
        "Serve `/mcp` without sessions: no `Mcp-Session-Id`, and 405 for GET and DELETE.",
    )
    enable_json_response: bool = option(
        True,
        "MCP_JSON_RESPONSE",
        "transport.json_response",
        "Answer with JSON unless there is something to stream, such as progress. "
        "Off: always answer with SSE.",
    )
    legacy_sse_enabled: bool = option(
        False,
        "MCP_LEGACY_SSE_ENABLED",
        "transport.sse_enabled",
        "Also serve the HTTP+SSE transport of MCP 2024-11-05, at `/sse`.",
    )
    max_batch: int = option(
        32,
        "MCP_MAX_BATCH",
        "transport.max_batch",
        "The most messages in one JSON-RPC batch, which only MCP 2025-03-26 has.",
        ge=1,
    )
    max_anonymous_batch: int = option(
        4,
        "MCP_MAX_ANONYMOUS_BATCH",
        "transport.max_anonymous_batch",
        "The most messages in a batch that has no credentials, within `max_batch`.",
        ge=1,
    )
    keep_alive_seconds: float = option(
        15,
        "MCP_KEEP_ALIVE_SECONDS",
        "transport.keep_alive_seconds",
        "How long a stream may be silent before it gets a comment line. A reply that takes "
        "this long becomes a stream. Keep it below the proxy's read timeout.",
        gt=0,
    )
    slow_reader_seconds: float = option(
        20,
        "MCP_SLOW_READER_SECONDS",
        "transport.slow_reader_seconds",
        "How long a client may leave its stream unread before the stream is cut.",
        gt=0,
    )
    max_streams: int = option(
        10_000,
        "MCP_MAX_STREAMS",
        "transport.max_streams",
        "The most listening streams that one worker holds open.",
        ge=1,
    )
    max_streams_per_caller: int = option(
        2_500,
        "MCP_MAX_STREAMS_PER_CALLER",
        "transport.max_streams_per_caller",
        "The most of those for one caller. Clients without credentials count as one caller.",
        ge=1,
    )
    session_idle_seconds: float = option(
        1800,
        "MCP_SESSION_IDLE_SECONDS",
        "session.idle_seconds",
        "A session ends after this long with no request, running call or open stream.",
        gt=0,
        le=366 * 86_400,
    )
    max_sessions: int = option(
        1_000_000,
        "MCP_MAX_SESSIONS",
        "session.max_sessions",
        "The most sessions of all callers with credentials, across workers.",
        ge=1,
    )
    max_sessions_per_caller: int = option(
        100_000,
        "MCP_MAX_SESSIONS_PER_CALLER",
        "session.max_sessions_per_caller",
        "The most sessions of one caller.",
        ge=1,
    )
    max_anonymous_sessions: int = option(
        50_000,
        "MCP_MAX_ANONYMOUS_SESSIONS",
        "session.max_anonymous_sessions",
        "The most sessions that no credentials have been used in.",
        ge=1,
    )
    max_sessions_per_address: int = option(
        5_000,
        "MCP_MAX_SESSIONS_PER_ADDRESS",
        "session.max_sessions_per_address",
        "The most of those from one client address or IPv6 /56.",
        ge=1,
    )
    event_seconds: float = option(
        300,
        "MCP_EVENT_SECONDS",
        "session.event_seconds",
        "How long a stream's events are kept for a client that resumes it.",
        gt=0,
        le=366 * 86_400,
    )
    max_event_bytes: int = option(
        64 * 1024 * 1024,
        "MCP_MAX_EVENT_BYTES",
        "session.max_event_bytes",
        "The most bytes of events that one worker keeps for one caller. The oldest go first.",
        ge=1,
    )
    event_store: Any = option(
        None,
        None,
        None,
        "An `EventStore` of the `mcp` SDK, to hold the events of sessions' streams. "
        "Unset: they are kept in the server's store.",
    )

    @field_validator("event_store")
    @classmethod
    def _is_an_event_store(cls, value: Any) -> Any:
        methods = ("store_event", "replay_events_after")
        if value is not None and not all(hasattr(value, name) for name in methods):
            raise ValueError("give an object with store_event() and replay_events_after()")
        return value


class A2aOptions(Settings):
    a2a_enabled: bool = option(
        True, "MCP_A2A_ENABLED", "a2a.enabled", "Serve A2A at `/a2a`, and its agent card."
    )
    a2a_description: str = option(
        "An Ad Context Protocol (AdCP) agent.",
        "MCP_A2A_DESCRIPTION",
        "a2a.description",
        "What the agent card says about this agent.",
        min_length=1,
    )
    a2a_task_seconds: float = option(
        3600,
        "MCP_A2A_TASK_SECONDS",
        "a2a.task_seconds",
        "How long an A2A task can be fetched after it has ended. AdCP's own tasks last longer.",
        gt=0,
    )
    a2a_max_task_bytes: int = option(
        64 * 1024 * 1024,
        "MCP_A2A_MAX_TASK_BYTES",
        "a2a.max_task_bytes",
        "The most bytes of A2A tasks that one worker stores for one caller in that time. "
        "Past it, calls are answered in full but not kept.",
        ge=1,
    )
