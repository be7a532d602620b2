"""AdCP's profile of HTTP Message Signatures (RFC 9421), for requests in and webhooks out."""

from adcp_http.signing.declarations import brand_json, capability
from adcp_http.signing.keys import Key, generate_key, public_jwk, read_private_key
from adcp_http.signing.signer import sign_request

__all__ = [
    "Key",
    "brand_json",
    "capability",
    "generate_key",
    "public_jwk",
    "read_private_key",
    "sign_request",
]
