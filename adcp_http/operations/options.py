"""The `[operations]` options."""

import os

from adcp_http.settings import Settings, option

# Set by AWS Lambda, Vercel, Azure Functions, and Cloud Run with its functions.
SERVERLESS_MARKS = ("AWS_LAMBDA_FUNCTION_NAME", "VERCEL", "FUNCTIONS_WORKER_RUNTIME", "K_SERVICE")


def serverless_mark() -> str | None:
    """The variable by which a serverless host has made itself known."""
    return next((name for name in SERVERLESS_MARKS if os.environ.get(name)), None)


class OperationsOptions(Settings):
    call_log: bool = option(
        True,
        "MCP_CALL_LOG",
        "operations.call_log",
        "Logs one line of JSON for each AdCP call.",
    )
    metrics: bool = option(
        True,
        "MCP_METRICS",
        "operations.metrics",
        "Counts calls in the store, and serves the totals at `/metrics`.",
    )
    metrics_token: str | None = option(
        None,
        "MCP_METRICS_TOKEN",
        "operations.metrics_token",
        "The bearer token for `/metrics`, of 16 characters or more. Unset: only the generated "
        "token, if there is one, can read them.",
        secret=True,
        min_length=16,
    )
    shutdown_grace_seconds: float = option(
        25,
        "MCP_SHUTDOWN_GRACE_SECONDS",
        "operations.shutdown_grace_seconds",
        "How long calls in flight have to finish at shutdown. Keep it below the time that your "
        "host waits before it kills the process.",
        gt=0,
    )
    shutdown_delay_seconds: int = option(
        0,
        "MCP_SHUTDOWN_DELAY_SECONDS",
        "operations.shutdown_delay_seconds",
        "How long `adcp-http serve` still takes calls after SIGTERM, with `/ready` failing, so "
        "that a load balancer can notice. The grace period follows it.",
        ge=0,
    )
    slow_client_seconds: float = option(
        30,
        "MCP_SLOW_CLIENT_SECONDS",
        "operations.slow_client_seconds",
        "How long `adcp-http serve` waits for a request's headers, for more of its body, and "
        "for a client that has stopped reading.",
        gt=0,
    )
    serverless: bool = option(
        False,
        "MCP_SERVERLESS",
        "operations.serverless",
        "For hosts that freeze or discard the process after a reply: forces `stateless`, writes "
        "nothing to disk and leaves nothing running. Unset: on under AWS Lambda, Vercel, Azure "
        "Functions and Cloud Run.",
    )
