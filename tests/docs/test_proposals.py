import re

from adcp_http.seller.proposals import asks
from tests.support.docs import examples
from tests.support.programs import ROOT

PAGE = "docs/proposals.md"


def test_the_agent_books_a_proposal_once(capsys):
    [script], [printed] = examples(PAGE, "python"), examples(PAGE, "text")
    exec(script, {})
    assert capsys.readouterr().out == printed


def test_each_phrase_is_understood():
    table = (ROOT / PAGE).read_text().partition("| Phrase | Does |")[2].partition("\n\n")[0]
    steps = asks.read(". ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    actions = [
        "budget",
        "omit",
        "omit",
        "add",
        "more",
        "less",
        "share",
        "impressions",
        "reach",
        "extend",
    ]
    assert [step.action for step in steps] == actions
