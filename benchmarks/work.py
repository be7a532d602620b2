"""What is asked of a contender, and what a right answer is."""

from dataclasses import dataclass, field, replace

from benchmarks import handlers
from tests.seller.buyer import banner
from tests.support.samples import ACCOUNT, buy_request, products_request

SERIAL = 7770007770007770
"""Wherever this stands in a request, each one sent has a new number of the same length."""

RELEASE = {"adcp_version": "3.2"}
"""Left unsaid, `adcp` would serve 3.0, which takes it nearly twice as long."""


class Wrong(Exception):
    """A contender gave a wrong answer, or none."""


@dataclass(frozen=True)
class Work:
    tool: str
    arguments: dict
    mark: str
    """Text that only a right reply has. Looked for in every reply of a run."""
    expected: dict = field(default_factory=dict)
    """What the first reply must contain."""
    refused: bool = False
    replayed: bool = False
    progress: bool = False

    def check(self, content):
        if difference := _difference(self.expected, content, "reply"):
            raise Wrong(f"{difference}: {str(content)[:600]}")


def _difference(expected, got, path):
    """A contender may add fields, but may not lose or change any."""
    if isinstance(expected, dict) and isinstance(got, dict):
        if lost := expected.keys() - got.keys():
            return f"{path} lacks {min(lost)}"
        members = ((expected[name], got[name], f"{path}.{name}") for name in expected)
    elif isinstance(expected, list) and isinstance(got, list) and len(expected) == len(got):
        members = ((item, got[n], f"{path}[{n}]") for n, item in enumerate(expected))
    else:
        return None if expected == got else f"{path} differs"
    return next(filter(None, (_difference(*member) for member in members)), None)


def _call(tool, arguments, mark, **flags):
    arguments |= RELEASE
    expected = handlers.answer(tool, arguments)
    del expected["status"]  # Not every SDK adds it.
    expected.pop("media_buy_id", None)
    return Work(tool, arguments, mark, expected, **flags)


def products(count, shape="plain", *, progress=False, **more):
    brief = f"{count} {shape}{' with progress' * progress}"
    request = products_request(brief=brief, **more)
    return _call("get_products", request, f'"product_{count - 1}"', progress=progress)


def large_context(entries):
    step = {"agent": "planner", "note": "Spring flight, for a café"}
    return products(3, context={"trail": [step | {"step": n} for n in range(entries)]})


def booking(*, replayed=False):
    request = buy_request("the-same-key-every-time" if replayed else f"booking-{SERIAL}")
    return _call("create_media_buy", request, '"package_0"', replayed=replayed)


def creatives(count, *, new=False):
    """With `new`, each request has ids of its own, so only its mark is known beforehand."""
    items = [_creative(f"{SERIAL}_{n}" if new else n) for n in range(count)]
    request = {"idempotency_key": f"creatives-{SERIAL}", "account": ACCOUNT, "creatives": items}
    asked = _call("sync_creatives", request, f'_{count - 1}"')
    return replace(asked, expected={}) if new else asked


def _creative(number):
    image = {"url": f"https://cdn.example/{number}.png", "width": 300, "height": 250}
    return {
        "creative_id": f"creative_{number}",
        "name": f"Spring sale {number}",
        "format_kind": "image",
        "assets": {
            "image": {"asset_type": "image", **image},
            "headline": {"asset_type": "text", "content": "Everything must go. " * 40},
            "click_url": {"asset_type": "url", "url": f"https://buyer.example/sale?c={number}"},
        },
    }


def invalid():
    request = products_request(brief="3 plain", filters={"countries": ["nowhere"]}, **RELEASE)
    return Work("get_products", request, "VALIDATION_ERROR", refused=True)


def sellers_work(release="3.2"):
    """By tool, for the reference seller with its example catalogue."""
    package = {"product_id": "display_run_of_site", "pricing_option_id": "cpm", "budget": 1000}
    banners = [banner(f"banner_{n}") for n in range(50)]
    syncing = {"idempotency_key": f"creatives-{SERIAL}", "account": ACCOUNT, "creatives": banners}
    waiting = {"account": ACCOUNT, "status_filter": "pending_creatives"}
    return {
        tool: Work(tool, request | {"adcp_version": release}, mark)
        for tool, request, mark in (
            ("get_products", products_request(), '"video_preroll"'),
            ("create_media_buy", buy_request(f"booking-{SERIAL}", packages=[package]), '"mb_'),
            ("get_media_buys", waiting, '"mb_'),
            ("sync_creatives", syncing, '"banner_49"'),
            ("list_creatives", {"account": ACCOUNT}, '"returned":50'),
        )
    }


INITIALIZE = Work("initialize", {}, '"serverInfo"', {"serverInfo": {}, "capabilities": {}})
