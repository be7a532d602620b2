"""The options of the A2A transport."""

from adcp_http.settings import Settings, option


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
