"""What a package bids in an auction: by `bid_price`, or from AdCP 3.2 by a `bidding` policy."""

from adcp_http import AdcpError, Json
from adcp_http.seller.media_buys.buys import Package

POLICIES = {"package": {"fixed": {"modes": ["automatic", "bid_amount", "max_bid"]}}}


def take(package: Package, asked: Json, field: str, release: str) -> None:
    """Either replaces the other. With no amount, the bid is the floor."""
    if "bidding" not in asked and "bid_price" not in asked:
        return
    policy, price = asked.get("bidding") or {}, package.terms.price
    if policy and "bid_price" in asked:
        message = "Send bidding or bid_price, and not both"
        raise AdcpError("AMBIGUOUS_BIDDING_POLICY", message, field=f"{field}.bid_price")
    if "fixed_price" in price:
        _check_fixed(price["fixed_price"], policy, f"{field}.bidding")
    else:
        floor = price.get("floor_price")
        bid = asked.get("bid_price", policy.get("bid_amount", policy.get("max_bid", floor)))
        if floor and bid < floor:
            message = f"The floor price is {floor:,.2f} {price['currency']}"
            name = "bidding" if policy else "bid_price"
            raise AdcpError("INVALID_REQUEST", message, field=f"{field}.{name}")
        package.bid_price = bid
    package.given.pop("bidding", None)
    if policy and release >= "3.2":  # No earlier schema has checked its shape.
        package.given["bidding"] = policy


def _check_fixed(price: float, policy: Json, field: str) -> None:
    """Buyers send a `bid_price` whatever the price, but a policy says what they will pay."""
    for name in policy.keys() & {"bid_amount", "max_bid"}:
        if policy[name] < price:
            message = f"The price is fixed at {price}, which is above {name}"
            raise AdcpError("INVALID_REQUEST", message, field=f"{field}.{name}")
