"""The publisher's side of delivery: recording what has run."""

from adcp_http import Json
from adcp_http.seller import clock
from adcp_http.seller.agent import Seller
from adcp_http.seller.delivery import figures
from adcp_http.seller.delivery.figures import Figures, rows_of, total
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.orders import owned


async def record_delivery(seller: Seller, package_id: str, date: str, metrics: Json) -> Json:
    """Sets what a package delivered on one day. Spend follows from a fixed price if not given."""
    principal, buy = await owned(seller, package_id.partition(".")[0])
    package = buy.package(package_id, "package_id")
    last = min(buy.end_time, clock.now())[:10]
    if not buy.start_time[:10] <= date <= last:
        raise ValueError(f"The buy has not run on {date}: it starts {buy.start_time}, until {last}")
    row = {"package_id": package_id, "date": date, **metrics}
    if row.setdefault("spend", figures.spend_at_fixed_price(package, row)) is None:
        raise ValueError("The price and these figures do not give the spend: state it")
    turn = seller.turn(principal, media_buy_id=buy.media_buy_id)
    async with turn, seller.transaction() as work:
        store = work.store_for(principal)
        await store.hold(buys.BUYS, buy.media_buy_id)
        await figures.record(store, buy, Figures.from_json(row))
        spent = total(rows_of(package, await figures.recorded(store, buy)))["spend"]
        if spent > package.budget and "spend" not in metrics:
            raise ValueError(
                f"These figures would bring the spend to {spent:,.2f}, over the budget of "
                f"{package.budget:,.2f}: check them, or state the spend"
            )
    return row
