"""What every contender's tools do. peers/handlers.mjs is the same in JavaScript.

Each call builds its reply afresh. A brief such as "100 plain" says how many products to return,
and of which shape. They are complete for AdCP 3.2, so that no contender has anything to add.
"""

import uuid


def plain_product(number):
    return {
        "product_id": f"product_{number}",
        "name": f"Pre-roll {number}",
        "description": "Video before every story, on desktop and mobile",
        "publisher_properties": [{"publisher_domain": "news.example", "selection_type": "all"}],
        "format_ids": [{"agent_url": "https://creative.example/", "id": "video_30s"}],
        "format_options": [
            {
                "format_kind": "video_hosted",
                "params": {"duration_ms_exact": 30000},
                "v1_format_ref": [{"agent_url": "https://creative.example/", "id": "video_30s"}],
            }
        ],
        "delivery_type": "non_guaranteed",
        "pricing_options": [_price("cpm", "USD", 12.5 + number)],
        "reporting_capabilities": {
            "available_reporting_frequencies": ["daily"],
            "expected_delay_minutes": 60,
            "timezone": "UTC",
            "supports_webhooks": False,
            "available_metrics": ["impressions", "spend"],
            "date_range_support": "date_range",
        },
    }


def rich_product(number):
    """Deep and wide, with text outside ASCII, escapes and nulls."""
    tree = None
    for depth in range(12):
        tree = {"depth": depth, "label": "地域", "parent": tree}
    segments = {f"segment_{n}": None if n % 3 else [n, "größe", True] for n in range(40)}
    return plain_product(number) | {
        "name": f"動画広告 {number} 🎬",
        "description": 'Vidéo "premium"\n\tفيديو قبل كل قصة \\ видео ' * 6,
        "pricing_options": [_price(f"cpm_{n}", "EUR", n + 0.25) for n in range(8)],
        "ext": {"acme": {"tree": tree, "segments": segments}},
    }


def _price(name, currency, amount):
    return {
        "pricing_option_id": name,
        "pricing_model": "cpm",
        "currency": currency,
        "fixed_price": amount,
    }


def reports_progress(request):
    return request["brief"].endswith("with progress")


def get_products(request):
    count, shape = request["brief"].split()[:2]
    product = rich_product if shape == "rich" else plain_product
    return {"products": [product(n) for n in range(int(count))], "cache_scope": "public"}


def create_media_buy(request):
    return {
        "media_buy_id": f"mb_{uuid.uuid4()}",
        "media_buy_status": "pending_creatives",
        "confirmed_at": "2030-01-01T00:00:00Z",
        "revision": 1,
        "packages": [
            {"package_id": f"package_{n}", "budget": package["budget"]}
            for n, package in enumerate(request["packages"])
        ],
    }


def sync_creatives(request):
    ids = [creative["creative_id"] for creative in request["creatives"]]
    return {"creatives": [{"creative_id": id, "action": "created"} for id in ids]}


TOOLS = {tool.__name__: tool for tool in (get_products, create_media_buy, sync_creatives)}


def answer(tool, request):
    """With the envelope, for a server that knows no AdCP."""
    reply = TOOLS[tool](request)
    reply["status"] = "completed"
    if "context" in request:
        reply["context"] = request["context"]
    return reply
