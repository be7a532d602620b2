"""The digest by which buyer and seller confirm that they agreed the same terms."""

import base64
import hashlib

from jsonschema_rs.canonical.json import to_string as canonical_json

from adcp_http.jsontext import Json


def terms_digest(commercial_terms: Json) -> str:
    digest = hashlib.sha256(canonical_json(commercial_terms).encode()).digest()
    return "sha256:" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
