"""Turns a failed validation into a few issues that name the field and what would be right."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from time import thread_time
from typing import Any, NamedTuple

from jsonschema_rs import ValidationError, Validator

from adcp_http import json
from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol.schemas import DISTINCT_ITEMS, has_repeats
from adcp_http.json import Json

# Cuts a large invalid document down to a small one with the same fault.
#
# A validator says cheaply whether a document is valid. To say why not, it gathers every fault under
# every arm of a union, each with a copy of the value at fault. So it is asked about excerpts alone.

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


# Buyers' clients discard an error of more than 4,096 characters.
_MAX_ISSUES = 5
_MAX_MESSAGE = 300
_MAX_PATH = 120
_MAX_FAULTS_PER_ARM = 20
_VALUES_EXPLAINED = 300
_VALUES_EXPLAINED_BRIEFLY = 40
_BYTES_PER_VALUE = 4
_UNMOVED_BY_CUTS = ("type", "additionalProperties", "maxItems", "maxLength")


class Violation(NamedTuple):
    path: Path
    keyword: str
    message: str
    allowed: Sequence[Any] = ()

    @property
    def field(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return "".join(steps).removeprefix(".")[:_MAX_PATH]

    def __str__(self) -> str:
        return f"{self.field or 'The message'} {self.message[:_MAX_MESSAGE]}"

    def to_json(self) -> Json:
        steps = (str(step).replace("~", "~0").replace("/", "~1") for step in self.path)
        pointer = "".join(f"/{step}" for step in steps)[:_MAX_PATH]
        return {"pointer": pointer, "message": str(self), "keyword": self.keyword}


def find_violations(
    validator: Validator, document: Any, size: int, *, briefly: bool = False
) -> list[Violation]:
    """The first few faults of an invalid document of `size` bytes, or `briefly` just one."""
    budget = _VALUES_EXPLAINED_BRIEFLY if briefly else _VALUES_EXPLAINED
    if size <= budget * _BYTES_PER_VALUE:
        found = _explain(validator.iter_errors(document))
    else:
        found = _explain_excerpt(validator, document, budget)
    distinct = {str(violation): violation for violation in found}
    return list(islice(distinct.values(), 1 if briefly else _MAX_ISSUES))


def _explain_excerpt(validator: Validator, document: Any, budget: int) -> list[Violation]:
    excerpt, value, cuts, fault = Search(validator.is_valid, budget).find(document, Excerpt())
    focus = excerpt.original(excerpt.focus)
    if fault:
        return [Violation(focus, *fault)]
    cuts = {(*excerpt.focus, *cut) for cut in cuts}
    found = [
        violation._replace(path=excerpt.original(violation.path))
        for violation in _explain(validator.iter_errors(excerpt.around(value)))
        if violation.keyword in _UNMOVED_BY_CUTS
        or violation.path[: -1 if violation.keyword == "required" else None] not in cuts
    ]
    return found or [Violation(focus, *UNPLACED)]


def schema_error(code: str, violations: Sequence[Violation]) -> AdcpError:
    first = violations[0]
    more = " (see issues for more)" if len(violations) > 1 else ""
    issues = [violation.to_json() for violation in violations]
    return AdcpError(code, f"{first}{more}", field=first.field, issues=issues, no_effect=True)


def _explain(errors: Iterable[ValidationError]) -> list[Violation]:
    return [found for error in islice(errors, _MAX_FAULTS_PER_ARM) for found in _describe(error)]


def _describe(error: ValidationError) -> Iterator[Violation]:
    path, keyword, facts = tuple(error.instance_path), error.kind.name, error.kind.as_dict()
    if keyword in ("anyOf", "oneOf") and all(facts["context"]):
        yield from _nearest_arm(path, keyword, [_explain(arm) for arm in facts["context"]])
    elif keyword == "oneOf":
        yield Violation(path, keyword, "mixes the fields of several forms: use only one")
    elif keyword == "required":
        yield Violation((*path, facts["property"]), keyword, "is required")
    elif keyword == "additionalProperties":
        for name in facts["unexpected"][:_MAX_ISSUES]:
            yield Violation((*path, name), keyword, "is not allowed here")
    elif keyword == DISTINCT_ITEMS:
        yield Violation(path, "uniqueItems", error.message)
    elif keyword == "const":
        yield _must_be(path, keyword, [facts["expected_value"]])
    elif keyword == "enum":
        yield _must_be(path, keyword, facts["options"])
    elif keyword == "type":
        yield Violation(path, keyword, f"must be of type {' or '.join(facts['types'])}")
    elif keyword == "pattern":
        yield Violation(path, keyword, f"must match the pattern {facts['pattern']}")
    elif keyword == "format":
        example = ", such as 2030-01-31T00:00:00Z" if facts["format"] == "date-time" else ""
        yield Violation(path, keyword, f"must be a valid {facts['format']}{example}")
    elif keyword == "not":
        yield Violation(path, keyword, _forbidding(facts["schema"]))
    else:
        yield Violation(path, keyword, error.message.removeprefix("the value "))


def _forbidding(schema: Json) -> str:
    arms = [_fields_asked(arm) for arm in schema.get("anyOf", [schema])]
    if not all(arms):
        return f"must not match {_text(schema)}"
    ways = (f"{' and '.join(rest)} beside {last}" if rest else last for *rest, last in arms)
    return f"must not have {', or '.join(ways)}"


def _fields_asked(schema: Json) -> list[str]:
    """Empty unless all that the schema asks for is fields, perhaps each with one value."""
    names, members = schema.get("required", []), schema.get("properties", {})
    if schema.keys() - {"required", "properties"} or members.keys() - names:
        return []
    asked = []
    for name in names:
        if not (member := members.get(name)):
            asked.append(name)
        elif member.keys() == {"const"}:
            asked.append(f"{name} as {_text(member['const'])}")
        elif inner := _fields_asked(member):
            asked += [f"{name}.{each}" for each in inner]
        else:
            return []
    return asked


def _must_be(path: Path, keyword: str, allowed: Sequence[Any]) -> Violation:
    options = ", ".join(dict.fromkeys(map(_text, allowed)))
    return Violation(path, keyword, f"must be {'one of ' * (len(allowed) > 1)}{options}", allowed)


def _text(value: Any) -> str:
    return json.encode(value).decode()


def _nearest_arm(path: Path, keyword: str, arms: list[list[Violation]]) -> list[Violation]:
    """Explains a union by the arm that the sender most likely meant."""

    def wrong_tags(arm: list[Violation]) -> list[Violation]:
        return [v for v in arm if v.keyword == "const" and len(v.path) == len(path) + 1]

    def distance(arm: list[Violation]) -> tuple[int, int]:
        # A reply that has no `errors` was not meant as a failure.
        wrong_kind = sum(
            (v.keyword in ("type", "not") and v.path == path) or v[:2] == (("errors",), "required")
            for v in arm
        )
        return wrong_kind + len(wrong_tags(arm)), sum(len(v.path) <= len(path) + 1 for v in arm)

    tags = [tag for arm in arms for tag in wrong_tags(arm)[:1]]
    if len(tags) == len(arms) and len({tag.path for tag in tags}) == 1:
        return [_must_be(tags[0].path, "enum", [tag.allowed[0] for tag in tags])]

    least = min(map(distance, arms))
    nearest = [arm for arm in arms if distance(arm) == least]
    firsts = list({str(arm[0]): arm[0] for arm in nearest}.values())
    if len(firsts) == 1:
        return nearest[0]
    if len({first.path for first in firsts}) == 1:
        return [Violation(firsts[0].path, keyword, ", or ".join(f.message for f in firsts))]
    if all(first.keyword == "required" for first in firsts):
        names = " or ".join(str(first.path[-1]) for first in firsts)
        return [Violation(firsts[0].path, "required", f"is required (send one of {names})")]
    return nearest[0]
