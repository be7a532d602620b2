"""AdCP's `notification_configs`: who may subscribe to which events, once they have proved it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection

from adcp_http.core.context import Context
from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol.schemas import MEDIA_BUY_EVENTS
from adcp_http.json import Json

AgentUrl = str | Callable[[], Awaitable[str]]
"""The URL at which buyers call the agent, or a function that gives it."""

MOST_CHALLENGES = 64
SECONDS_FOR_CHALLENGES = 30
"""No challenge begins later than this into a request."""

_UNPROVEN = (
    "The URL did not prove its control. It must answer the POST of a webhook.challenge "
    'with 2xx and {"challenge": the same value}'
)


async def url_of(agent_url: AgentUrl) -> str:
    return agent_url if isinstance(agent_url, str) else await agent_url()


def is_active(subscriber: Json) -> bool:
    return bool(subscriber.get("active", True))


def shown(subscriber: Json) -> Json:
    """Credentials are write-only."""
    result = subscriber | {"active": is_active(subscriber)}
    if "authentication" in subscriber:
        result["authentication"] = {"schemes": subscriber["authentication"]["schemes"]}
    return result


class Registration:
    """One request's subscribers. Its limits keep a buyer from aiming the agent at a third party."""

    def __init__(
        self, ctx: Context, events: Collection[str], agent_url: AgentUrl, *, dry_run: bool
    ) -> None:
        self._ctx, self._events, self._agent_url, self._dry_run = ctx, events, agent_url, dry_run
        self._challenges = 0
        self._began = time.monotonic()

    def check(self, subscribers: list[Json]) -> None:
        seen = set()
        for number, subscriber in enumerate(subscribers):
            field = f"notification_configs[{number}]"
            if subscriber["subscriber_id"] in seen:
                message = "Each subscriber_id may be given once"
                raise AdcpError("INVALID_REQUEST", message, field=f"{field}.subscriber_id")
            seen.add(subscriber["subscriber_id"])
            self._check_events(subscriber, field)
            self._ctx.check_webhook(subscriber, field=f"{field}.url")

    async def prove(self, subscribers: list[Json], proven: list[Json], **about: str) -> None:
        """Challenges each active subscriber that is not, as it stands, among the `proven`."""
        known = [_proof_of(each) for each in proven if is_active(each)]
        unproven = {
            f"notification_configs[{number}].url": each
            for number, each in enumerate(subscribers)
            if is_active(each) and _proof_of(each) not in known
        }
        if not unproven or self._dry_run:
            return
        self._challenges += len(unproven)
        is_late = time.monotonic() - self._began > SECONDS_FOR_CHALLENGES
        if is_late or self._challenges > MOST_CHALLENGES:
            message = (
                f"One request can activate {MOST_CHALLENGES} subscribers, within "
                f"{SECONDS_FOR_CHALLENGES} seconds: send these in another"
            )
            raise AdcpError("INVALID_REQUEST", message, field="notification_configs")
        about["seller_agent_url"] = await url_of(self._agent_url)
        challenges = (self._ctx.challenge_webhook(each, **about) for each in unproven.values())
        for field, is_proven in zip(unproven, await asyncio.gather(*challenges), strict=True):
            if not is_proven:  # The cause is only logged, or buyers could scan ports with it.
                raise AdcpError("VALIDATION_ERROR", _UNPROVEN, field=field)

    def _check_events(self, subscriber: Json, field: str) -> None:
        for position, event in enumerate(subscriber["event_types"]):
            place = f"{field}.event_types[{position}]"
            if event in MEDIA_BUY_EVENTS:
                message = f"{event} is an event of a media buy, not of an account"
                raise AdcpError("INVALID_REQUEST", message, field=place)
            if event == "capabilities.changed" and event not in self._events:
                message = f"{event} is an event of the agent: use sync_agent_notification_configs"
                raise AdcpError("INVALID_REQUEST", message, field=place)
            # A paused subscriber waits for nothing, so it may name any event.
            if is_active(subscriber) and event not in self._events:
                sent = ", ".join(self._events) or "none"
                message = f"This agent never sends {event} here. It sends: {sent}"
                raise AdcpError("UNSUPPORTED_FEATURE", message, field=place)


def _proof_of(subscriber: Json) -> tuple[object, ...]:
    """What a challenge vouches for."""
    id, url, events = (subscriber[name] for name in ("subscriber_id", "url", "event_types"))
    return id, url, sorted(events), subscriber.get("authentication")
