"""IP addresses as headers write them, and the list of proxies to believe."""

import re
import socket
from concurrent.futures import Future
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from threading import Thread
from typing import NamedTuple

from adcp_http.settings import ConfigError, ascii_host

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

KEYWORDS = {
    "loopback": ("127.0.0.0/8", "::1/128"),
    "linklocal": ("169.254.0.0/16", "fe80::/10"),
    "uniquelocal": ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),
}
CHOICES = "a hop count, or a list of loopback, linklocal, uniquelocal, IPs, CIDRs and host names"
LOOKUP_SECONDS = 5
LONGEST_ADDRESS = 80

_WITH_PORT = re.compile(r"\[(.+)\](?::[0-9]{1,5})?|([^:]+):[0-9]{1,5}")
_HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}\.?")


def parse_address(text: str) -> Address | None:
    """Drops any zone, and reads an IPv4-mapped address as IPv4."""
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return address.ipv4_mapped or address if isinstance(address, IPv6Address) else address


class TrustSetting(NamedTuple):
    hops: int = 0
    networks: tuple[Network, ...] = ()
    host_names: tuple[str, ...] = ()


def parse_trust(text: str) -> TrustSetting:
    """Reads `trust_proxy`. Raises ValueError."""
    entries = [ascii_host(entry.strip()).lower() for entry in text.split(",") if entry.strip()]
    if len(entries) == 1 and re.fullmatch("[1-9][0-9]{0,2}", entries[0]):
        return TrustSetting(hops=int(entries[0]))
    if "true" in entries or "*" in entries:
        raise ValueError(f"trusting everyone lets a client choose its address; write {CHOICES}")
    names = [entry for entry in entries if entry not in KEYWORDS and _HOST_NAME.fullmatch(entry)]
    ranges = [
        written
        for entry in entries
        if entry not in names
        for written in KEYWORDS.get(entry, [entry])
    ]
    return TrustSetting(0, tuple(map(_network, ranges)), tuple(names))


def _network(text: str) -> Network:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is no address or range; write {CHOICES}") from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        network = IPv4Network((mapped, network.prefixlen - 96))
    if network.prefixlen == 0:
        raise ValueError(f"{text} trusts everyone, which lets a client choose its address")
    return network


def _resolve(name: str) -> list[Network]:
    answer: Future[list[Network]] = Future()

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            answer.set_result([_network(str(entry[4][0]).partition("%")[0]) for entry in found])
        except (OSError, ValueError) as error:
            answer.set_exception(error)

    # getaddrinfo has no time limit, and a pool's thread would hold up the exit.
    Thread(target=look_up, daemon=True).start()
    try:
        return answer.result(LOOKUP_SECONDS)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot resolve {name} in trust_proxy (MCP_TRUST_PROXY): "
            f"{str(error) or 'no answer'}; write {CHOICES}"
        ) from None


class Hop(NamedTuple):
    ip: str | None
    """The bare address; None for text that is no address."""
    listed: bool


class Trust:
    """Express's `trust proxy`, compiled once."""

    def __init__(self, setting: str | None) -> None:
        self._hops, networks, names = parse_trust(setting or "")
        self._networks = [*networks, *(found for name in names for found in _resolve(name))]
        self.hop = lru_cache(4096)(self._read_hop)

    def _read_hop(self, text: str) -> Hop:
        if address := parse_address(text):
            return Hop(str(address), any(address in network for network in self._networks))
        written = _WITH_PORT.fullmatch(text)
        address = parse_address(written[1] or written[2]) if written else None
        return Hop(str(address) if address else None, False)

    def believes(self, peer: str) -> bool:
        return self._hops > 0 or self.hop(peer).listed

    def client(self, peer: str, forwarded_for: str) -> str:
        """Walks back from a believed peer to the first address that is not a proxy's."""
        client, steps = peer, 0
        for written in reversed(forwarded_for.split(",")):
            if not (entry := written.strip(" \t")):
                continue
            ip, listed = self.hop(entry) if len(entry) <= LONGEST_ADDRESS else (None, False)
            client = ip or client
            steps += 1
            if not listed and steps >= self._hops:
                break
        return client
