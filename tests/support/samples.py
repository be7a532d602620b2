"""Small valid AdCP messages."""

import uuid

ACCOUNT = {"brand": {"domain": "buyer.example"}, "operator": "agency.example"}


def product(product_id="video", price=12.5):
    return {
        "product_id": product_id,
        "name": "Pre-roll",
        "description": "Video before every story",
        "publisher_properties": [{"publisher_domain": "news.example", "selection_type": "all"}],
        "format_ids": [{"agent_url": "https://creative.example", "id": "video_30s"}],
        "delivery_type": "non_guaranteed",
        "pricing_options": [
            {
                "pricing_option_id": "cpm",
                "pricing_model": "cpm",
                "currency": "USD",
                "fixed_price": price,
            }
        ],
        "reporting_capabilities": {
            "available_reporting_frequencies": ["daily"],
            "expected_delay_minutes": 60,
            "timezone": "UTC",
            "supports_webhooks": False,
            "available_metrics": ["impressions", "spend"],
            "date_range_support": "date_range",
        },
    }


def products_request(**changes):
    return {"buying_mode": "brief", "brief": "video"} | changes


def products_reply(**changes):
    return {"products": [product()], "cache_scope": "public"} | changes


def buy_request(key=None, budget=1000, **changes):
    return {
        "idempotency_key": key or str(uuid.uuid4()),
        "account": ACCOUNT,
        "brand": ACCOUNT["brand"],
        "start_time": "asap",
        "end_time": "2099-01-31T00:00:00Z",
        "packages": [{"product_id": "video", "pricing_option_id": "cpm", "budget": budget}],
    } | changes


def buy_reply(**changes):
    return {
        "media_buy_id": f"mb_{uuid.uuid4().hex}",
        "media_buy_status": "pending_creatives",
        "confirmed_at": "2030-01-01T00:00:00Z",
        "revision": 1,
        "packages": [{"package_id": "pkg_1"}],
    } | changes
