"""Settings of the core: the [store] and [adcp] sections."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from adcp_http.core.limits import RequestLimits
from adcp_http.settings import ConfigError, Size, TextList, option
from adcp_http.store.cipher import require_keys
from adcp_http.webhooks.options import WebhookOptions

_SQLITE = "sqlite:///"
_Upper = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
_AsText = BeforeValidator(lambda value: str(value) if isinstance(value, float) else value)


def _sqlite_beside_file(url: Any, folder: Path) -> Any:
    if not (isinstance(url, str) and url.lower().startswith(_SQLITE)):
        return url
    if (path := url[len(_SQLITE) :]).startswith("~"):
        # Either reading could open an empty store in the place of one that holds bookings.
        raise ConfigError(
            f"The store {url} is ambiguous in a settings file: write out the home folder, or "
            f"write {_SQLITE}./{path} if the store is in a folder of that name beside the file"
        )
    return _SQLITE + str(folder / path)


class CoreOptions(WebhookOptions, RequestLimits):
    store_url: str = option(
        "sqlite:///.adcp/store.db",
        "MCP_STORE_URL",
        "store.url",
        "Where state lives: `sqlite:///path`, `memory://`, `redis://…` or `postgresql://…`.",
        secret=True,
        anchor=_sqlite_beside_file,
    )
    store_id: str | None = option(
        None,
        "MCP_STORE_ID",
        "store.id",
        "The store's identity, as `adcp-http check` prints it. Any other store is then refused.",
    )
    encryption_keys: Annotated[TextList, AfterValidator(require_keys)] = option(
        (),
        "MCP_ENCRYPTION_KEYS",
        None,
        "Keys from `adcp-http store new-key`, the newest first. With one, signing keys and "
        "webhooks' credentials are stored encrypted.",
        secret=True,
    )
    adcp_version: Annotated[Literal["3.0", "3.1", "3.2"] | None, _AsText] = option(
        None,
        "MCP_ADCP_VERSION",
        "adcp.version",
        "The highest AdCP release served, if that is to be lower than the server's own.",
    )
    call_timeout_seconds: float = option(
        120,
        "MCP_CALL_TIMEOUT_SECONDS",
        "adcp.call_timeout_seconds",
        "How long a handler may run. Hand longer work off as a task.",
        gt=0,
    )
    replay_ttl_seconds: int = option(
        86_400,
        "MCP_REPLAY_TTL_SECONDS",
        "adcp.replay_ttl_seconds",
        "How long an idempotency key replays its reply. Capabilities declare it.",
        ge=3_600,
        le=604_800,
    )
    lease_seconds: float = option(
        10,
        "MCP_LEASE_SECONDS",
        "adcp.lease_seconds",
        "How long a worker may be silent before its keys and held documents pass on.",
        ge=0.1,
    )
    in_flight_wait_seconds: float = option(
        3,
        "MCP_IN_FLIGHT_WAIT_SECONDS",
        "adcp.in_flight_wait_seconds",
        "How long a retry waits for the running call's reply before `IDEMPOTENCY_IN_FLIGHT`.",
        ge=0,
    )
    new_keys_per_minute: int | None = option(
        None,
        "MCP_NEW_KEYS_PER_MINUTE",
        "adcp.new_keys_per_minute",
        "New idempotency keys that a worker takes from one caller and account; 0 for no limit. "
        "Unset: the rate that `rate_limit_max` allows one address.",
        ge=0,
    )
    new_keys_per_caller_per_minute: int | None = option(
        None,
        "MCP_NEW_KEYS_PER_CALLER_PER_MINUTE",
        "adcp.new_keys_per_caller_per_minute",
        "The same, over all of a caller's accounts; 0 for no limit. Unset: twice "
        "`new_keys_per_minute`.",
        ge=0,
    )
    max_stored_per_caller: Size = option(
        4 * 2**30,
        "MCP_MAX_STORED_PER_CALLER",
        "adcp.max_stored_per_caller",
        "The size of one caller's stored replies and unknown outcomes, over all workers, at which "
        "its new keys are refused; 0 for no limit.",
        ge=0,
    )
    turn_wait_seconds: float = option(
        30,
        "MCP_TURN_WAIT_SECONDS",
        "adcp.turn_wait_seconds",
        "How long a mutation waits for earlier ones that name the same media buy, or the like.",
        gt=0,
    )
    handler_threads: int = option(
        40,
        "MCP_HANDLER_THREADS",
        "adcp.handler_threads",
        "Plain `def` functions that a worker runs at once for mutations, and as many for reads.",
        ge=1,
    )
    task_ttl_seconds: int = option(
        30 * 86_400,
        "MCP_TASK_TTL_SECONDS",
        "adcp.task_ttl_seconds",
        "How long a finished task can still be polled. Open tasks never expire.",
        ge=1,
    )
    max_tasks_per_caller: int = option(
        200_000,
        "MCP_MAX_TASKS_PER_CALLER",
        "adcp.max_tasks_per_caller",
        "One caller's stored tasks, open or ended, over all workers. A task counts once for each "
        "16 KiB of its request, rounded up to a power of two.",
        gt=0,
    )
    max_text_length: int = option(
        65_536,
        "MCP_MAX_TEXT_LENGTH",
        "adcp.max_text_length",
        "The characters in one text of a request that changes something, outside `assets`, "
        "`artifact`, `context` and `ext`.",
        gt=0,
    )
    history_days: float = option(
        90,
        "MCP_HISTORY_DAYS",
        "adcp.history_days",
        "How long the history of calls keeps a record; 0 keeps no history.",
        ge=0,
        le=36_500,
    )
    history_max_records: int = option(
        100_000,
        "MCP_HISTORY_MAX_RECORDS",
        "adcp.history_max_records",
        "The mutations that the history keeps, and apart from them as many failures and replays.",
        ge=1,
    )
    sandbox: bool = option(
        False,
        "MCP_SANDBOX",
        "adcp.sandbox",
        "Turns on the test controller and `compliance.reset`, for sandbox accounts only.",
    )
    sandbox_callers: TextList = option(
        (),
        "MCP_SANDBOX_CALLERS",
        "adcp.sandbox_callers",
        "Callers with test credentials. Every account that they name is a sandbox account.",
    )
    schema_error_code: Annotated[Literal["VALIDATION_ERROR", "INVALID_REQUEST"], _Upper] = option(
        "VALIDATION_ERROR",
        "MCP_SCHEMA_ERROR_CODE",
        "adcp.schema_error_code",
        "The code for a request that breaks its schema: `VALIDATION_ERROR` or `INVALID_REQUEST`.",
    )
    prereleases: TextList = option(
        (),
        "MCP_PRERELEASES",
        "adcp.prereleases",
        "Pre-release pins to answer, such as `3.2-beta.5`, each with its release's schemas.",
    )
    require_operation_id: bool = option(
        True,
        "MCP_REQUIRE_OPERATION_ID",
        "adcp.require_operation_id",
        "Refuses an AdCP 3.2 webhook registration without `operation_id`, as 3.2 demands.",
    )
