"""Somebody has decided on every field of every request, in each release.

Each TOML file here has tables named for one or more tools, or "*" for all:

    ["create_media_buy buy_products"]
    honoured = "start_time {packages,purchases}.{budget,pacing} brand.*"
    refused = "daily_budget_cap"
    harmless."po_date **.ext" = "Why nothing is lost if it is not read"
    removed.budget = 500
    samples.daily_budget_cap = 10

A path leaves lists out. `{a,b}` is each of them, and `**.a` is `a` at any depth. A field that is
honoured covers those below it only if it ends in `.*`; the other decisions always do. The decision
nearest to a field holds.

A refused field is sent, with a value made from its schema or given in `samples`, and the error
must name it. So must the error or warning for a `removed` one, which older buyers still send.
"""

import json
import re
import tomllib
from functools import cache
from pathlib import Path

import pytest

import adcp_http
from adcp_http.seller import Seller
from tests.seller.buyer import DISPLAY, Buyer, banner, in_days
from tests.seller.fields.walk import fields_of, requests_with
from tests.seller.proposals.negotiator import Negotiator
from tests.support.samples import ACCOUNT

TOOLS = Seller(store="memory://").tools
TABLES = [
    (list(TOOLS) if names == "*" else names.split(), table)
    for file in sorted(Path(__file__).parent.glob("*.toml"))
    for names, table in tomllib.loads(file.read_text()).items()
]
TABLES.sort(key=lambda each: -len(each[0]))  # A table for fewer tools has the last word.


def expand(patterns):
    for pattern in patterns.split():
        if found := re.search(r"\{([^{}]*)\}", pattern):
            choices = (pattern.replace(found[0], each, 1) for each in found[1].split(","))
            yield from dict.fromkeys(expand(" ".join(choices)))
        else:
            yield pattern


def patterns_in(table):
    assert table.keys() <= {"honoured", "refused", "harmless", "removed", "samples"}
    texts = {name: table.get(name, "") for name in ("honoured", "refused")}
    return texts | {"harmless": " ".join(table.get("harmless", ()))}


def decisions_in(table):
    return {path: verdict for verdict, text in patterns_in(table).items() for path in expand(text)}


def tables_of(tool):
    return [table for tools, table in TABLES if tool in tools]


def values_in(tool, name):
    pairs = (pair for table in tables_of(tool) for pair in table.get(name, {}).items())
    return {path: value for paths, value in pairs for path in expand(paths)}


@cache
def fields(tool):
    found = {}
    for release, contract in TOOLS[tool].contracts.items():
        found |= fields_of(release, contract.request_path)
    return found


def spellings(path):
    steps = path.split(".")
    for each in (path, *("**." + ".".join(steps[n:]) for n in range(len(steps)))):
        yield from (each, each + ".*")


@cache
def verdicts(tool):
    """The decision on each field that has one, and the field that it was made for."""
    decided = {k: v for table in tables_of(tool) for k, v in decisions_in(table).items()}
    found, passed_down = {}, {}
    for path in sorted(fields(tool)):
        above = passed_down.get(path.rpartition(".")[0])
        pattern = next((each for each in spellings(path) if each in decided), None)
        if pattern and not (above and above[0] != "honoured" and pattern.startswith("**")):
            found[path] = decided[pattern], path
            covers = decided[pattern] != "honoured" or pattern.endswith(".*")
            passed_down[path] = found[path] if covers else None
        elif above:
            found[path] = passed_down[path] = above
    return found


def decided_as(verdict, tool):
    return [path for path, found in verdicts(tool).items() if found == (verdict, path)]


@pytest.mark.parametrize("tool", TOOLS)
def test_every_field_has_a_decision(tool):
    # A field that holds others needs no decision of its own.
    decided = (path.partition(".ext.")[0] for path in verdicts(tool))
    below = [path for path in decided if not path.endswith(".ext")]
    holders = {"", *(path.rsplit(".", n)[0] for path in below for n in range(path.count(".") + 1))}
    undecided = fields(tool).keys() - verdicts(tool).keys() - holders
    if topmost := sorted(path for path in undecided if path.rpartition(".")[0] in holders):
        pytest.fail(f"Undecided: {' '.join(topmost)}", pytrace=False)


