"""Signs a request or a webhook."""

import secrets
import time
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Mapping
from hashlib import sha256

from adcp_http.json import Json
from adcp_http.signing.declarations import is_before_3_2
from adcp_http.signing.keys import Key
from adcp_http.signing.message import DERIVED, MAX_LIFETIME, REQUEST_TAG, Message, signature_base


def sign_request(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes,
    key: Key | Json,
    *,
    release: str = "3.2",
    cover_body: bool = True,
    tag: str = REQUEST_TAG,
    created: int | None = None,
    nonce: str | None = None,
) -> dict[str, str]:
    """Returns `headers` with the signature added. Send exactly the bytes of `body` with them.

    `key` is a private JWK, or a `Key` made from one, which saves loading it each time.
    `release` is the highest that the receiver serves: before 3.2 a signature is in base64url.
    """
    key = key if isinstance(key, Key) else Key(key)
    signed = dict(headers)
    components = [*DERIVED]
    if body:
        components.append("content-type")
        if "content-type" not in map(str.lower, signed):
            signed["Content-Type"] = "application/json"
        if cover_body:
            components.append("content-digest")
            signed["Content-Digest"] = f"sha-256=:{b64encode(sha256(body).digest()).decode()}:"

    created = int(time.time()) if created is None else created
    params = (
        f"({' '.join(map(_quoted, components))});created={created};expires={created + MAX_LIFETIME}"
        f";nonce={_quoted(nonce or secrets.token_urlsafe(16))};keyid={_quoted(key.id)}"
        f";alg={_quoted(key.algorithm)};tag={_quoted(tag)}"
    )
    fields = {name.lower().encode(): value.encode("latin-1") for name, value in signed.items()}
    message = Message(method.upper(), url, fields, body)
    signature = key.sign(signature_base(message, components, params))
    if tag == REQUEST_TAG and not is_before_3_2(release):
        text = b64encode(signature)
    else:
        text = urlsafe_b64encode(signature).rstrip(b"=")
    return signed | {"Signature-Input": f"sig1={params}", "Signature": f"sig1=:{text.decode()}:"}


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'
