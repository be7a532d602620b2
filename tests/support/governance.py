"""A buyer's governance agent on loopback, which also serves lists.

The seller needs MCP_OUTBOUND_LOOPBACK_ONLY=true, and SSL_CERT_FILE set to its `certificate`.
"""

import hashlib
import json
import ssl
import threading
import time
import uuid
from base64 import urlsafe_b64encode
from datetime import UTC, datetime
from urllib.parse import urlsplit

import jwt
import rfc8785

from adcp_http.core.protocol import schemas
from adcp_http.signing.keys import generate_key, public_jwk
from tests.support.certificates import self_signed
from tests.support.receiver import Receiver

SELLER_URL = "https://sales.news.example/mcp"
BUYER_URL = "https://buyer.example"
BRAND_PATH = "/.well-known/brand.json"
CREDENTIALS = "governance-credentials-" + "x" * 32
_CRITICAL = ("authorized_commitment", "authorized_task", "authorized_payload_hash")


def moment(seconds):
    return datetime.fromtimestamp(time.time() + seconds, UTC).isoformat()


class GovernanceAgent:
    """`verdict` is approved, denied, conditions, "silent", or an HTTP status."""

    def __init__(self, folder):
        self.certificate = self_signed("localhost", folder / "governance.pem")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.certificate)
        self._receiver = Receiver(answer=self._answer, tls=tls)
        self._stopping = threading.Event()
        self.origin = f"https://localhost:{self._receiver.port}"
        self.url = f"{self.origin}/mcp"
        self.requests = self._receiver.requests
        self.key = generate_key("gov-1")
        self.domain = f"localhost:{self._receiver.port}"
        self.documents = {BRAND_PATH: {"agents": [self.entry()]}}
        """By path. It stands in for the buyer's own site too."""
        self.verdict = "approved"
        self.approval_claims = {}
        self.revocations = {}
        self.checks = []
        self.on_check = lambda: None
        self.lists = {}
        """By id: the entries, and the seconds for which they may be cached."""
        self.list_calls = []
        self.needs_credentials = True
        self.features = {"results": []}
        """Its reply as a provenance verifier, or an HTTP status."""

    def __enter__(self):
        self._receiver.__enter__()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._receiver.__exit__()

    def entry(self, **more):
        """As a `brand.json` names it."""
        return {"type": "governance", "id": "governance", "url": self.url} | more

    def registration(self, account):
        login = {"schemes": ["Bearer"], "credentials": CREDENTIALS}
        agent = {"url": self.url, "authentication": login}
        return {"accounts": [{"account": account, "governance_agents": [agent]}]}

    def intent(self, tool, request, amount, key=None, **claims):
        """The token for this very request. A claim that is None is left out."""
        bound = {k: v for k, v in request.items() if k not in ("context", "governance_context")}
        digest = urlsafe_b64encode(hashlib.sha256(rfc8785.dumps(bound)).digest())
        binding = {
            "authorized_task": tool,
            "authorized_payload_hash": digest.decode().rstrip("="),
            "authorized_commitment": {"amount": amount, "currency": "USD"},
        }
        return self.token(key, **binding | claims)

    def token(self, key=None, **claims):
        usual = {
            "iss": self.url, "aud": SELLER_URL, "sub": uuid.uuid4().hex, "jti": uuid.uuid4().hex,
            "iat": int(time.time()), "exp": int(time.time()) + 900, "phase": "intent",
            "caller": BUYER_URL, "check_id": "check", "plan_hash": "plan",
        }  # fmt: skip
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        critical = [name for name in _CRITICAL if name in claims]
        header = {"crit": critical, **dict.fromkeys(critical, True)} if critical else {}
        return self._sign(claims, {"typ": "adcp-gov+jws", **header}, key)

    def _sign(self, claims, header, key=None):
        key = key or self.key
        header = {"alg": "EdDSA", "kid": key["kid"], **header}
        parts = [urlsafe_b64encode(json.dumps(each).encode()) for each in (header, claims)]
        message, signer = b".".join(part.rstrip(b"=") for part in parts), jwt.PyJWK(key)
        signature = urlsafe_b64encode(signer.Algorithm.sign(message, signer.key))
        return (message + b"." + signature.rstrip(b"=")).decode()

    def _answer(self, received):
        if (path := urlsplit(received.url).path) in self.documents:
            found = self.documents[path]
            return found if isinstance(found, int) else _json(found)
        if received.url.endswith("/jwks.json"):
            return _json({"keys": [public_jwk(self.key, "governance-signing")]})
        if received.url.endswith("/governance-revocations.json"):
            if self.revocations is None:
                return 404
            listed = {"issuer": self.origin, "updated": moment(0), "next_update": moment(900)}
            signed = self._sign(listed | self.revocations, {"typ": "adcp-gov-revocation+jws"})
            header, payload, signature = signed.split(".")
            signatures = [{"protected": header, "signature": signature}]
            return _json({"payload": payload, "signatures": signatures})
        is_known = received.headers.get("authorization") == f"Bearer {CREDENTIALS}"
        if self.needs_credentials and not is_known:
            return 401
        message = received.json
        if "id" not in message:
            return 202
        if message["method"] == "initialize":
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            return _json({"jsonrpc": "2.0", "id": message["id"], "result": result})
        tool, arguments = message["params"]["name"], message["params"]["arguments"]
        release = arguments.get("adcp_version", "3.0")
        assert schemas.contracts(tool)[release].request.is_valid(arguments), arguments
        if tool == "get_creative_features":
            reply = self.features
        elif tool == "check_governance":
            reply = self._check(arguments)
        else:
            reply = self._list(tool, arguments)
        if isinstance(reply, int):
            return reply
        result = {"content": [], "structuredContent": reply, "isError": "adcp_error" in reply}
        event = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        return 200, {"Content-Type": "text/event-stream"}, f"data: {event}\n\n".encode()

    def _check(self, request):
        self.checks.append(request)
        self.on_check()
        if self.verdict == "silent":
            self._stopping.wait()
            return 503
        if isinstance(self.verdict, int):
            return self.verdict
        name = "verdict" if "adcp_version" in request else "status"
        reply = {name: self.verdict, "check_id": "check", "explanation": "As the plan says"}
        if self.verdict == "denied":
            finding = {"category_id": "budget", "severity": "critical", "explanation": "Too much"}
            return reply | {"findings": [finding]}
        if self.verdict == "conditions":
            condition = {"field": "planned_delivery.total_budget", "reason": "Halve it"}
            return reply | {"conditions": [condition], "expires_at": moment(900)}
        payload = request["governance_context"].split(".")[1]
        claims = {
            "sub": json.loads(jwt.utils.base64url_decode(payload))["sub"],
            "phase": request["phase"],
            "caller": request["caller"],
            "exp": int(time.time()) + 7 * 86_400,
            "media_buy_id": request["planned_delivery"].get("media_buy_id"),
            "authorized_commitment": request.get("execution_commitment"),
        }
        token = self.token(**claims | self.approval_claims)
        return reply | {"governance_context": token, "expires_at": moment(900)}

    def _list(self, tool, request):
        self.list_calls.append(request)
        if request["list_id"] not in self.lists:
            return {"adcp_error": {"code": "REFERENCE_NOT_FOUND", "message": "No such list"}}
        entries, seconds = self.lists[request["list_id"]]
        start = int(request["pagination"].get("cursor", 0))
        end = start + request["pagination"]["max_results"]
        more = {"has_more": True, "cursor": str(end)} if entries[end:] else {"has_more": False}
        return {
            "list": {"list_id": request["list_id"], "name": "A list"},
            "identifiers" if tool == "get_property_list" else "collections": entries[start:end],
            "pagination": more,
            "cache_valid_until": moment(seconds),
        }


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()
