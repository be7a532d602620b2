"""The digest by which buyer and seller confirm that they agreed the same terms."""

import base64
import hashlib
from json import loads

import rfc8785

from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields
from adcp_http.json import encode


def terms_digest(commercial_terms: Fields) -> str:
    """Of the terms as a reply carries them, in the canonical form of RFC 8785."""
    terms = loads(encode(commercial_terms), parse_int=float)  # That form knows only doubles.
    try:
        digest = hashlib.sha256(rfc8785.dumps(terms)).digest()
    except rfc8785.FloatDomainError:
        raise AdcpError("INVALID_REQUEST", "A number in the terms is too large") from None
    return "sha256:" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
