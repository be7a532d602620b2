"""Words the totals as Prometheus metrics. Imported by the first scrape."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from adcp_http.operations.metrics import BUCKETS, Series


def render(totals: dict[Series, int]) -> bytes:
    return generate_latest(_Totals(totals))


class _Totals(Collector):
    def __init__(self, totals: dict[Series, int]) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        yield self._counter("calls", "AdCP calls, over all workers.", ["tool", "outcome"])
        yield self._counter("refusals", "Requests turned away.", ["status", "reason"])
        yield self._durations()

    def _counter(self, kind: str, description: str, labels: list[str]) -> Metric:
        family = CounterMetricFamily(f"adcp_{kind}", description, labels=labels)
        for series, total in self._totals.items():
            if series[0] == kind:
                family.add_metric(series[1:], total)
        return family

    def _durations(self) -> Metric:
        family = HistogramMetricFamily(
            "adcp_call_duration_seconds", "How long AdCP calls took.", labels=["tool"]
        )
        by_tool: dict[str, Counter[str]] = defaultdict(Counter)
        for series, total in self._totals.items():
            if series[0] == "bucket":
                by_tool[series[1]][series[2]] = total
        for tool, counts in by_tool.items():
            running = accumulate(counts[str(bound)] for bound in BUCKETS)
            buckets = [(str(float(b)), n) for b, n in zip(BUCKETS, running, strict=True)]
            seconds = self._totals.get(("microseconds", tool), 0) / 1e6
            family.add_metric([tool], [*buckets, ("+Inf", counts.total())], seconds)
        return family
