"""Finds, fetches and keeps an OAuth issuer's public keys."""

import asyncio
import logging
from contextlib import suppress
from itertools import product
from math import inf
from time import monotonic
from typing import NamedTuple, get_args
from urllib.parse import urlsplit

import httpx2
import jwt

from adcp_http import json
from adcp_http.concurrency import SingleFlight
from adcp_http.exchange import Refusal
from adcp_http.middleware.hosts import check_secure_url
from adcp_http.middleware.options import Algorithm

log = logging.getLogger(__name__)

KEEP_SECONDS = 300.0
PAUSE_SECONDS = 1.0
"""Between fetches, so that made-up key ids cannot flood the issuer."""
FETCH_SECONDS = 5.0
LARGEST_DOCUMENT = 1024 * 1024

_KEY_TYPES = {"RS": "RSA", "PS": "RSA", "ES": "EC", "Ed": "OKP"}


class KeySet(NamedTuple):
    keys: list[jwt.PyJWK]
    """Each published key, once for every algorithm that it can be used with."""

    def matching(self, algorithm: str, key_id: str | None) -> list[jwt.PyJWK]:
        named = (key for key in self.keys if key_id in (None, key.key_id))
        return [key for key in named if key.algorithm_name == algorithm]

    def names(self, key_id: str | None) -> bool:
        return key_id is not None and any(key.key_id == key_id for key in self.keys)


class IssuerKeys:
    def __init__(self, issuer: str, jwks_url: str | None) -> None:
        self._issuer = issuer
        self._jwks_url = jwks_url
        self._keys: KeySet | None = None
        self._fetched_at = self._tried_at = -inf
        self._fetch = SingleFlight(self._try_to_fetch)

    def fresh(self) -> KeySet | None:
        return self._keys if monotonic() - self._fetched_at < KEEP_SECONDS else None

    async def refresh(self) -> KeySet:
        keys = await self._fetch.run()
        if keys is None:
            message = "The token cannot be checked now: its issuer's keys are out of reach"
            raise Refusal(503, "unavailable", message, retry_after=5)
        return keys

    async def close(self) -> None:
        if self._fetch.running:
            await self._fetch.run()

    async def _try_to_fetch(self) -> KeySet | None:
        # Waiting, where refusing would be quicker, spares a token signed by a brand-new key.
        await asyncio.sleep(max(0, self._tried_at + PAUSE_SECONDS - monotonic()))
        try:
            # Building a client loads the system's certificates, which blocks.
            client = await asyncio.to_thread(httpx2.AsyncClient, timeout=FETCH_SECONDS)
            async with asyncio.timeout(FETCH_SECONDS), client:
                url = self._jwks_url or await self._discover(client)
                self._keys = _load(await _get(client, url))
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, RecursionError) as error:
            log.error("Cannot get the keys of %s (MCP_AUTH_JWT_ISSUER): %r", self._issuer, error)
            return None
        finally:
            self._tried_at = monotonic()
        self._fetched_at = self._tried_at
        return self._keys

    async def _discover(self, client: httpx2.AsyncClient) -> str:
        scheme, authority, path, *_ = urlsplit(self._issuer.rstrip("/"))
        for url in (
            f"{scheme}://{authority}/.well-known/oauth-authorization-server{path}",
            f"{scheme}://{authority}{path}/.well-known/openid-configuration",
        ):
            try:
                metadata = await _get(client, url)
            except ValueError:
                continue
            if metadata.get("issuer") != self._issuer:
                raise ValueError(f"{url} names the issuer {metadata.get('issuer')!r}")
            if isinstance(jwks_url := metadata.get("jwks_uri"), str):
                return check_secure_url(jwks_url)
        raise ValueError("it publishes no metadata with a jwks_uri: set MCP_AUTH_JWT_JWKS_URL")


async def _get(client: httpx2.AsyncClient, url: str) -> json.Json:
    body = bytearray()
    async with client.stream("GET", url, headers={"accept": "application/json"}) as response:
        if response.status_code != 200:
            raise ValueError(f"{url} answered {response.status_code}")
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > LARGEST_DOCUMENT:
                raise ValueError(f"{url} is over {LARGEST_DOCUMENT:,} bytes")
    document = json.decode(body)
    if not isinstance(document, dict):
        raise ValueError(f"{url} is not a JSON object")
    return document


def _load(document: json.Json) -> KeySet:
    """Passes over keys for other uses, and kinds that we do not know."""
    keys = []
    for published, algorithm in product(json.as_objects(document.get("keys")), get_args(Algorithm)):
        wanted = {"use": "sig", "alg": algorithm, "kty": _KEY_TYPES[algorithm[:2]]}
        if all(published.get(name, value) == value for name, value in wanted.items()):
            with suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):
                keys.append(jwt.PyJWK(published, algorithm))
    if not keys:
        raise ValueError("its JWKS holds no public signing key")
    return KeySet(keys)
