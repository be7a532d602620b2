"""What the agent publishes about signatures."""

import re
from collections.abc import Iterable

from adcp_http.json import Json
from adcp_http.signing.options import SigningOptions

_METHOD_IN_3_1 = re.compile(r"[a-z][a-z0-9_]*/[a-z][a-z0-9_]*")


def is_before_3_2(release: str) -> bool:
    return release.split("-")[0].split(".")[:2] in (["3", "0"], ["3", "1"])


def capability(options: SigningOptions, release: str, operations: Iterable[str] = ()) -> Json:
    """The `request_signing` block. A signature is verified on any of `operations`."""
    if not options.signing_enabled:
        return {"supported": False}
    block = {
        "supported": True,
        "covers_content_digest": options.signing_content_digest,
    } | _lists("", options.signing_required_for, options.signing_warn_for, operations)
    if release.startswith("3.0"):
        return block
    required, warned = options.signing_methods_required_for, options.signing_methods_warn_for
    if is_before_3_2(release):
        required = tuple(filter(_METHOD_IN_3_1.fullmatch, required))
        warned = tuple(filter(_METHOD_IN_3_1.fullmatch, warned))
    return block | _lists("protocol_methods_", required, warned, ())


def _lists(
    prefix: str, required: Iterable[str], warned: Iterable[str], others: Iterable[str]
) -> Json:
    return {
        f"{prefix}required_for": sorted({*required}),
        f"{prefix}warn_for": sorted({*warned} - {*required}),
        f"{prefix}supported_for": sorted({*required, *warned, *others}),
    }


def brand_json(base_url: str, name: str, agent_type: str, paths: Iterable[str]) -> Json:
    """The least `brand.json` that leads a buyer from an endpoint's URL to the agent's keys."""
    stem = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:80] or "agent"
    return {
        "agents": [
            {
                "type": agent_type,
                "id": f"{stem}_{path.strip('/')}",
                "url": f"{base_url}{path}",
                "jwks_uri": f"{base_url}/.well-known/jwks.json",
            }
            for path in paths
        ]
    }
