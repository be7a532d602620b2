"""Keys, and the official verifier, for tests of signatures."""

import time

from adcp_http.signing import generate_key, public_jwk
from adcp_http.signing.message import Message, SignatureError
from tests.support.programs import require_official_sdk


def new_buyer(name, algorithm="ed25519", kid=None, **settings):
    """A private key, and the entry for `signing_buyers` that knows it."""
    key = generate_key(kid or f"{name}-1", algorithm)
    return key, {"name": name, "keys": [public_jwk(key)], **settings}


def verify_webhook(received, jwks):
    """Has the official `adcp` package check a `Received`, and returns the signing key's id."""
    require_official_sdk()
    from adcp.signing import StaticJwksResolver
    from adcp.signing.webhook_verifier import WebhookVerifyOptions, verify_webhook_signature

    return verify_webhook_signature(
        method=received.method,
        url=received.url,
        headers=received.headers,
        body=received.body,
        options=WebhookVerifyOptions(jwks_resolver=StaticJwksResolver(jwks), clock=time.time),
    ).key_id


def message_of(method, url, headers, body):
    fields = {name.lower().encode(): value.encode() for name, value in headers.items()}
    return Message(method, url, fields, body)


async def outcome(verifier, message):
    """The caller's principal, or the error code without its usual prefix."""
    try:
        return (await verifier.verify(message)).auth_info.principal
    except SignatureError as error:
        return error.code.removeprefix("request_signature_")
