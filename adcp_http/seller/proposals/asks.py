"""What a buyer's own words ask of a plan, as far as a few set phrases tell."""

import re
from typing import NamedTuple

from adcp_http.seller.catalogue import briefs

PHRASES = (
    '"a budget of $20,000", "no display", "add audio", "more video", "60% to video", '
    '"at least 500,000 impressions", "optimize for reach" and "extend by 2 weeks"'
)

_MOST_STEPS = 10
_LONGEST_STEP = 200
_NUMBERS = {"a": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
_CLAUSES = re.compile(r"[.;!?](?:\s|$)|, |\n| and | but ", re.IGNORECASE)
_THING = r"(?:the |any |all )?(?P<thing>[\w-]+)"
_RULES = {
    "extend": r"\bextend\b.*\bby (?P<number>\d{1,3}|a|one|two|three|four|five|six) "
    r"(?P<thing>day|week)",
    "omit": rf"\b(?:no|drop|remove|omit|exclude|without|leave out) (?:more )?{_THING}",
    "share": r"(?<![\d.])(?P<number>\d\d?) ?% (?:of (?:the )?budget )?(?:to|on|in|for) " + _THING,
    "impressions": r"\b(?:at least|minimum of) (?P<number>\d{1,3}(?:,\d{3}){1,3}|\d{1,12}) ?"
    r"(?P<thing>k|m|million|) ?impressions$",
    "reach": r"\b(?:(?:optimi|maximi)[sz]e(?: for)?|more|most) (?:reach|impressions)",
    "more": rf"\b(?:more|maximi[sz]e|towards?|budget to) {_THING}",
    "less": rf"\bless {_THING}",
    "add": rf"\b(?:add|include) {_THING}",
}
_NEGATED = re.compile(r"\b(?:not|never)\b|n.t\b")
_RELATIVE = re.compile(r"\b(?:by|more|less|extra|another|add|shift|move|from|off|on|to (?![\d\W]))")


class Step(NamedTuple):
    words: str
    action: str
    """One of `_RULES`, "budget", or empty if the words were not understood."""
    thing: str = ""
    number: float = 0

    @property
    def days(self) -> float:
        return self.number * (7 if self.thing == "week" else 1)


def read(ask: str) -> list[Step]:
    clauses = list(filter(None, map(str.strip, _CLAUSES.split(ask, _MOST_STEPS))))
    return [*map(_step, clauses[:_MOST_STEPS]), *(Step(rest, "") for rest in clauses[_MOST_STEPS:])]


def _step(words: str) -> Step:
    text = words.casefold()
    if len(text) > _LONGEST_STEP or _NEGATED.search(text):
        return Step(words, "")
    if budget := briefs.budget_of(words):
        # "Move $500 to video" names a sum that is not the whole.
        is_whole = not _RELATIVE.search(text)
        return Step(words, "budget" if is_whole else "", budget.sign or "", budget.amount)
    for action, pattern in _RULES.items():
        if found := re.search(pattern, text):
            parts = found.groupdict()
            number = parts.get("number", "0").replace(",", "")
            return Step(words, action, parts.get("thing", ""), _NUMBERS.get(number) or int(number))
    return Step(words, "")
