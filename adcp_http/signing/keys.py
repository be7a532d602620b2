"""Ed25519 and P-256 keys as JWKs. PyJWT does the cryptography, and is imported on first need."""

import re
import secrets
from typing import Any

from adcp_http import json
from adcp_http.json import Json

# A JWK's `alg`, `kty` and `crv`, by the name that RFC 9421 gives the algorithm.
ALGORITHMS = {
    "ed25519": ("EdDSA", "OKP", "Ed25519"),
    "ecdsa-p256-sha256": ("ES256", "EC", "P-256"),
}
_KID = re.compile(r"[ -~]{1,256}")


class Key:
    """A loaded JWK. Raises ValueError, without quoting the key, for one that cannot be used."""

    def __init__(self, jwk: Json) -> None:
        import jwt

        self.jwk = jwk
        self.algorithm = _algorithm_of(jwk)
        kid = jwk.get("kid")
        if not (isinstance(kid, str) and _KID.fullmatch(kid)):
            raise ValueError("the key needs a kid of 1 to 256 printable ASCII characters")
        self.id = kid
        try:
            loaded = jwt.PyJWK(jwk, ALGORITHMS[self.algorithm][0])
        except (jwt.PyJWTError, ValueError, TypeError):
            raise ValueError("the key's x, y or d is missing or damaged") from None
        self._scheme, self._material = loaded.Algorithm, loaded.key

    def sign(self, message: bytes) -> bytes:
        if "d" not in self.jwk:
            raise ValueError("this is a public key: signing needs the private one")
        return self._scheme.sign(message, self._material)

    def verifies(self, message: bytes, signature: bytes) -> bool:
        return self._scheme.verify(message, self._material, signature)


def _algorithm_of(jwk: Json) -> str:
    for name, (alg, kty, crv) in ALGORITHMS.items():
        if (jwk.get("alg", alg), jwk.get("kty"), jwk.get("crv")) == (alg, kty, crv):
            return name
    raise ValueError("the key's alg, kty and crv are not those of Ed25519 or ES256")


def may_verify(jwk: Json) -> bool:
    """Whether it is published for checking signatures."""
    uses = jwk.get("key_ops")
    return jwk.get("use") == "sig" and isinstance(uses, list) and "verify" in uses


def generate_key(kid: str | None = None, algorithm: str = "ed25519") -> Json:
    """A new private JWK."""
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519

    kid = kid or secrets.token_hex(8)
    if algorithm == "ed25519":
        return _as_jwk(ed25519.Ed25519PrivateKey.generate(), kid)
    if algorithm == "ecdsa-p256-sha256":
        return _as_jwk(ec.generate_private_key(ec.SECP256R1()), kid)
    raise ValueError(f"the algorithm must be {' or '.join(ALGORITHMS)}")


def public_jwk(jwk: Json, adcp_use: str = "request-signing") -> Json:
    """The half of a key that is published, with the members that AdCP asks for."""
    return {name: jwk[name] for name in ("kid", "kty", "crv", "x", "y") if name in jwk} | {
        "alg": ALGORITHMS[_algorithm_of(jwk)][0],
        "use": "sig",
        "key_ops": ["verify"],
        "adcp_use": adcp_use,
    }


def read_private_key(text: str, kid: str | None = None) -> Key:
    """Reads a private JWK, or a PEM key, which needs `kid`."""
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        if "-----BEGIN" in text:
            jwk = _as_jwk(load_pem_private_key(text.encode(), None), kid)
        else:
            jwk = json.decode(text) | ({"kid": kid} if kid else {})
    except (ValueError, TypeError):
        raise ValueError("it is not a JWK or an unencrypted Ed25519 or P-256 PEM key") from None
    if "d" not in jwk:
        raise ValueError("this is a public key: signing needs the private one")
    return Key(jwk)


def _as_jwk(private_key: Any, kid: str | None) -> Json:
    from jwt import InvalidKeyError
    from jwt.algorithms import ECAlgorithm, OKPAlgorithm

    family = ECAlgorithm if hasattr(private_key, "curve") else OKPAlgorithm
    try:
        return {
            "kid": kid,
            "adcp_use": "request-signing",
            **family.to_jwk(private_key, as_dict=True),
        }
    except InvalidKeyError:
        raise ValueError("not an Ed25519 or P-256 key") from None