def test_every_decision_is_about_a_field():
    spelt = {tool: {each for path in fields(tool) for each in spellings(path)} for tool in TOOLS}
    for tools, table in TABLES:
        for pattern in " ".join(patterns_in(table).values()).split():
            assert any(path in spelt[tool] for path in expand(pattern) for tool in tools), pattern


def test_a_field_that_is_honoured_is_at_least_named_in_the_code():
    files = (f for f in Path(adcp_http.__file__).parent.rglob("*.py") if f.name != "types.py")
    words = set(re.findall(r"\w+", " ".join(file.read_text() for file in files)))
    honoured = {path for tool in TOOLS for path in decided_as("honoured", tool)}
    assert not {path for path in honoured if path.rpartition(".")[2] not in words}


async def plain_request(tool, buyer):
    """One that succeeds, with an item in each of its lists."""
    match tool:
        case "get_products":
            return {"buying_mode": "brief", "brief": "display", "brand": ACCOUNT["brand"]}
        case "create_media_buy":
            return buyer.order()
        case "buy_products":
            feed = (await buyer.call("list_products"))["feed_version"]
            flight = {"start_time": "asap", "end_time": in_days(30)}
            return {"feed_version": feed, "purchases": [DISPLAY], **flight}
        case "update_media_buy" | "control_media_buy" | "provide_performance_feedback":
            buy = await buyer.buy()
            request = {"media_buy_id": buy["media_buy_id"]}
            if tool == "provide_performance_feedback":
                period = {"start": in_days(-1), "end": in_days(0)}
                return request | {"measurement_period": period, "performance_index": 1}
            request["packages"] = [{"package_id": buy["packages"][0]["package_id"], "budget": 900}]
            is_control = tool == "control_media_buy"
            return request | ({"revision": 1} if is_control else {"new_packages": [DISPLAY]})
        case "request_proposals":
            return {"brief": "Video for $500"}
        case "refine_proposals" | "accept_proposal":
            negotiator = Negotiator(buyer.seller)
            held = await negotiator.held("Video for $500", dates=None)
            named = {"proposal_id": held["proposal_id"]}
            if tool == "accept_proposal":
                return named | {"proposal_terms_digest": held["terms_digest"]}
            return {"refinements": [named | {"action": "revise", "ask": "Audio"}]}
        case "sync_creatives":
            return {"creatives": [banner()]}
        case "validate_input":
            return {"manifest": {"format_kind": "image", "assets": {}}}
        case "sync_accounts":
            opening = {"accounts": [ACCOUNT | {"billing": "operator"}]}
            if buyer.release < "3.2":
                return opening
            await buyer.call(tool, **opening)
            return {"accounts": [{"account": ACCOUNT, "revision": 1}]}
    return {}


def complaints(reply):
    """The text of every error and warning, of the whole request or of one item."""
    if isinstance(reply, list):
        return " ".join(map(complaints, reply))
    return " ".join(
        json.dumps(value) if name in ("adcp_error", "errors", "warnings") else complaints(value)
        for name, value in (reply.items() if isinstance(reply, dict) else ())
    )


@pytest.mark.parametrize(
    "tool", [each for each in TOOLS if decided_as("refused", each) or values_in(each, "removed")]
)
async def test_a_refused_or_removed_field_is_named_in_the_reply(seller, tool):
    removed, faults = values_in(tool, "removed"), []
    samples = values_in(tool, "samples") | removed
    for release, contract in TOOLS[tool].contracts.items():
        buyer, schema = Buyer(seller, release=release), contract.request_path
        envelope = {"account": ACCOUNT, "idempotency_key": "0123456789abcdef"}
        envelope = {name: envelope[name] for name in envelope if name in fields_of(release, schema)}
        base = await plain_request(tool, buyer)
        base.pop("idempotency_key", None)
        refused = [
            path for path in decided_as("refused", tool) if path in fields_of(release, schema)
        ]
        for path in refused + list(removed):
            tried = requests_with(release, schema, base, path, samples)
            request = next(
                (r for r in tried if path in removed or contract.request.is_valid(envelope | r)),
                None,
            )
            if request is None:
                faults.append(f"{release} {path}: no valid request was made: give a sample")
            elif path.rpartition(".")[2] not in (
                said := complaints(await buyer.send(tool, **request))
            ):
                faults.append(f"{release} {path}: not named in {said.strip()[:200] or 'a success'}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
