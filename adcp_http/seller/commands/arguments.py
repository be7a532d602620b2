"""The kinds of value that commands take. argparse names the function in its message."""

import math
from argparse import ArgumentParser
from collections.abc import Callable
from datetime import date

AddParser = Callable[..., ArgumentParser]


def count(text: str) -> int:
    if (number := int(text)) < 0:
        raise ValueError(text)
    return number


def amount(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise ValueError(text)
    return number


def day(text: str) -> str:
    return date.fromisoformat(text).isoformat()
