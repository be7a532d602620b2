"""Runs a case: checks each contender, warms it, then times them in turn and takes medians."""

import json
import re
import statistics
import time
import traceback
from contextlib import contextmanager
from dataclasses import replace

from benchmarks import wire
from benchmarks.contenders import PEERS, TYPESCRIPT
from benchmarks.legacy_sse import LegacySse
from benchmarks.stage import Server
from benchmarks.work import INITIALIZE, Wrong
from benchmarks.wrk import Wrk
from tests.support import gateway

SLOW_CALL = 0.05
"""Large calls that take longer go one at a time, or most would be unfinished when a run ends."""


def _driver(server, cell):
    return (LegacySse if cell.setup.mode == "legacy" else Wrk)(server, cell)


class Load:
    """One cell under load."""

    def __init__(self, stage, cell, seconds):
        self.server = stage.server(cell.contender, cell.setup).wait()
        self._slowest_first = 0
        for work in cell.first:
            driver, start = _driver(self.server, replace(cell, work=work)), time.perf_counter()
            driver.check()
            self._slowest_first = max(self._slowest_first, time.perf_counter() - start)
        self.driver = _driver(self.server, cell)
        self.driver.check()  # The first call compiles schemas.
        self.seconds, start = seconds, time.perf_counter()
        self.driver.check()
        self._one_call = time.perf_counter() - start

    def warm(self, node_seconds):
        if self._one_call > SLOW_CALL and self.driver.connections <= 4:
            self.driver.connections = 1
        seconds = min(self.seconds, 0.3)
        if self.server.contender == TYPESCRIPT:
            seconds = max(seconds, node_seconds / 8 if self.server.is_warm else node_seconds)
        self.server.is_warm = True
        while self._run(seconds).get("void"):
            pass

    def _run(self, seconds):
        before = self.server.cpu_seconds()
        run = self.driver.run(seconds)
        run["resident"] = self.server.resident_megabytes()
        self.server.settle()
        if run["wrong"] and not run.get("void"):
            example = run.get("example", "")
            raise Wrong(f"{run['wrong']} of {run['calls']} replies were wrong: {example}")
        return run | {"cpu": self.server.cpu_seconds() - before}

    def sample(self):
        seconds = max(self.seconds, 3 * self._one_call)
        while (run := self._run(seconds)).get("void") or run["calls"] < self.driver.connections:
            if not run.get("void") and (seconds := 2 * seconds) > 20:
                raise Wrong(f"only {run['calls']} calls were answered in {run['seconds']:.0f} s")
        figures = {name: run[name] for name in ("p99", "resident") if name in run}
        figures["first"], calls = self._slowest_first, run["calls"]
        return figures | {"rate": calls / run["seconds"], "cpu": run["cpu"] / calls * 1e6}


class ColdStart:
    """From the start of a new process to the end of the handshake and of one call."""

    def __init__(self, stage, cell, seconds):
        self.stage, self.cell = stage, cell

    def sample(self):
        cell = self.cell
        if cell.setup.mode == "lambda":
            return self._of_a_lambda(INITIALIZE, cell.work)
        with Server(self.stage, cell.contender, cell.setup) as server:
            Wrk(server.wait(), cell).check()
            return {"start": time.perf_counter() - server.started}

    def _of_a_lambda(self, *asked):
        messages = [json.loads(wire.request_for(each, "mcp")[0]) for each in asked]
        events = [gateway.http_api(each, token=wire.TOKEN) for each in messages]
        with Server(self.stage, self.cell.contender, self.cell.setup, events) as server:
            find_replies = re.compile("REPLY (.+)\n").findall
            server.wait(lambda _: len(find_replies(server.log)) == len(asked))
            seconds = time.perf_counter() - server.started
            for work, reply in zip(asked, find_replies(server.log), strict=True):
                wire.check(work, reply)
        return {"start": seconds}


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

    if kind is Load:  # All start at once, since some take over 10 s.
        for label in labels:
            stage.server(case.cells[label].contender, case.cells[label].setup)
    for label in labels:
        with noting_failure(label):
            timers[label] = kind(stage, case.cells[label], seconds * case.length)
            if "rate" in case.measures:
                timers[label].warm(node_seconds)
    for number in range(rounds):
        for label in list(timers)[:: -1 if number % 2 else 1]:
            with noting_failure(label):
                samples.setdefault(label, []).append(timers[label].sample())
        rates = {who: samples[who][0].get("rate", 0) for who in PEERS if who in samples}
        for who in rates if case.measures == ["rate"] else ():
            if rates[who] < max(rates.values()) / 2:  # Too far behind to decide a target.
                timers.pop(who, None)
    results = {label: _medians(taken) for label, taken in samples.items()}
    return results | {label: {"error": error} for label, error in errors.items()}


def _medians(samples):
    figures = {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}
    return figures | {"samples": samples}
