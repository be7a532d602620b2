"""The reference seller: a publisher's sales agent that runs from a catalogue file."""

from typing import TYPE_CHECKING

from adcp_http.seller.agent import Seller as Seller
from adcp_http.seller.agent import SellerOptions as SellerOptions
from adcp_http.seller.delivery.figures import AdServer as AdServer

if TYPE_CHECKING:
    server: Seller


def __getattr__(name: str) -> Seller:
    """`server` is built on first use, so that importing this package reads no file."""
    if name != "server":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    built = globals()["server"] = Seller()
    return built
