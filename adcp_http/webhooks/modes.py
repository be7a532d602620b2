"""The three ways in which a webhook proves its sender. Each uses exactly one."""

import hmac
import time

from adcp_http.jsontext import Json
from adcp_http.signing import Key, sign_request
from adcp_http.signing.message import WEBHOOK_TAG
from adcp_http.webhooks.outbox import Letter

_SCHEMES = {"bearer": "Bearer", "hmac-sha256": "HMAC-SHA256"}
MIN_HMAC_SECRET_LENGTH = 32


def legacy_mode(authentication: Json) -> tuple[str, str]:
    """The scheme and its secret. Raises ValueError with a message for the buyer."""
    schemes, secret = authentication.get("schemes"), authentication.get("credentials")
    named = schemes[0] if isinstance(schemes, list) and schemes else None
    scheme = _SCHEMES.get(str(named).lower())
    if scheme is None:
        raise ValueError('authentication.schemes must be ["Bearer"] or ["HMAC-SHA256"]')
    if not isinstance(secret, str) or not secret.strip():
        raise ValueError("authentication.credentials is missing")
    if scheme == "Bearer" and not (secret.isascii() and secret.strip().isprintable()):
        raise ValueError("authentication.credentials must be printable ASCII to go in a header")
    if scheme == "HMAC-SHA256" and len(secret) < MIN_HMAC_SECRET_LENGTH:
        problem = f"authentication.credentials needs {MIN_HMAC_SECRET_LENGTH} characters or more"
        raise ValueError(problem)
    return scheme, secret


def headers_for(letter: Letter, body: bytes, key: Key) -> dict[str, str]:
    """The headers of one attempt, fresh each time."""
    headers = dict(letter.headers)
    if "content-type" not in map(str.lower, headers):
        headers["Content-Type"] = "application/json"
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise ValueError("a header is not printable ASCII")
    if letter.authentication is None:
        return sign_request("POST", letter.url, headers, body, key, tag=WEBHOOK_TAG)
    scheme, secret = legacy_mode(letter.authentication)
    if scheme == "Bearer":
        return headers | {"Authorization": f"Bearer {secret.strip()}"}
    timestamp = str(int(time.time()))
    digest = hmac.digest(secret.encode(), f"{timestamp}.".encode() + body, "sha256")
    return headers | {"X-ADCP-Timestamp": timestamp, "X-ADCP-Signature": f"sha256={digest.hex()}"}
