"""`ask_verifier`: what an agent of `accepted_verifiers` finds in a creative."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Annotated

import msgspec

from adcp_http.core.context import Context
from adcp_http.core.protocol import schemas
from adcp_http.json import Json
from adcp_http.outbound.guard import Blocked, Unreachable
from adcp_http.outbound.tools import Refused, RemoteAgent
from adcp_http.selling.remote import client_for

log = logging.getLogger(__name__)

_MOST_OBSERVATIONS = 10
_MANIFEST = ("format_id", "assets", "provenance")


@dataclass(frozen=True)
class Finding:
    value: bool | float | str
    confidence: float
    """1 if the verifier gave none."""
    audit_observations: list[Json]


class _Result(msgspec.Struct):
    feature_id: str
    value: bool | float | str
    confidence: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1


class _Reply(msgspec.Struct):
    results: list[_Result]
    audit_observations: list[Json] = []


async def ask_verifier(ctx: Context, verifier: Json, creative: Json) -> Finding | None:
    """Its finding on its `feature_id`. None if it gave none, and the log then says why."""
    call, feature = ctx._call, verifier["feature_id"]
    manifest = {name: creative[name] for name in _MANIFEST if name in creative}
    question = {"creative_manifest": manifest, "feature_ids": [feature]}
    try:
        async with (
            asyncio.timeout(call.options.outbound_timeout_seconds),
            RemoteAgent(client_for(call), verifier["agent_url"], None) as remote,
        ):
            reply = msgspec.convert(await remote.call("get_creative_features", question), _Reply)
        result = next((each for each in reply.results if each.feature_id == feature), None)
        if result is None:
            raise Refused("with other features")
    except (Blocked, Refused, TimeoutError, Unreachable, msgspec.ValidationError) as error:
        log.warning("A provenance verifier gave no finding on %.64r: %r", feature, error)
        return None
    is_valid = schemas.validator("3.1", "creative/audit-observation.json").is_valid
    observations = list(filter(is_valid, reply.audit_observations[:_MOST_OBSERVATIONS]))
    return Finding(result.value, result.confidence, observations)
