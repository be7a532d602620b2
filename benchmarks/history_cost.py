"""The processor time that the history adds to a booking, in the worker and the store's server.

python -m benchmarks.history_cost [--store sqlite] [--full]
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from benchmarks import work
from benchmarks.contenders import OURS, Setup
from benchmarks.crashes import STORES
from benchmarks.stage import Stage
from benchmarks.targets import Cell
from benchmarks.wrk import Wrk

CASES = {"reply only": work.booking(), "indexed document": work.booking(po_number="ordered")}


class Side:
    """An agent with a store, and a store's server, to itself."""

    def __init__(self, stage, store, setting):
        self._service = STORES[store] and psutil.Process(getattr(stage, store).process.pid)
        kind = store if self._service else "default"
        self._setup = Setup(store=kind, server="benchmarks.storing:server", variables=(setting,))
        self._server = stage.server(OURS, self._setup).wait_until_listening()

    def microseconds_a_call(self, asked, seconds):
        before = self._cpu_seconds()
        run = Wrk(self._server, Cell(OURS, self._setup, asked)).run(seconds)
        self._server.settle()
        if run["wrong"]:
            raise work.Wrong(run["example"])
        return (self._cpu_seconds() - before) / run["calls"] * 1e6

    def _cpu_seconds(self):
        family = [self._service, *self._service.children()] if self._service else []
        return self._server.cpu_seconds() + sum(sum(each.cpu_times()[:4]) for each in family)


def measure(store, most_records, seconds, rounds):
    """Both sides run at once, so that whatever else slows the machine slows both."""
    with Stage() as one, Stage() as other, ThreadPoolExecutor() as threads:
        sides = [
            Side(one, store, ("MCP_HISTORY_DAYS", "0")),
            Side(other, store, ("MCP_HISTORY_MAX_RECORDS", str(most_records))),
        ]
        for name, asked in CASES.items():
            run = partial(Side.microseconds_a_call, asked=asked, seconds=seconds)
            _, *pairs = [list(threads.map(run, sides)) for _ in range(rounds + 1)]
            ratios = [on / off for off, on in pairs]
            margin = 2 * statistics.stdev(ratios) / rounds**0.5
            print(f"{store}, {name}: {statistics.mean(ratios):.3f}x ± {margin:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--full", action="store_true", help="each new record pushes out another")
    parser.add_argument("--seconds", type=float, default=1, help="of each run")
    parser.add_argument("--rounds", type=int, default=12)
    asked = parser.parse_args()
    for store in asked.store or STORES:
        measure(store, 2000 if asked.full else 10**9, asked.seconds, asked.rounds)


if __name__ == "__main__":
    main()
