"""Reads the examples out of the manual, so that tests run what readers see."""

import re

from tests.support.programs import ROOT


def examples(page, language):
    """The fenced blocks of one language, in order. `page` is like "docs/agents.md"."""
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
