"""An OAuth issuer on loopback: metadata, keys, registration and the code flow with PKCE."""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

METADATA = "/.well-known/oauth-authorization-server"


class Issuer:
    """`with Issuer() as issuer:` is at `issuer.url`, and `issuer.token(aud=…)` mints a JWT."""

    def __init__(self, metadata_path=METADATA):
        self.metadata_path = metadata_path
        self.down = False
        self.keys = {}
        self.requests = []
        self._grants = {}
        self.add_key()

    def add_key(self, key=None, algorithm="ES256"):
        """Publishes another key, which signs from now on."""
        self.key_id = secrets.token_hex(4)
        self.keys[self.key_id] = (key or ec.generate_private_key(ec.SECP256R1()), algorithm)
        return self.key_id

    def claims(self, **claims):
        """A claim given as None is left out."""
        usual = {"iss": self.url, "sub": "buyer-1", "exp": int(time.time()) + 600}
        return {name: value for name, value in (usual | claims).items() if value is not None}

    def token(self, **claims):
        key, algorithm = self.keys[self.key_id]
        return jwt.encode(self.claims(**claims), key, algorithm, {"kid": self.key_id})

    def _answer(self, path, query, body):
        self.requests.append(path)
        if self.down:
            return 503, {}, {}
        if path == self.metadata_path:
            return 200, self._metadata(), {}
        if path == "/keys":
            return 200, {"keys": [self._published(key_id) for key_id in self.keys]}, {}
        if path == "/register":
            return 201, json.loads(body) | {"client_id": "shared-client"}, {}
        if path == "/authorize":
            code = secrets.token_hex(8)
            self._grants[code] = query
            back = urlencode({"code": code, "state": query["state"]})
            return 302, {}, {"Location": f"{query['redirect_uri']}?{back}"}
        if path == "/token":
            return self._redeem(dict(parse_qsl(body.decode())))
        return 404, {}, {}

    def _metadata(self):
        return {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/keys",
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "registration_endpoint": f"{self.url}/register",
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
        }

    def _published(self, key_id):
        key, algorithm = self.keys[key_id]
        public = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
        return public | {"kid": key_id}

    def _redeem(self, form):
        grant = self._grants.pop(form["code"])
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        if base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != grant["code_challenge"]:
            return 400, {"error": "invalid_grant"}, {}
        token = self.token(aud=form["resource"], scope=grant.get("scope"))
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": 600}, {}

    def __enter__(self):
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                status, document, headers = answer(url.path, dict(parse_qsl(url.query)), body)
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(document).encode())

            def do_POST(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
