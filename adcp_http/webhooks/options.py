"""Options for the delivery of webhooks."""

from adcp_http.outbound.options import OutboundOptions
from adcp_http.settings import option

DAY = 86_400


class WebhookOptions(OutboundOptions):
    webhook_retry_horizon_seconds: int = option(
        DAY,
        "MCP_WEBHOOK_RETRY_HORIZON_SECONDS",
        "webhooks.retry_horizon_seconds",
        "How long after its first attempt a webhook is retried: from one day to seven.",
        ge=DAY,
        le=7 * DAY,
    )
    webhook_first_retry_seconds: float = option(
        1.0,
        "MCP_WEBHOOK_FIRST_RETRY_SECONDS",
        "webhooks.first_retry_seconds",
        "The wait after a webhook's first failure. It doubles with each failure, up to an hour.",
        gt=0,
    )
    webhook_receiver_concurrency: int = option(
        8,
        "MCP_WEBHOOK_RECEIVER_CONCURRENCY",
        "webhooks.receiver_concurrency",
        "Attempts that one worker has open to one receiver. A caller may have four times as "
        "many over all its receivers, and all callers together 32 times as many.",
        gt=0,
    )
    webhook_dead_letter_seconds: int = option(
        30 * DAY,
        "MCP_WEBHOOK_DEAD_LETTER_SECONDS",
        "webhooks.dead_letter_seconds",
        "How long a webhook that could not be delivered is kept for the operator to retry.",
        gt=0,
    )
    max_webhooks_per_caller: int = option(
        10_000,
        "MCP_MAX_WEBHOOKS_PER_CALLER",
        "webhooks.max_per_caller",
        "One caller's webhooks that are queued, dead or owed by an open task, over all workers. "
        "Past it, a new request that registers one is refused.",
        gt=0,
    )
