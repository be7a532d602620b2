"""Commands for recording delivery."""

from argparse import Namespace

from adcp_http import Json
from adcp_http.seller import clock
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands.arguments import AddParser, amount, count, day
from adcp_http.seller.delivery import recording

_FIGURES = ("impressions", "clicks", "completed_views", "spend")


def add_commands(add: AddParser) -> None:
    record = add("record-delivery", help="set what a package delivered on one day")
    record.add_argument("package_id")
    record.add_argument("--date", type=day, help="YYYY-MM-DD, in UTC; today if left out")
    record.add_argument("--impressions", type=count, required=True)
    record.add_argument("--clicks", type=count)
    record.add_argument("--completed-views", type=count)
    record.add_argument("--spend", type=amount, help="needed unless the price is fixed")
    record.add_argument("--final", action="store_true", help="the package's figures can be billed")
    record.set_defaults(run=_record)


async def _record(seller: Seller, given: Namespace) -> list[Json]:
    figures = {name: n for name in _FIGURES if (n := getattr(given, name)) is not None}
    if given.final:
        figures["finalized_at"] = clock.now()
    on = given.date or clock.now()[:10]
    return [await recording.record_delivery(seller, given.package_id, on, figures)]
