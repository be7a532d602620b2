"""Runs a case: checks each contender, warms it, then times them in turn and takes medians."""

import statistics
import time
import traceback
from contextlib import contextmanager
from dataclasses import replace

from benchmarks.contenders import PEERS, TYPESCRIPT
from benchmarks.legacy_sse import LegacySse
from benchmarks.piped import Invoke, Lambda, Stdio, Traced
from benchmarks.stage import Server
from benchmarks.work import INITIALIZE, Wrong
from benchmarks.wrk import Wrk

DRIVERS = {
    "legacy": LegacySse, "stdio": Stdio, "invoke": Invoke, "lambda": Lambda, "traced": Traced,
}  # fmt: skip
FAR_BEHIND = 1 / 3
"""A peer below this share of the best peer's rate decides no target, and gets one round."""


def _driver(server, cell):
    return DRIVERS.get(cell.setup.mode, Wrk)(server, cell)


class Load:
    """One cell under load."""

    def __init__(self, stage, cell, seconds):
        self.server = stage.server(cell.contender, cell.setup)
        for work in cell.first:
            _driver(self.server, replace(cell, work=work)).check()
        self.driver = _driver(self.server, cell)
        self.driver.check()  # The first call compiles schemas.
        self.seconds, start = seconds, time.perf_counter()
        self.driver.check()
        self._one_call = time.perf_counter() - start

    def warm(self, node_seconds):
        seconds = min(self.seconds, 0.3)
        if self.server.contender == TYPESCRIPT:
            seconds = max(seconds, node_seconds / 6 if self.server.is_warm else node_seconds)
        self.server.is_warm = True
        calls = self._run(seconds)["calls"]
        if calls < 2 * self.driver.connections <= 32 and self._one_call > 0.05:
            # Calls this slow would mostly be unfinished at the end of a run, and go uncounted.
            self.driver.connections = 1

    def _run(self, seconds):
        run = self.driver.run(seconds)
        run["resident"] = self.server.resident_megabytes()
        self.server.settle()
        if run["wrong"]:
            example = run.get("example", "")
            raise Wrong(f"{run['wrong']} of {run['calls']} replies were wrong: {example}")
        return run

    def sample(self):
        before = self.server.cpu_seconds()
        run = self._run(max(self.seconds, 3 * self._one_call))
        if not run["calls"]:
            raise Wrong("no call was answered in time: raise --seconds")
        cpu = (self.server.cpu_seconds() - before) / run["calls"] * 1e6
        figures = {name: run[name] for name in ("p99", "resident", "heap") if name in run}
        return figures | {"rate": run["calls"] / run["seconds"], "cpu": cpu}


class ColdStart:
    """From the start of a new process to the end of the handshake and of one call."""

    def __init__(self, stage, cell, seconds):
        self.stage, self.cell = stage, cell

    def sample(self):
        with Server(self.stage, self.cell.contender, self.cell.setup) as server:
            driver = _driver(server.wait_until_listening(), self.cell)
            if isinstance(driver, Lambda):
                driver.check(INITIALIZE)
            driver.check()
            return {"start": time.perf_counter() - server.started}


def run_case(stage, case, labels, *, seconds, rounds, node_seconds):
    """By label: the median of each figure and the samples, or else an "error"."""
    kind = ColdStart if "start" in case.measures else Load
    timers, samples, errors = {}, {}, {}

    @contextmanager
    def noting_failure(label):
        try:
            yield
        except Exception as error:
            errors[label] = str(error) if isinstance(error, Wrong) else traceback.format_exc()
            timers.pop(label, None)
            samples.pop(label, None)

    for label in labels:
        with noting_failure(label):
            timers[label] = kind(stage, case.cells[label], seconds * case.length)
            if "rate" in case.measures:
                timers[label].warm(node_seconds)
    for number in range(1 if case.measures == ["heap"] else rounds):
        for label in list(timers)[:: -1 if number % 2 else 1]:
            with noting_failure(label):
                samples.setdefault(label, []).append(timers[label].sample())
        for label in _far_behind(samples) if "rate" in case.measures else ():
            timers.pop(label, None)
    results = {label: _medians(taken) for label, taken in samples.items()}
    return results | {label: {"error": error} for label, error in errors.items()}


def _far_behind(samples):
    rates = {label: samples[label][0]["rate"] for label in PEERS if label in samples}
    return [label for label, rate in rates.items() if rate < FAR_BEHIND * max(rates.values())]


def _medians(samples):
    figures = {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}
    return figures | {"samples": samples}
