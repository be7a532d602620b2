import logging
from pathlib import Path

from adcp_http.testing import TestClient
from tests.support.docs import examples
from tests.support.samples import product, products_request
from tests.support.worker import Worker

[AGENT] = examples("docs/middleware.md", "python")
AD_SERVER = f"""
from starlette.responses import JSONResponse
from starlette.routing import Route, Router

app = Router([Route("/products", JSONResponse([{product()!r}]))])
"""


def test_the_agent_asks_its_ad_server_and_audits_what_it_refuses(tmp_path, monkeypatch, caplog):
    Path("ads.py").write_text(AD_SERVER)
    caplog.set_level(logging.INFO, "audit")
    exec(AGENT, page := {})
    with Worker(tmp_path, "ads:app") as ads:
        monkeypatch.setenv("AD_SERVER_URL", ads.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with TestClient(page["server"], "acme") as buyer:
            found = buyer.call("get_products", products_request()).structured_content
            buyer.call("get_products", products_request(brief="Tobacco"))
    assert [each["product_id"] for each in found["products"]] == ["video"]
    assert [record.getMessage() for record in caplog.records if record.name == "audit"] == [
        "acme get_products completed",
        "acme get_products POLICY_VIOLATION",
    ]
