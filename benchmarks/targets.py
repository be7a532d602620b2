"""What a case is made of, and how its figures are judged."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.contenders import ADCP_SDKS, OURS, PEERS, Setup
from benchmarks.work import Work

UNITS = {
    "rate": "calls/s", "p99": "ms, p99", "start": "s", "first": "s, first call", "resident": "MiB",
}  # fmt: skip
BEST_PEER, BEST_ADCP_SDK = "best peer", "best AdCP SDK"
GROUPS = {BEST_PEER: PEERS, BEST_ADCP_SDK: ADCP_SDKS}


@dataclass(frozen=True)
class Cell:
    """One contender, doing one piece of work over one interface."""

    contender: str
    setup: Setup
    work: Work
    dialect: str = "mcp"
    connections: int = 16
    nginx: bool = False
    first: tuple[Work, ...] = ()
    """Work to do once beforehand."""


class Verdict(NamedTuple):
    text: str
    met: bool | None
    """None if there is no bound."""


@dataclass(frozen=True)
class Target:
    """Our figure, divided by that of `against` if given: a cell's label, or a group of peers."""

    against: str | None = None
    at_least: float | None = None
    at_most: float | None = None
    measure: str = "rate"
    as_time: bool = False
    """Compares the time of a call, which is the rate upside down."""

    def judge(self, results, labels):
        """`labels` are all the cells of the case, whether or not they were run."""
        rivals = [label for label in GROUPS.get(self.against, [self.against]) if label in labels]
        if any(label not in results for label in [OURS, *rivals]):
            return None
        if failed := [label for label in [OURS, *rivals] if "error" in results[label]]:
            return Verdict(f"{failed[0]} failed", False)
        figure = results[OURS][self.measure]
        if not self.against:
            return self._bound(figure, f"{figure:.3g} {UNITS[self.measure]}")
        best = max if self.measure == "rate" else min
        ratio = figure / best(results[label][self.measure] for label in rivals)
        if self.as_time:
            return self._bound(1 / ratio, f"{1 / ratio:.2f}x the time of {self.against}")
        return self._bound(ratio, f"{ratio:.2f}x {self.against}")

    def _bound(self, figure, text):
        if self.at_least is not None:
            met, bound = figure >= self.at_least, f"≥ {self.at_least:g}"
        elif self.at_most is not None:
            met, bound = figure <= self.at_most, f"≤ {self.at_most:g}"
        else:
            return Verdict(text, None)
        return Verdict(f"{text} ({bound}: {'met' if met else 'MISSED'})", met)


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    cells: dict[str, Cell]
    targets: list[Target]
    length: float = 1
    """Of its runs, as a multiple of `--seconds`."""

    @property
    def measures(self):
        return list(dict.fromkeys(target.measure for target in self.targets))
