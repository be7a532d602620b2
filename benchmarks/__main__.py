"""Times adcp-http beside its peers, and holds the ratios against the targets.

Fails if a reply is wrong or a contender breaks. A missed target is reported, and is no failure.
"""

import json
import shutil
import sys
import time
from argparse import ArgumentParser
from pathlib import Path

from benchmarks import chart, report
from benchmarks.cases import all_cases
from benchmarks.contenders import HOME
from benchmarks.runner import run_case
from benchmarks.stage import Stage
from tests.support.programs import ROOT


def _options(names):
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="CASE", help="of %(choices)s")
    add("--ours", action="store_true", help="only us and the limit: no peer is installed or run")
    add("--seconds", type=float, default=1, help="the length of a run (default: 1)")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--warm", type=float, default=12, help="seconds to warm each Node process (default: 12)")
    add("--save", type=Path, default=HOME / "results.json", metavar="FILE")
    add("--update", action="store_true", help="keep the saved results of the cases not run")
    add("--publish", action="store_true", help="write docs/performance.md's table and the chart")
    options = parser.parse_args()
    if options.seconds < 0.1 or options.rounds < 1:
        parser.error("give at least 0.1 seconds and one round")
    if options.publish and (options.ours or (options.only != names and not options.update)):
        parser.error("--publish needs every case and peer: drop --ours, and add --update to --only")
    needed = ["wrk"] if options.ours else ["wrk", "node", "npm"]
    if absent := [name for name in needed if not shutil.which(name)]:
        parser.error(f"install {' and '.join(absent)} first")
    return options


def _publish(cases, run):
    for case in cases:
        results = run["cases"].get(case.name, {})
        if results.keys() != case.cells.keys() or any("error" in r for r in results.values()):
            sys.exit(f"Not published: run --only {case.name} --update again, with every peer")
    report.publish("benchmark", report.markdown(cases, run))
    (ROOT / "docs/speed.svg").write_text(chart.draw(run["cases"]))


def main():
    cases, start = all_cases(), time.monotonic()
    options = _options([case.name for case in cases])
    chosen = [case for case in cases if case.name in options.only]
    kept = options.update and options.save.exists()
    results = json.loads(options.save.read_text())["cases"] if kept else {}
    run = {"machine": report.machine(not options.ours), "rounds": options.rounds, "cases": results}
    options.save.parent.mkdir(parents=True, exist_ok=True)
    print(report.terminal_line(report.HEADINGS))
    with Stage() as stage:
        for number, case in enumerate(chosen, 1):
            results[case.name] = run_case(stage, case, options)
            print(*report.terminal_lines(case, results[case.name]), sep="\n", flush=True)
            options.save.write_text(json.dumps(run, indent=1))
            later = (cell for case in chosen[number:] for cell in case.cells.values())
            stage.keep_only((cell.contender, cell.setup) for cell in later)
    met = [verdict.met for case in chosen for verdict in report.verdicts(case, results[case.name])]
    took = time.monotonic() - start
    print(f"\n{met.count(True)} targets met, {met.count(False)} missed, in {took:.0f} s")
    if options.publish:
        _publish(cases, run)
    return int(any("error" in cell for case in chosen for cell in results[case.name].values()))


if __name__ == "__main__":
    sys.exit(main())
