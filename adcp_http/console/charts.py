"""The geometry of a chart, in per cent of its plot, so that it fits any width."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

Value = float | Decimal | None

_GRID_LINES = 4
_MOST_LABELS = 4


@dataclass(frozen=True)
class Point:
    label: str
    value: Value
    x: float
    y: float


@dataclass(frozen=True)
class Plot:
    series: dict[str, list[Point]]
    grid: list[tuple[float, float]]
    """Each line's value and height."""
    labels: list[tuple[str, float]]
    step: float
    """The width that each label has."""


def plot(labels: Sequence[str], series: Mapping[str, Sequence[Value]]) -> Plot:
    """A value of None is left out, as for the days that are still to come."""
    highest = max((float(v or 0) for values in series.values() for v in values), default=0)
    gap = _round_up(max(highest / _GRID_LINES, 1))
    top, step = gap * _GRID_LINES, 100 / max(len(labels), 1)

    def height(value: float) -> float:
        return round(100 - 100 * max(value, 0) / top, 2)

    places = [round((index + 0.5) * step, 2) for index in range(len(labels))]
    points = {
        name: [
            Point(label, value, x, height(float(value)))
            for label, x, value in zip(labels, places, values, strict=True)
            if value is not None
        ]
        for name, values in series.items()
    }
    every = max(math.ceil(len(labels) / _MOST_LABELS), 1)
    return Plot(
        points,
        [(gap * line, height(gap * line)) for line in range(_GRID_LINES + 1)],
        list(zip(labels, places, strict=True))[every // 2 :: every],
        step,
    )


def _round_up(value: float) -> float:
    unit: int = 10 ** math.floor(math.log10(value))
    sizes = (1, 2, 3, 5, 10) if unit == 1 else (1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10)
    return next(size * unit for size in sizes if size * unit >= value)
