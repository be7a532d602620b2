"""The records that an idempotency key leaves in the store.

For the digest of caller, account and key:

    lease/…   a worker is running the call now; it lapses if the worker dies
    claim/…   the call may have had an outside effect; it stays until the outcome is known
    reply/…   the answer, for as long as it replays
    spent/…   the key was used; it outlives the reply, so that a late retry is not a new booking

If `resolve_account` gave the account an id of its own, a second `spent/…` is filed under the
account as the request names it, since that id may change, as it can when a buyer is erased.
"""

import hashlib
import os
import time
from contextlib import suppress

import msgspec
from jsonschema_rs.canonical.json import to_string as canonical_json

from adcp_http import json
from adcp_http.core.accounts import account_id_of
from adcp_http.core.call import Call, Snapshot, snapshot_of
from adcp_http.core.call_records import recording
from adcp_http.core.caps import Usage, counting_unknown
from adcp_http.core.documents.transaction import Write
from adcp_http.core.errors import AdcpError
from adcp_http.json import Json
from adcp_http.store import Check, Delete, Operation, Put
from adcp_http.store.leases import Lease

LEASES, CLAIMS, REPLIES, SPENT = "lease/", "claim/", "reply/", "spent/"
SANDBOX = b"sandbox"
"""The value of a spent key that a reset may remove."""
EXACT = b"1"
"""The value of one whose account is just the one in its digest. An empty value may be from the
first release, whose digests left out an account's `countries`."""

_FINGERPRINT_LENGTH = 64
_CLOCK_SKEW_SECONDS = 60
_SPENT_SECONDS = 7 * 86_400
_NOT_PART_OF_THE_REQUEST = ("idempotency_key", "context", "governance_context")


class Claim(msgspec.Struct):
    token: str
    fingerprint: str
    started_at: float
    may_act_until: float
    """Before this, finding no effect proves nothing: the handler may be slow, and not dead."""
    call: Snapshot
    reason: str = "its worker stopped"
    writes: dict[str, Write | None] = {}
    reply: str | None = None
    counted: int | msgspec.UnsetType = msgspec.UNSET
    """What it has added to its caller's usage, which settling it takes off again."""

    def uncounting(self) -> list[Operation]:
        return [counting_unknown(self.call.principal, -self.counted)] if self.counted else []


read_claim = msgspec.json.Decoder(Claim).decode
_SMALL_REQUEST_BYTES = 4096
_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def fingerprint_of(tool: str, arguments: bytes, decoded: Json | None = None) -> str:
    """Equal for two requests just when AdCP calls them the same request.

    `decoded`, if it is still what `arguments` says, saves a large request a second copy.
    """
    if decoded is not None and len(arguments) > _SMALL_REQUEST_BYTES:
        with suppress(TypeError, ValueError):
            if json.encode(decoded) == arguments:
                return _digest(tool, dict(decoded))
    try:
        return _digest(tool, json.decode(arguments))
    except ValueError:
        raise AdcpError("INVALID_REQUEST", "The request is nested too deeply") from None


def _digest(tool: str, request: Json) -> str:
    for name in _NOT_PART_OF_THE_REQUEST:
        request.pop(name, None)
    webhook = request.get("push_notification_config")
    if isinstance(webhook, dict) and isinstance(login := webhook.get("authentication"), dict):
        login = {name: value for name, value in login.items() if name != "credentials"}
        request["push_notification_config"] = webhook | {"authentication": login}
    digest = hashlib.sha256(f"{tool} ".encode())
    digest.update(canonical_json(request).encode())
    return digest.hexdigest()


def slot_of(call: Call, account_id: str | None, key: str) -> str:
    # Test credentials see all their accounts as one, so their keys are one space too.
    account = None if call.sandbox_caller else account_id
    return hashlib.sha256(json.encode([call.principal, account, key])).hexdigest()[:40]


def _marks_as_named(call: Call) -> list[str]:
    reference, key = call.arguments.get("account"), call.arguments.get("idempotency_key")
    if call.account_id is None or call.account is reference or call.sandbox_caller:
        return []
    if not (call.tool.mutating and isinstance(reference, dict)):
        return []
    if (named := account_id_of(reference)) == call.account_id:
        return []
    digest = hashlib.sha256(json.encode([call.principal, "as named", named, key]))
    return [SPENT + digest.hexdigest()[:40]]


