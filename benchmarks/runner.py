"""Runs a case: checks each contender, warms it, then times them in turn and takes medians."""

import json
import re
import statistics
import time
import traceback
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from benchmarks import wire
from benchmarks.contenders import PEERS, TYPESCRIPT
from benchmarks.legacy_sse import LegacySse
from benchmarks.stage import Server
from benchmarks.work import INITIALIZE, Wrong
from benchmarks.wrk import Wrk
from tests.support import gateway

LAMBDA_REPLY = re.compile("REPLY (.+)\n")
SLOW_CALL = 0.05
"""Large calls that take longer go one at a time, or most would be unfinished when a run ends."""


def _timed_check(driver):
    start = time.perf_counter()
    driver.check()
    return time.perf_counter() - start


def _under_load(stage, cell, seconds, node_seconds):
    """Checks a cell and warms it. Gives the function that takes one sample."""
    server = stage.server(cell.contender, cell.setup).wait()
    kind = LegacySse if cell.setup.mode == "legacy" else Wrk
    firsts = [_timed_check(kind(server, replace(cell, work=work))) for work in cell.first]
    driver = kind(server, cell)
    driver.check()  # The first call compiles schemas.
    one_call = _timed_check(driver)

    def sample(seconds):
        before = server.cpu_seconds()
        run = driver.run(seconds) | {"resident": server.resident_megabytes()}
        server.settle()
        if run["wrong"]:
            raise Wrong(f"some of {run['calls']} replies were wrong: {run.get('example')}")
        if (calls := run["calls"]) < driver.connections:
            if seconds > 10:
                raise Wrong(f"only {calls} calls were answered in {seconds:.0f} s")
            return sample(2 * seconds)
        figures = {name: run[name] for name in ("p99", "resident") if name in run}
        figures |= {"first": max(firsts, default=0), "rate": calls / run["seconds"]}
        return figures | {"cpu": (server.cpu_seconds() - before) / calls * 1e6}

    if one_call > SLOW_CALL and driver.connections <= 4:
        driver.connections = 1
    node_seconds = node_seconds / 8 if server.is_warm else node_seconds
    sample(max(min(seconds, 0.3), node_seconds * (cell.contender == TYPESCRIPT)))
    server.is_warm = True
    return partial(sample, max(seconds, 3 * one_call))


def _cold_start(stage, cell):
    """From the start of a new process to the end of the handshake and of one call."""
    asked = [INITIALIZE, cell.work] if cell.setup.mode == "lambda" else []
    messages = [json.loads(wire.request_for(each, "mcp")[0]) for each in asked]
    events = [gateway.http_api(each, token=wire.TOKEN) for each in messages]
    with Server(stage, cell.contender, cell.setup, events) as server:
        if asked:
            server.wait(lambda _: len(LAMBDA_REPLY.findall(server.log)) == len(asked))
            for work, reply in zip(asked, LAMBDA_REPLY.findall(server.log), strict=True):
                wire.check(work, reply)
        else:
            Wrk(server.wait(), cell).check()
        return {"start": time.perf_counter() - server.started}


def run_case(stage, case, options):
    """By label: the median of each figure and the samples, or else an "error"."""
    cells = {who: cell for who, cell in case.cells.items() if not (options.ours and who in PEERS)}
    timers = {label: partial(_cold_start, stage, cell) for label, cell in cells.items()}
    samples, errors = {}, {}

    @contextmanager
    def noting_failure(label):
        try:
            yield
        except Exception as error:
            errors[label] = str(error) if isinstance(error, Wrong) else traceback.format_exc()
            del timers[label]

    if "start" not in case.measures:
        for cell in cells.values():  # All start at once, since some take over 10 s.
            stage.server(cell.contender, cell.setup)
        node_seconds = options.warm * ("rate" in case.measures)
        for label, cell in cells.items():
            with noting_failure(label):
                timers[label] = _under_load(
                    stage, cell, options.seconds * case.length, node_seconds
                )
    for number in range(options.rounds):
        for label in list(timers)[:: -1 if number % 2 else 1]:
            with noting_failure(label):
                samples[label] = [*samples.get(label, ()), timers[label]()]
        rates = {who: samples[who][0].get("rate", 0) for who in PEERS if who in samples}
        for who in rates if case.measures == ["rate"] else ():
            if rates[who] < max(rates.values()) / 2:  # Too far behind to decide a target.
                timers.pop(who, None)
    results = {label: _medians(taken) for label, taken in samples.items()}
    return results | {label: {"error": error} for label, error in errors.items()}


def _medians(samples):
    figures = {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}
    return figures | {"samples": samples}
