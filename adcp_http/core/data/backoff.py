"""Growing, uneven waits between looks at something that another worker has."""

import random
from collections.abc import Iterator


def pauses(first: float = 0.002, longest: float = 0.1) -> Iterator[float]:
    pause = first
    while True:
        yield pause * random.uniform(0.5, 1.5)
        pause = min(pause * 2, longest)
