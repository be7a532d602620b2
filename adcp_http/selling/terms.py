"""The digests by which buyer and seller confirm that they mean the same JSON."""

import base64
import hashlib
from json import loads
from typing import Any

from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields
from adcp_http.json import encode


def canonical_digest(value: Any) -> str | None:
    """Of its canonical form by RFC 8785. None if it has no such form."""
    import rfc8785

    try:
        digest = hashlib.sha256(rfc8785.dumps(value)).digest()
    except rfc8785.CanonicalizationError:
        return None
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def terms_digest(commercial_terms: Fields) -> str:
    """Of the terms as a reply carries them."""
    terms = loads(encode(commercial_terms), parse_int=float)  # RFC 8785 knows only doubles.
    if (digest := canonical_digest(terms)) is None:
        raise AdcpError("INVALID_REQUEST", "A number in the terms is too large")
    return f"sha256:{digest}"
