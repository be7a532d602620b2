"""The digest by which buyer and seller confirm that they agreed the same terms."""

import base64
import hashlib

from jsonschema_rs.canonical.json import to_string as canonical_json

from adcp_http.core.models import Fields
from adcp_http.json import decode, encode


def terms_digest(commercial_terms: Fields) -> str:
    """Of the terms as a reply carries them."""
    digest = hashlib.sha256(canonical_json(decode(encode(commercial_terms))).encode()).digest()
    return "sha256:" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
