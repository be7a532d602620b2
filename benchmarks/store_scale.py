"""Times calls on an empty store and on one with a million records, and watches records expire.

python -m benchmarks.store_scale [--store sqlite] [--records 1000000]
"""

import argparse
import asyncio
import statistics
import time
from dataclasses import replace

from benchmarks import work
from benchmarks.contenders import OURS, Setup
from benchmarks.crashes import STORES
from benchmarks.stage import Stage
from benchmarks.stock import Stock
from benchmarks.targets import Cell
from benchmarks.wrk import Wrk

BOOKING = work.booking()
ORDERED_ID, RANDOM_ID = work.booking(po_number="ordered"), work.booking(po_number="random")
CASES = {
    "booking": (BOOKING, 16),
    "replay": (replace(BOOKING, replayed=True), 16),
    "ordered id": (ORDERED_ID, 16),
    "random id, alone": (RANDOM_ID, 1),
    "random id": (RANDOM_ID, 16),
    "page": (work.media_buys(10), 16),
}
REPLAYED_KEYS = 200
BRIEF_SECONDS = 8


class Side:
    """An agent with a store, and a store's server, to itself."""

    def __init__(self, stage, store, records):
        service = STORES[store] and getattr(stage, store)
        setup = Setup(store=store if service else "default", server="benchmarks.storing:server")
        self.server = stage.server(OURS, setup).wait_until_listening()
        url = self.server.store_url or f"sqlite:///{self.server.folder}/.adcp/store.db"
        self.stock, self.stays_empty = Stock(url, service), not records
        self._drivers = {
            name: Wrk(self.server, Cell(OURS, setup, asked, connections=callers))
            for name, (asked, callers) in CASES.items()
        }
        self._drivers["random id"].check()
        asyncio.run(self.stock.add_like_its_booking(records))

    def run(self, name, seconds):
        asked, _ = CASES[name]
        books = asked in (BOOKING, ORDERED_ID, RANDOM_ID)
        if books and self.stays_empty:
            self.stock.clear()
        run = self._drivers[name].run(seconds, self._booked if asked.replayed else None)
        self.server.settle()
        if run["wrong"]:
            raise work.Wrong(f"{run['wrong']} replies to a {name} were wrong: {run['example']}")
        if books:
            self._booked = run["serials"][:REPLAYED_KEYS]
        return {"time": run["seconds"] / run["calls"] * 1e6, "p99": run["p99"]}


def seconds_to_remove(stock, count):
    """Leaves records to expire beside an idle agent."""
    asyncio.run(stock.add_expiring("brief/", count, BRIEF_SECONDS))
    expired = time.monotonic() + BRIEF_SECONDS
    if stock.count("brief/") != count:
        raise work.Wrong("records were removed before they expired")
    while stock.count("brief/"):
        if time.monotonic() > expired + 120:
            raise work.Wrong("expired records are not removed")
        time.sleep(0.5)
    return time.monotonic() - expired


def measure(store, records, seconds, rounds):
    """Each case's pairs of runs, the records held, and how long a twentieth more took to go."""
    with Stage() as one, Stage() as other:
        empty, full = Side(one, store, 0), Side(other, store, records)
        held, pairs = full.stock.count(), {name: [] for name in CASES}
        for side in empty, full:
            side.run("random id", 6 * seconds)  # Files and logs grow to their working size.
        for number in range(rounds):
            for name in CASES:
                order = (empty, full) if number % 2 else (full, empty)
                runs = {side: side.run(name, seconds) for side in order}
                pairs[name].append((runs[empty], runs[full]))
        return pairs, held, seconds_to_remove(full.stock, records // 20)


def summary(pairs):
    def both(average, figure):
        return [average([pair[side][figure] for pair in pairs]) for side in (0, 1)]

    ratios = [full["time"] / empty["time"] for empty, full in pairs]
    margin = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    empty, full = both(statistics.harmonic_mean, "time")
    times = f"{empty:4.0f} → {full:4.0f} µs a call, {full / empty:.2f}x ± {margin:.2f}"
    return times + "; p99 {:.1f} → {:.1f} ms".format(*both(statistics.median, "p99"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--records", type=int, default=1_000_000, help="0 shows the noise")
    parser.add_argument("--seconds", type=float, default=0.6, help="of each run")
    parser.add_argument("--rounds", type=int, default=24)
    asked = parser.parse_args()
    for store in asked.store or STORES:
        pairs, held, removal = measure(store, asked.records, asked.seconds, asked.rounds)
        print(f"{store}: {held:,} records; a twentieth more went {removal:.0f} s after expiring")
        for name in CASES:
            print(f"  {name:18} {summary(pairs[name])}")


if __name__ == "__main__":
    main()
