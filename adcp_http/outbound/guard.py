"""Decides where a request may go. Nothing here touches the network."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from adcp_http.outbound.urls import BadUrl, Url, parse_url

Address = IPv4Address | IPv6Address

MAX_URL_LENGTH = 8192
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")
_FOR_DEVELOPMENT = "(an agent in development can set MCP_OUTBOUND_LOOPBACK_ONLY=true)"


class Unreachable(Exception):
    """No usable answer came. A later try may do better."""


class Blocked(ValueError):
    """The URL may not be requested, so trying again is of no use."""


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not (address.is_multicast or address in _PROTOCOL_ASSIGNMENTS)
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    tunnelled = address.sixtofour or address.teredo
    return address in _GLOBAL_UNICAST and address.is_global and not tunnelled


def known_addresses(url: Url) -> list[Address]:
    """The host's addresses, where they need no look-up."""
    if url.host == "localhost" or url.host.endswith(".localhost"):
        return [ip_address("127.0.0.1"), ip_address("::1")]
    try:
        return [ip_address(url.host.strip("[]"))]
    except ValueError:
        return []


def is_loopback(url: Url) -> bool:
    return any(address.is_loopback for address in known_addresses(url))


def require_public(addresses: list[Address]) -> None:
    if not all(map(is_public, addresses)):
        raise Blocked(f"its host is not on the public internet {_FOR_DEVELOPMENT}")


def vet(text: str, *, loopback_only: bool) -> Url:
    """Applies the rules that need no look-up.

    With `loopback_only`, a public URL passes here and is dropped when its turn comes, so that a
    sandbox accepts the requests that production would.
    """
    if len(text) > MAX_URL_LENGTH:
        raise Blocked(f"it is longer than {MAX_URL_LENGTH} characters")
    try:
        url = parse_url(text.strip())
    except BadUrl as error:
        raise Blocked(str(error)) from None
    if url.has_userinfo:
        raise Blocked("it holds a user name or password")
    if loopback_only and is_loopback(url):
        return url
    require_public(known_addresses(url))
    if url.scheme != "https":
        raise Blocked("it does not start with https://")
    return url
