"""The harness, with no peer: right replies pass, wrong ones are caught, and figures are judged."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import chart, report, work
from benchmarks.cases import all_cases
from benchmarks.contenders import LIMIT, MCP, OURS, PEERS, TYPESCRIPT, Setup
from benchmarks.legacy_sse import LegacySse
from benchmarks.stage import Stage
from benchmarks.targets import BEST_PEER, Cell, Target
from benchmarks.wrk import Wrk
from tests.support.programs import ROOT, program

CASES = {case.name: case for case in all_cases()}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_case_gets_right_replies_from_us_and_the_limit(tmp_path):
    for name in "wrk", "nginx", "redis-server":
        program(name)
    program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))
    saved = tmp_path / "results.json"
    options = ["--ours", "--seconds", "0.1", "--rounds", "1", "--save", saved]
    command = [sys.executable, "-m", "benchmarks", *options]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert run.returncode == 0, run.stdout + run.stderr
    results = json.loads(saved.read_text())["cases"]
    for name, case in CASES.items():
        assert results[name].keys() == case.cells.keys() - set(PEERS)
        assert all(
            cell[measure] > 0 for cell in results[name].values() for measure in case.measures
        )


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "kind"), [("stateless", Wrk), ("legacy", LegacySse)])
def test_a_tool_error_is_counted_as_a_wrong_reply(mode, kind):
    program("wrk")
    refused = replace(work.products(3), arguments=work.invalid().arguments)
    cell = Cell(OURS, Setup(mode), refused, connections=2)
    with Stage() as stage:
        server = stage.server(OURS, cell.setup).wait()
        driver = kind(server, cell)
        with pytest.raises(work.Wrong):
            driver.check()
        while not (run := driver.run(0.2))["calls"]:
            pass

    assert run["wrong"] == run["calls"]


def test_a_reply_may_gain_fields_but_not_lose_or_change_one():
    asked = work.products(2)
    reply = json.loads(json.dumps(asked.expected))
    asked.check(reply | {"status": "completed"})
    reply["products"][1]["pricing_options"][0]["fixed_price"] += 1

    with pytest.raises(work.Wrong, match=r"products\[1\].pricing_options\[0\].fixed_price differs"):
        asked.check(reply)
    with pytest.raises(work.Wrong, match="lacks cache_scope"):
        asked.check({"products": asked.expected["products"]})


def test_targets_are_judged_against_the_best_peer():
    results = {
        OURS: {"rate": 900, "p99": 4},
        LIMIT: {"rate": 1000},
        MCP: {"rate": 300, "p99": 20},
        TYPESCRIPT: {"rate": 100, "p99": 10},
    }

    def judge(target, results=results, labels=tuple(results)):
        return target.judge(results, labels)

    assert judge(Target(BEST_PEER, 4)) == ("3.00x best peer (≥ 4: MISSED)", False)
    assert judge(Target(BEST_PEER, at_most=0.5, measure="p99")).text.startswith("0.40x")
    assert judge(Target(LIMIT, at_most=1.2, as_time=True)).met
    assert judge(Target(BEST_PEER, 2), results | {MCP: {"error": "?"}}) == ("mcp failed", False)
    assert judge(Target(BEST_PEER, 2), {OURS: results[OURS]}) is None


def test_publishing_replaces_only_the_table_and_draws_a_bar_for_each_contender(tmp_path):
    figures = {"rate": 1234, "p99": 1, "start": 1, "first": 1, "resident": 1}
    results = {name: dict.fromkeys(case.cells, figures) for name, case in CASES.items()}
    table = report.markdown(CASES.values(), {"cases": results, "rounds": 3, "machine": "a laptop"})
    page = tmp_path / "performance.md"
    frame = "Before\n<!-- speed table -->\n{}\n<!-- end of speed table -->\nAfter\n"
    page.write_text(frame.format("old"))
    report.publish("speed", table, page)

    assert page.read_text() == frame.format(table)
    assert "| With a JWT | calls/s | 1,234 | - | 1,234 | - | 1,234 | 1,234 | 1.00x best" in table
    bars = ElementTree.fromstring(chart.draw(results)).findall(".//{*}rect")
    assert len(bars) == 5 + 5 + 3
