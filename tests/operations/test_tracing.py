import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.samples import products_request

TRACE, PARENT = "12" * 16, "34" * 8
HEADERS = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "r1"}


@pytest.fixture
def exporter(monkeypatch):
    """The real setter works only once in a process, and would reach every later test."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter


async def test_a_call_is_a_span_in_the_clients_trace(serve, exporter):
    _, rpc = serve()
    await rpc.call("get_products", products_request(), headers=HEADERS)
    await rpc.call("get_products", products_request(ext={"error": "PRODUCT_NOT_FOUND"}))
    good, bad = exporter.get_finished_spans()
    assert (good.name, good.kind) == ("get_products", trace.SpanKind.SERVER)
    assert (good.context.trace_id, good.parent.span_id) == (int(TRACE, 16), int(PARENT, 16))
    assert dict(good.attributes) == {
        "adcp.tool": "get_products",
        "adcp.caller": "acme",
        "adcp.request_id": "r1",
        "adcp.outcome": "completed",
        "adcp.version": "3.2",
    }
    assert good.status.is_ok and not bad.status.is_ok
    assert bad.attributes["error.type"] == "PRODUCT_NOT_FOUND"


async def test_it_goes_inside_a_span_that_middleware_opened(serve, exporter):
    _, rpc = serve()
    with trace.get_tracer("middleware").start_as_current_span("POST") as outer:
        await rpc.call("get_products", products_request(), headers=HEADERS)
    assert exporter.get_finished_spans()[0].parent == outer.get_span_context()


async def test_without_a_provider_no_span_is_made(serve, monkeypatch):
    monkeypatch.delattr(trace, "get_tracer")
    _, rpc = serve()
    assert (await rpc.call("get_products", products_request()))["products"]
