"""An OpenTelemetry span for each call. Imported only if the application has loaded that API."""

from opentelemetry import propagate, trace

from adcp_http.core.call import Call
from adcp_http.core.pipeline import Run
from adcp_http.core.replies import ToolResponse


def has_provider() -> bool:
    placeholders = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), placeholders)


def traced(run: Run) -> Run:
    tracer = trace.get_tracer("adcp_http")

    async def run_in_span(call: Call) -> ToolResponse:
        attributes = {"adcp.tool": call.tool.name, "adcp.caller": call.principal}
        parent, kind = None, trace.SpanKind.INTERNAL
        if call.http is not None:
            attributes["adcp.request_id"] = call.http.request_id or ""
            # Middleware that traces HTTP has already continued the client's trace.
            if not trace.get_current_span().get_span_context().is_valid:
                parent, kind = propagate.extract(call.http.headers), trace.SpanKind.SERVER
        with tracer.start_as_current_span(call.tool.name, parent, kind, attributes) as span:
            response = await run(call)
            span.set_attributes(
                {"adcp.outcome": response.outcome, "adcp.version": call.version or ""}
            )
            if response.is_error:
                span.set_attribute("error.type", response.outcome)
                span.set_status(trace.StatusCode.ERROR)
            return response

    return run_in_span
