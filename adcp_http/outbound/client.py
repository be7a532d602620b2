"""The HTTP client for webhooks and key fetches: checked, pinned and bounded."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from copy import copy
from functools import cached_property, partial
from ipaddress import ip_address
from typing import NamedTuple, Self

import httpx2

from adcp_http.outbound.guard import (
    Address,
    Blocked,
    Unreachable,
    is_loopback,
    known_addresses,
    require_public,
    vet,
)
from adcp_http.outbound.options import OutboundOptions
from adcp_http.outbound.urls import Url

log = logging.getLogger(__name__)

Resolver = Callable[[str], Awaitable[list[str]]]

# The loop has only a few threads for look-ups, which one buyer's slow name server could fill.
_LOOK_UPS = ThreadPoolExecutor(256, "look-up")


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


async def system_resolver(name: str) -> list[str]:
    look_up = partial(socket.getaddrinfo, name, None, type=socket.SOCK_STREAM)
    found = await asyncio.get_running_loop().run_in_executor(_LOOK_UPS, look_up)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class OutboundClient:
    """Raises `Blocked` or `Unreachable`. Redirects, cookies and proxy variables play no part."""

    def __init__(
        self,
        options: OutboundOptions,
        *,
        resolve: Resolver = system_resolver,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        self._options = options
        self._resolve = resolve
        self._transport = transport
        self._kept: dict[str, httpx2.AsyncBaseTransport] | None = None

    @asynccontextmanager
    async def keeping_connections(self) -> AsyncIterator[Self]:
        """A client whose requests to one host and address share a connection, until this ends."""
        client = copy(self)
        client._tls = self._tls
        client._kept = kept = dict[str, httpx2.AsyncBaseTransport]()
        try:
            yield client
        finally:
            for transport in kept.values():
                await transport.aclose()

    async def get(self, url: str) -> bytes:
        reply = await self._request("GET", url, {"Accept": "application/json"}, b"", read=True)
        if reply.status != 200:
            raise Unreachable(f"HTTP {reply.status}")
        return reply.body

    async def post(
        self, url: str, headers: Mapping[str, str], body: bytes, *, read: bool = False
    ) -> Reply:
        """Without `read`, the reply's body is left unread."""
        return await self._request("POST", url, headers, body, read)

    async def delete(self, url: str, headers: Mapping[str, str]) -> None:
        await self._request("DELETE", url, headers, b"", read=False)

    async def _request(
        self, method: str, text: str, headers: Mapping[str, str], body: bytes, read: bool
    ) -> Reply:
        url = vet(text, loopback_only=self._options.outbound_loopback_only)
        seconds = self._options.outbound_timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                *others, last = await self._addresses(url)
                for address in others:
                    try:
                        request = _pinned(method, url, address, headers, body, seconds / 3)
                        return await self._send(request, read)
                    except (httpx2.ConnectError, httpx2.ConnectTimeout):
                        continue
                return await self._send(_pinned(method, url, last, headers, body, None), read)
        except TimeoutError:
            raise Unreachable(f"no answer within {seconds:g} s") from None
        except (httpx2.ConnectError, OSError) as error:
            raise Unreachable(f"cannot connect: {error}") from None
        except httpx2.TransportError as error:
            # Its text can quote a header.
            raise Unreachable(f"the exchange broke off ({type(error).__name__})") from None

    async def _addresses(self, url: Url) -> list[Address]:
        if self._options.outbound_loopback_only and not is_loopback(url):
            log.warning("Dropped a request to %s: MCP_OUTBOUND_LOOPBACK_ONLY is on", url.origin)
            raise Blocked("it is not on loopback, and MCP_OUTBOUND_LOOPBACK_ONLY is on")
        if known := known_addresses(url):
            return known
        addresses = [ip_address(found) for found in await self._resolve(url.host)]
        if not addresses:
            raise Unreachable("its host has no address")
        require_public(addresses)
        return addresses

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx2.create_ssl_context()

    async def _send(self, request: httpx2.Request, read: bool) -> Reply:
        # A pool knows a connection by its address alone. One that hosts shared would lend one's
        # verified connection to another name at that address.
        kept, host = {} if self._kept is None else self._kept, request.headers["Host"]
        if host not in kept:
            kept[host] = self._transport or httpx2.AsyncHTTPTransport(verify=self._tls)
        async with kept[host] if self._kept is None else nullcontext(kept[host]) as transport:
            response = await transport.handle_async_request(request)
            try:
                body = await self._read(response) if read else b""
            finally:
                await response.aclose()
        return Reply(response.status_code, response.headers, body)

    async def _read(self, response: httpx2.Response) -> bytes:
        limit = self._options.outbound_max_bytes
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > limit:
                raise Unreachable(f"the reply is over {limit} bytes (MCP_OUTBOUND_MAX_BYTES)")
        return bytes(body)


def _pinned(
    method: str,
    url: Url,
    address: Address,
    headers: Mapping[str, str],
    body: bytes,
    connect_seconds: float | None,
) -> httpx2.Request:
    """A request that connects to `address`, and still names and verifies the URL's host."""
    fixed = {"Host": url.authority, "User-Agent": "adcp-http", "Accept-Encoding": "identity"}
    return httpx2.Request(
        method,
        httpx2.URL(scheme=url.scheme, host=str(address), port=url.port),
        headers={**headers, **fixed},
        content=body or None,
        extensions={
            "target": url.target.encode(),
            "sni_hostname": url.host.strip("[]"),
            "timeout": {"connect": connect_seconds},
        },
    )
