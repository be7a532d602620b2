"""The kinds of value that commands take. argparse names the function in its message."""

import math
from argparse import ArgumentParser
from collections.abc import Callable
from datetime import date
from pathlib import Path

AddParser = Callable[..., ArgumentParser]


def count(text: str) -> int:
    if (number := int(text)) < 0:
        raise ValueError(text)
    return number


def amount(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise ValueError(text)
    return number


def day(text: str) -> date:
    return date.fromisoformat(text)


def contents(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise LookupError(f"{file} cannot be read: {error.strerror}") from None
