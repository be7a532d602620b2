"""The words by which a brief finds a product."""

import re

# What buyers call a channel, besides its name in AdCP.
ALSO_CALLED = {
    "ctv": "connected streaming tv television ott",
    "linear_tv": "broadcast television",
    "display": "banner",
    "dooh": "billboard",
    "ooh": "billboard",
    "email": "newsletter",
}

_STOP_WORDS = {
    "a", "about", "all", "also", "am", "an", "and", "any", "are", "as", "at", "be", "but", "by",
    "can", "do", "for", "from", "has", "have", "i", "in", "is", "it", "its", "me", "my", "of", "on",
    "or", "our", "s", "so", "some", "that", "the", "their", "these", "they", "this", "to", "us",
    "we", "what", "which", "who", "will", "with", "would", "you", "your",
}  # fmt: skip
_WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*")
_UNWANTED = re.compile(r"\b(?:no|not|without|except|excluding) [\w-]+", re.IGNORECASE)


def words_in(text: str) -> list[str]:
    """Each once, in the singular. "Pre-roll" gives "pre", "roll" and "preroll"."""
    found = _WORD.findall(text.casefold())
    words = (word for each in found for word in (*each.split("-"), each.replace("-", "")))
    telling = (word for word in words if word not in _STOP_WORDS)
    return list(dict.fromkeys(w.removesuffix("s") if len(w) > 3 else w for w in telling))


def wanted_in(brief: str) -> list[str]:
    """The brief's words, but for one that it turns down, as in "no video"."""
    return words_in(_UNWANTED.sub(" ", brief))
