"""Which values hold a secret, and their encrypted form: a mark, the key's id, a Fernet token.

It goes by what a value holds, so no code that stores one needs to know that it is a secret.
"""

import hashlib
import re
from base64 import urlsafe_b64decode
from collections.abc import Sequence

from adcp_http.store.backends.base import PUT, PUT_UNLISTED, Plan
from adcp_http.store.base import Check, StoreUnavailable

_MARK = b"\0fernet:"
_ID_LENGTH = 8
_PUTS = PUT, PUT_UNLISTED
_REMEMBERED_BYTES = 4 * 2**20

_ALWAYS_SECRET = ("webhooks/keys", "webhooks/letter/", "mcp/request-state-key")
_TOKEN_FIELD = re.compile(rb'oken\\*"')
"""The end of a name such as `token` or `X-A2A-Notification-Token`, also in JSON within JSON."""
_CLAIM_START = b'{"token":'
"""That one is no secret. Without this exception, every booking would be encrypted."""


def holds_secret(key: str, value: bytes) -> bool:
    """What it has once called a secret it always must: checks are translated only for those."""
    if b"credentials" in value or key.startswith(_ALWAYS_SECRET) or value.startswith(_MARK):
        return True
    is_claim = key.startswith("claim/") and value.startswith(_CLAIM_START)
    found = value.find(b"oken", len(_CLAIM_START) if is_claim else 0)
    return found >= 0 and _TOKEN_FIELD.search(value, found) is not None


def new_key() -> str:
    from cryptography.fernet import Fernet

    return Fernet.generate_key().decode()


def require_keys(keys: Sequence[str]) -> Sequence[str]:
    try:
        if keys:
            Cipher(keys)
    except ValueError:
        raise ValueError("a key is 44 characters, as `adcp-http store new-key` prints it") from None
    return keys


def encrypted_with(stored: bytes) -> str | None:
    """The id of the key, unless the value is plain."""
    if not stored.startswith(_MARK):
        return None
    return stored[len(_MARK) : len(_MARK) + _ID_LENGTH].decode(errors="replace")


def _id_of(key: str) -> str:
    return hashlib.sha256(b"key id " + urlsafe_b64decode(key)).hexdigest()[:_ID_LENGTH]


class Cipher:
    def __init__(self, keys: Sequence[str]) -> None:
        from cryptography.fernet import Fernet

        self._keys = {_id_of(key): Fernet(key) for key in keys}
        self.ids = list(self._keys)
        self.newest = self.ids[0]
        self._forms: dict[Check, bytes] = {}
        self._remembered = 0

    def encrypt(self, key: str, value: bytes, key_id: str) -> bytes:
        stored = _MARK + key_id.encode() + self._keys[key_id].encrypt(value)
        self._remember(Check(key, value), stored)
        return stored

    def decrypt(self, key: str, stored: bytes) -> bytes:
        if (key_id := encrypted_with(stored)) is None:
            return stored
        from cryptography.fernet import InvalidToken

        try:
            value = self._keys[key_id].decrypt(stored[len(_MARK) + _ID_LENGTH :])
        except (KeyError, InvalidToken):
            raise StoreUnavailable(
                f"The record {key} is damaged, or MCP_ENCRYPTION_KEYS lacks its key {key_id!r}"
            ) from None
        self._remember(Check(key, value), stored)
        return value

    def last_form(self, check: Check) -> bytes | None:
        """How the value was last seen stored, which spares its check a read."""
        return self._forms.get(check)

    def encrypt_plan(self, plan: Plan, key_id: str) -> Plan:
        """The same steps, with no secret left among the values."""
        plain = plan.values
        secret_at = {
            start
            for _, kind, key, start, length, _ in plan.steps
            if length > 0
            and kind in _PUTS
            and holds_secret(key, plain[start - 1 : start - 1 + length])
        }
        if not secret_at:
            return plan
        steps, values, size = [], [], 0
        for number, kind, key, start, length, ttl in plan.steps:
            value = plain[start - 1 : start - 1 + max(length, 0)]
            if value and start in secret_at:
                value = self.encrypt(key, value, key_id)
            steps.append((number, kind, key, size + 1, -1 if length < 0 else len(value), ttl))
            values.append(value)
            size += len(value)
        return plan._replace(steps=steps, values=b"".join(values))

    def _remember(self, check: Check, stored: bytes) -> None:
        if self._remembered > _REMEMBERED_BYTES:
            self._forms, self._remembered = {}, 0
        self._forms[check] = stored
        self._remembered += 2 * len(stored)
