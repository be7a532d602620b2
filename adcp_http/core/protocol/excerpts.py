"""Cuts a large invalid document down to a small one with the same fault.

A validator says cheaply whether a document is valid. To say why not, it gathers every fault under
every arm of a union, each with a copy of the value at fault. So it is asked about excerpts alone.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from time import thread_time
from typing import Any, NamedTuple

from adcp_http.core.protocol.schemas import has_repeats

Path = tuple[str | int, ...]

_ITEMS = 4
_MEMBERS = 64
_CHARACTERS = 2100
_LONGEST_TEXT = 100_001
"""More than any schema allows, so that a text cut to this is still too long."""
_PARTS = 16
_SECONDS = 0.2

UNPLACED = "schema", "breaks its schema. Send less, to be told where"


class Excerpt(NamedTuple):
    """A document of which only the value at `focus` is of interest."""

    around: Callable[[Any], Any] = lambda value: value
    """Gives the document that has this value in focus."""
    focus: Path = ()
    skipped: tuple[int, ...] = (0,)
    """For each step of the focus, and the one after it, how many items before it were left out."""

    def original(self, path: Path) -> Path:
        """Where a place in the excerpt is in the whole document."""
        steps = list(path)
        for depth, (step, skipped) in enumerate(zip(path, self.skipped, strict=False)):
            if isinstance(step, int) and path[:depth] == self.focus[:depth]:
                steps[depth] = step + skipped
        return tuple(steps)

    def inside(self, container: Any, step: str | int) -> "Excerpt":
        def around(value: Any) -> Any:
            changed = container.copy()
            changed[step] = value
            return self.around(changed)

        return Excerpt(around, (*self.focus, step), (*self.skipped, 0))

    def skipping(self, items: int) -> "Excerpt":
        return self._replace(skipped=(*self.skipped[:-1], self.skipped[-1] + items))


class Finding(NamedTuple):
    excerpt: Excerpt
    value: Any
    """What to put in focus. It is small."""
    cuts: set[Path] = set()  # noqa: RUF012
    """The places below the focus that lost something, which may have given them a fault."""
    fault: tuple[str, str] | None = None
    """A keyword and a message, if the fault is one that only the whole value has."""


class Search:
    """`budget` is the number of values in an excerpt."""

    def __init__(self, is_valid: Callable[[Any], bool], budget: int) -> None:
        self._is_valid = is_valid
        self._budget = budget
        self._deadline = thread_time() + _SECONDS

    def find(self, value: Any, excerpt: Excerpt) -> Finding:
        """Moves the focus down, to the part that keeps the document invalid."""
        while not isinstance(value, str):
            short, cuts = shorten(value, self._budget)
            if not cuts or not self._fits(excerpt, short):
                return Finding(excerpt, short, cuts)
            parts = list(_parts(value, short, cuts, excerpt, _width(self._budget)))
            for narrower, part in parts:
                if thread_time() > self._deadline:
                    return Finding(excerpt, short, fault=UNPLACED)
                if len(parts) == 1 or not self._fits(narrower, part):
                    excerpt, value = narrower, part
                    break
            else:
                return Finding(excerpt, short, fault=self._fault_of_whole(value, short, excerpt))
        return Finding(excerpt, value[:_LONGEST_TEXT])

    def _fits(self, excerpt: Excerpt, value: Any) -> bool:
        return self._is_valid(excerpt.around(value))

    def _fault_of_whole(self, value: Any, short: Any, excerpt: Excerpt) -> tuple[str, str]:
        if not isinstance(value, list):
            return UNPLACED
        if not self._fits(excerpt, [*short[:-1], short[0]]) and has_repeats(value):
            return "uniqueItems", "has non-unique elements"
        if self._fits(excerpt, value):
            return UNPLACED
        lengths = range(len(short), len(value))
        too_many = bisect_left(lengths, True, key=lambda n: not self._fits(excerpt, value[:n]))
        return "maxItems", f"has more than {len(short) + too_many - 1} items"


def _parts(
    value: Any, short: Any, cuts: set[Path], at: Excerpt, width: int
) -> Iterator[tuple[Excerpt, Any]]:
    """Smaller values, which between them hold all that `short` left out."""
    if isinstance(value, list) and len(value) > _ITEMS:
        size = max(_ITEMS, -(-len(value) // _PARTS))
        for start in range(0, len(value), size):
            first = min(start, len(value) - size)
            yield at.skipping(first), value[first : first + size]
    elif len(value) > width + 1:
        members = iter(value.items())
        yield at, dict(islice(members, width))
        head = dict(islice(short.items(), width))
        size = -(-(len(value) - width) // _PARTS)
        while part := dict(islice(members, size)):
            yield at, head | part
    else:
        for step in dict.fromkeys(cut[0] for cut in sorted(cuts, key=str) if cut):
            if isinstance(step, int) or step in value:
                yield at.inside(short, step), value[step]


def _width(budget: int) -> int:
    """About how many of an object's members an excerpt keeps."""
    return min(_MEMBERS, budget // 2)


def shorten(value: Any, budget: int) -> tuple[Any, set[Path]]:
    """A copy with about `budget` values, those nearest the top, and the places that were cut."""
    top, cuts, characters = [value], set[Path](), _LONGEST_TEXT
    width = _width(budget)
    pending: deque[tuple[Any, Any, Path]] = deque([(top, 0, ())])
    while pending:
        parent, step, path = pending.popleft()
        whole = parent[step]
        kept: Any
        if isinstance(whole, str):
            kept = whole[: max(characters, _CHARACTERS)]
            characters -= len(kept)
        elif isinstance(whole, list):
            kept = whole[: _ITEMS * (budget > 0)]
            pending += ((kept, position, (*path, position)) for position in range(len(kept)))
            budget -= len(kept)
        elif isinstance(whole, dict):
            members = islice(whole.items(), (width + 1) * (budget > 0))
            kept = {name[:_CHARACTERS]: member for name, member in members}
            pending += ((kept, name, (*path, name)) for name in kept)
            budget -= len(kept)
        else:
            continue
        parent[step] = kept
        if len(kept) < len(whole):
            cuts.add(path)
    return top[0], cuts
