"""What a brief asks for, what it turns down, and how much it has to spend."""

import re
from typing import NamedTuple

_STOP_WORDS = {
    "a", "about", "all", "also", "am", "an", "and", "any", "are", "as", "at", "be", "but", "by",
    "can", "do", "for", "from", "has", "have", "i", "in", "is", "it", "its", "me", "my", "of", "on",
    "or", "our", "s", "so", "some", "that", "the", "their", "these", "they", "this", "to", "us",
    "we", "what", "which", "who", "will", "with", "would", "you", "your",
}  # fmt: skip
_WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*")


def words_in(text: str) -> list[str]:
    """Each once, in the singular. "Pre-roll" gives "pre", "roll" and "preroll"."""
    words: dict[str, None] = {}
    for each in _WORD.findall(text.casefold()):
        for word in (*each.split("-"), each.replace("-", "")) if "-" in each else (each,):
            if word not in _STOP_WORDS:
                words[word.removesuffix("s") if len(word) > 3 else word] = None
    return list(words)


class Budget(NamedTuple):
    amount: float
    sign: str | None
    """Such as "$" or "EUR"."""


class Brief(NamedTuple):
    wanted: list[str]
    unwanted: list[list[str]]
    """The words of each thing that is turned down."""
    budget: Budget | None


_NOT = (
    r"(?:(?:anything|everything|all) but|other than|apart from|rather than|instead of|leave out"
    r"|(?:do not|don['\u2019]t) (?:want|need|include|show(?: me| us)?)"
    r"|not (?:interested in|looking for)"
    r"|except(?: for)?|exclud(?:e|ing)|avoid(?:ing)?|skip|without|neither|never|not?)"
)
# These end what is turned down, or show that nothing is, as in "not just video".
_TURNS = (
    "and|or|nor|but|just|only|please|instead|prefer|we|i|no|not|for|on|in|with|at|to|than|more"
    "|less|limited"
)
_PLAIN = rf"(?!(?:{_TURNS})\b)[^\W\d][\w-]*+"
_THING = rf"{_PLAIN}(?: {_PLAIN}){{0,2}}"
_OTHERS = rf"(?:, {_THING}){{0,8}},? n?or {_THING}|(?:/| and ){_PLAIN}(?! \w)"
# Left for `re` to compile on first use, which would otherwise be a tenth of start-up.
_UNWANTED = (
    rf"\b{_NOT}:? ({_THING}(?:{_OTHERS}){{0,8}})|\bnon-(\w++)"
    rf"|\b({_PLAIN}) (?:is|are) (?:not (?:wanted|needed|an option|of interest)|excluded)"
)
_MAY_TURN_DOWN = re.compile(r"no|n.t |but|than|apart|instead|out|ex|avoid|skip|ne[iv]")
_BETWEEN_THINGS = re.compile(r"[,/]| (?:and|n?or) ")

_SIGN = r"(?:\b[A-Z]{1,2})?[$£¥€₹]|\b(?:USD|EUR|GBP|CAD|AUD|NZD|CHF|JPY|INR|[SND][EOK]K)"
_AMOUNT = re.compile(
    rf"(?:(?P<before>{_SIGN}) ?)?(?<![\d.,])(?P<whole>\d{{1,3}}(?:[,. ]\d{{3}}){{1,4}}|\d{{1,15}})"
    r"(?:[.,](?P<cents>\d\d?))?(?!\d)(?: ?(?P<times>(?i:k|mm?|thousand|million))\b)?"
    rf"(?: ?(?P<after>{_SIGN}|(?i:dollars|euros|pounds)))?"
)
_DIGIT = re.compile(r"\d")
_NAMED = {"dollars": "$", "euros": "€", "pounds": "£"}
_MAY_BE_A_SIGN = re.compile(r"[$£¥€₹]|[A-Z]{3}")
_MONEY_WORDS = re.compile("|".join(["budget", "spend", *_NAMED]))
_IS_BUDGET = re.compile(r"(?:budget|spend)(?:\W+(?:is|of|max\w*|up to|about|around))*\W*$")
_IS_OTHER = re.compile(
    r"(?:\b(?:e?cp[macv]+|income|hhi|earning|at least|over|above|minimum|daily)\b[^.,;\d]*|>\s*)$"
)
_IS_RATE = re.compile(r"\s*(?:e?cp[macv]+\b|per\b|a (?:day|week|click)|/|\+|daily|income|hhi)")
_MOST_READ = 4000


def read(text: str) -> Brief:
    """Only the beginning of a very long one is searched for refusals and for a budget."""
    head, tail = _head(text), text[_MOST_READ:]
    budget, head = _budget_in(head), head.casefold()
    if not _MAY_TURN_DOWN.search(head):
        return Brief(words_in(text), [], budget)
    lists = (found[found.lastindex or 0] for found in re.finditer(_UNWANTED, head))
    things = (words_in(thing) for each in lists for thing in _BETWEEN_THINGS.split(each))
    return Brief(words_in(re.sub(_UNWANTED, " ", head) + tail), list(filter(None, things)), budget)


def budget_of(text: str) -> Budget | None:
    return _budget_in(_head(text))


def _head(text: str) -> str:
    return " ".join(text[:_MOST_READ].replace("\n", ". ").split())


def _budget_in(text: str) -> Budget | None:
    """The largest sum that is neither a rate nor a minimum: "$1,000 to $5,000" allows 5,000."""
    if not _DIGIT.search(text):
        return None
    if not (_MAY_BE_A_SIGN.search(text) or _MONEY_WORDS.search(text.lower())):
        return None
    sums = []
    for found in _AMOUNT.finditer(text):
        lead = text[max(found.start() - 30, 0) : found.start()].lower()
        sign = found["before"] or found["after"]
        is_other = _IS_OTHER.search(lead) or _IS_RATE.match(text[found.end() :][:20].lower())
        if (sign or _IS_BUDGET.search(lead)) and not is_other:
            amount = float(re.sub(r"\D", "", found["whole"]) + "." + (found["cents"] or ""))
            if times := (found["times"] or "").lower():
                amount *= 1e6 if times.startswith("m") else 1e3
            sums.append(Budget(amount, sign and _NAMED.get(sign.lower(), sign)))
    return max(sums, key=lambda each: each.amount, default=None)
