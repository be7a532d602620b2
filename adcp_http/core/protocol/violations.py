"""Turns a failed validation into a few issues that name the field and what would be right."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from jsonschema_rs import ValidationError, Validator

from adcp_http import jsontext
from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol.excerpts import UNPLACED, Excerpt, Path, Search
from adcp_http.core.protocol.schemas import DISTINCT_ITEMS
from adcp_http.jsontext import Json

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
        yield Violation(path, keyword, f"must not match {_text(facts['schema'])}")
    else:
        yield Violation(path, keyword, error.message.removeprefix("the value "))


def _must_be(path: Path, keyword: str, allowed: Sequence[Any]) -> Violation:
    options = ", ".join(dict.fromkeys(map(_text, allowed)))
    return Violation(path, keyword, f"must be {'one of ' * (len(allowed) > 1)}{options}", allowed)


def _text(value: Any) -> str:
    return jsontext.encode(value).decode()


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