def split_record(stored: bytes) -> tuple[str, bytes]:
    """The fingerprint that starts a lease or a reply, and the rest."""
    return stored[:_FINGERPRINT_LENGTH].decode(), stored[_FINGERPRINT_LENGTH:]


class KeySlot:
    """One call's attempt on a key. Each method gives the operations of one step."""

    def __init__(self, call: Call, id: str, fingerprint: str, usage: Usage) -> None:
        self.usage = usage
        self.id = id
        self.fingerprint = fingerprint
        self.claim: bytes | None = None
        """The stored claim while it is ours. Checking it fences off a worker that was paused."""
        self.other_marks = _marks_as_named(call)
        self._uncounting: list[Operation] = []
        self._taken_over = False
        self._call = call
        self._token = os.urandom(12).hex()
        token = (fingerprint + self._token).encode()
        self.lease = Lease(call.store, [LEASES + id], token, call.options.lease_seconds)

    @property
    def keys(self) -> tuple[str, str, str, str]:
        return REPLIES + self.id, SPENT + self.id, CLAIMS + self.id, LEASES + self.id

    @property
    def downstream_key(self) -> str:
        return hashlib.sha256((self.id + self.fingerprint).encode()).hexdigest()[:32]

    def taking(self) -> list[Operation]:
        """Takes a key that is free."""
        call = self._call
        taking = [Check(SPENT + self.id, None), Check(CLAIMS + self.id, None), *self.lease.taking()]
        taking += [Check(key, None) for key in self.other_marks]
        if not call.tool.rerunnable:
            now = time.time()
            deadline = now + call.options.call_timeout_seconds
            snapshot = snapshot_of(call, self._without_context(call.text))
            claim = Claim(self._token, self.fingerprint, now, deadline, snapshot)
            self.claim, self._uncounting = json.encode(claim), []
            taking.append(Put(CLAIMS + self.id, self.claim))
        return taking

    def taking_over(self, stored: bytes) -> list[Operation]:
        """Takes a claim that no worker seems to be running.

        The claim stays as it is. If its worker was only slow, the first outcome to be committed
        stands, and the other fails its check.
        """
        self.claim, self._uncounting = stored, read_claim(stored).uncounting()
        self._taken_over = True
        return [Check(CLAIMS + self.id, stored), *self.lease.taking()]

    def keep(self) -> None:
        """Shows other workers, until `lease.stop`, that this one is at work."""
        self.lease.keep(None if self.claim is None else Check(CLAIMS + self.id, self.claim))

    def freeing(self) -> list[Operation]:
        if self.claim is None:
            return self.lease.releasing()
        key = CLAIMS + self.id
        return [Check(key, self.claim), Delete(key), Delete(LEASES + self.id), *self._uncounting]

    def finishing(self, body: bytes) -> list[Operation]:
        call, body = self._call, self._without_context(body)
        ttl = call.options.replay_ttl_seconds + _CLOCK_SKEW_SECONDS
        spent_ttl = ttl + _SPENT_SECONDS if call.tool.mutating else ttl
        sandbox = call.transaction.sandbox
        mark = SANDBOX if sandbox else b"" if self._taken_over else EXACT
        resettable = sandbox or not call.store.persistent
        return [
            *self.freeing(),
            Put(REPLIES + self.id, self.fingerprint.encode() + body, ttl, listed=False),
            Put(SPENT + self.id, mark, spent_ttl, listed=resettable),
            *[Put(key, mark, spent_ttl, listed=resettable) for key in self.other_marks],
            *self.usage.adding_reply(len(body), ttl),
            *recording(call, body),
        ]

    def leaving_unknown(
        self, reason: str, body: bytes | None, may_act_until: float
    ) -> list[Operation]:
        """Keeps the claim, with all that the call produced, for whoever settles it."""
        assert self.claim is not None
        claim = read_claim(self.claim)
        claim.reason, claim.writes = reason, self._call.transaction.writes
        claim.reply = self._without_context(body).decode() if body else None
        claim.may_act_until = may_act_until
        claim.counted = size = len(json.encode(claim))
        key = CLAIMS + self.id
        return [
            Check(key, self.claim),
            Put(key, json.encode(claim)),
            Delete(LEASES + self.id),
            self.usage.adding_unknown(size),
        ]

    def _without_context(self, message: bytes) -> bytes:
        """Every retry brings its own, so there is no use in storing one."""
        if self._call.context is None:
            return message
        fields = _read_fields(message)
        fields.pop("context", None)
        return json.encode(fields)
