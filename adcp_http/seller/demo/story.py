"""Who buys what, and when. A day is counted from today, so -7 is a week ago."""

from dataclasses import dataclass
from html import escape
from typing import Literal

from adcp_http import Json

FIRST_DAY = -64
"""Early enough for two months to have been billed, whichever day today is."""

BUYERS: dict[str, Json] = {
    "northstar": {
        "billing_name": "Northstar Media LLC",
        "billing_address": "200 Hudson Street\nNew York, NY 10013",
        "credit_limits": {"USD": 120_000},
        "rates": {"run_of_site": {"cpm": "4.10"}},
    },
    "brightwave": {
        "billing_name": "Brightwave Agency Inc.",
        "billing_address": "48 Canal Street\nBoston, MA 02114",
        "credit_limits": {"USD": 90_000},
        "payment_terms": "net_15",
    },
    "kestrel": {
        "billing_name": "Kestrel Trading Desk",
        "billing_address": "910 Lake Avenue\nChicago, IL 60601",
        "trusts_creatives": True,
    },
}
NOT_YET_INVOICED, SLOW_TO_PAY = "kestrel", "brightwave"

Fate = Literal["runs", "waits", "rejected", "paused", "canceled", "extended", "unreviewed"]


@dataclass(frozen=True)
class Campaign:
    buyer: str
    advertiser: str
    slogan: str
    product_id: str
    budget: int
    ordered: int
    start: int
    end: int
    fate: Fate = "runs"
    pace: float = 0.99
    """The share of its budget that it delivers."""

    @property
    def domain(self) -> str:
        return domain_of(self.advertiser)

    def creative(self, agent_url: str) -> Json:
        """A banner is markup, so that its preview loads nothing."""
        format = "rich_300x250"
        assets: Json = {"markup": {"asset_type": "html", "content": self._banner}}
        if played := {"preroll": "video", "podcast": "audio"}.get(self.product_id):
            size = {"width": 1920, "height": 1080} if played == "video" else {}
            file: Json = {"asset_type": played, "url": f"https://{self.domain}/spot.mp4"}
            format, assets = f"{played}_30s", {played: file | size | {"duration_ms": 30_000}}
        return {
            "creative_id": self.slogan.lower().replace(" ", "_"),
            "name": f"{self.advertiser}: {self.slogan}",
            "format_id": {"agent_url": agent_url, "id": format},
            "assets": assets,
        }

    @property
    def _banner(self) -> str:
        hue = sum(self.advertiser.encode()) % 360
        return (
            '<div style="box-sizing:border-box;width:300px;height:250px;padding:28px;color:#fff;'
            f'font-family:sans-serif;background:linear-gradient(hsl({hue} 60% 38%),#14182b)">'
            f"<b>{escape(self.advertiser)}</b><h1>{escape(self.slogan)}</h1></div>"
        )


PROPOSALS = (
    ("kestrel", "Tidewater Coffee", "Podcasts and video for our spring blend, $12,000", None),
    ("brightwave", "Juniper Air", "Sports fans who travel, for $8,000", "Over our CPM target"),
)
"""Each one's buyer, advertiser and brief, and why it was declined, if it is not still held."""


def domain_of(advertiser: str) -> str:
    return f"{advertiser.lower().replace(' ', '')}.example"


CAMPAIGNS = [Campaign(*row) for row in (
    ("northstar", "Alder Bank", "Save for what matters", "run_of_site", 18_000, -64, -63, 20),
    ("brightwave", "Juniper Air", "Fly somewhere warm", "preroll", 24_000, -64, -63, 12),
    ("kestrel", "Tidewater Coffee", "Wake up by the sea", "podcast", 9_000, -64, -63, 30),
    ("northstar", "Summit Outdoors", "Made for the climb", "sports", 9_600, -44, -40, -12),
    ("brightwave", "Lumen Motors", "The quiet drive", "takeover", 7_200, -26, -20, -17),
    ("kestrel", "Quill Books", "Read something new", "run_of_site", 3_500, -25, -24, 10,
     "canceled"),
    ("northstar", "Fernway Grocers", "Fresh by noon", "sports", 14_400, -21, -18, 18,
     "extended", 0.68),
    ("brightwave", "Orchard Health", "Care close to home", "run_of_site", 6_000, -15, -14, 24,
     "paused"),
    ("kestrel", "Lucky Seven", "Bet on tonight", "sports", 5_000, -9, 2, 16, "rejected"),
    ("northstar", "Alder Bank", "A mortgage in minutes", "takeover", 4_800, -5, 4, 6),
    ("brightwave", "Pinecrest Hotels", "Stay one more night", "run_of_site", 4_200, -1, 2, 30,
     "unreviewed"),
    ("northstar", "Summit Outdoors", "The winter sale", "sports", 7_200, -1, 6, 27, "waits"),
    ("brightwave", "Lumen Motors", "Meet the new Arc", "takeover", 9_600, 0, 10, 14, "waits"),
)]  # fmt: skip
