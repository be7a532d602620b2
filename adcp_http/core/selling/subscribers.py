"""Checks the `notification_configs` of an account."""

from adcp_http.core.errors import AdcpError
from adcp_http.jsontext import Json

_MEDIA_BUY_EVENTS = ("scheduled", "final", "delayed", "adjusted", "window_update", "impairment")


def paused_subscribers(configs: list[Json]) -> list[Json]:
    """The subscribers as they are kept and shown, without credentials.

    No account event is ever sent, so an active subscriber is refused rather than left waiting.
    """
    kept: dict[str, Json] = {}
    for number, config in enumerate(configs):
        field = f"notification_configs[{number}]"
        if config["subscriber_id"] in kept:
            message = "Each subscriber_id may be given once"
            raise AdcpError("INVALID_REQUEST", message, field=f"{field}.subscriber_id")
        for position, event in enumerate(config["event_types"]):
            if event in _MEDIA_BUY_EVENTS:
                message = f"{event} is an event of a media buy, not of an account"
                raise AdcpError(
                    "INVALID_REQUEST", message, field=f"{field}.event_types[{position}]"
                )
        if config.get("active", True):
            message = "This seller sends no account events: a subscriber needs active: false"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"{field}.active")
        kept[config["subscriber_id"]] = {k: v for k, v in config.items() if k != "authentication"}
    return list(kept.values())
