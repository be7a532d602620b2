"""Options for requests that the agent makes."""

from adcp_http.settings import Settings, option


class OutboundOptions(Settings):
    outbound_loopback_only: bool = option(
        False,
        "MCP_OUTBOUND_LOOPBACK_ONLY",
        "outbound.loopback_only",
        "For development and tests: send only to `localhost` and loopback addresses, over HTTP "
        "too. Every other URL is recorded and dropped before its name is looked up.",
    )
    outbound_timeout_seconds: float = option(
        10.0,
        "MCP_OUTBOUND_TIMEOUT_SECONDS",
        "outbound.timeout_seconds",
        "The time that one webhook attempt or key fetch may take, from look-up to last byte.",
        gt=0,
    )
    outbound_max_bytes: int = option(
        256 * 1024,
        "MCP_OUTBOUND_MAX_BYTES",
        "outbound.max_bytes",
        "The largest document, such as a buyer's JWKS, that the agent fetches.",
        gt=0,
    )
