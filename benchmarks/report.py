"""The table of figures and targets, for a terminal and for docs/performance.md."""

import os
import platform
import re
import subprocess
from pathlib import Path

from benchmarks.contenders import LIMIT, OURS, PEERS
from benchmarks.targets import UNITS
from tests.support.programs import ROOT

HEADINGS = ["Case", "Unit", OURS, "Limit", *PEERS, "Ratio (target)"]
WIDTHS = [24, 13, 9, 7, 9, 7, 7, 7, 0]


def verdicts(case, results, measure=None):
    targets = (target for target in case.targets if measure in (None, target.measure))
    return list(filter(None, (target.judge(results, case.cells) for target in targets)))


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def rows(case, results, name):
    """One for each measure."""
    for measure in case.measures:
        figures = {
            label: "failed" if "error" in result else figure(result[measure])
            for label, result in results.items()
        }
        columns = [figures.pop(who, "-") for who in (OURS, LIMIT, *PEERS)]
        notes = [verdict.text for verdict in verdicts(case, results, measure)]
        notes += [f"{label}: {text}" for label, text in figures.items()]
        yield [name, UNITS[measure], *columns, "; ".join(notes)]


def terminal_line(row, cpu="CPU µs"):
    name, *figures, notes = row
    columns = (text.rjust(width) for text, width in zip(figures, WIDTHS[1:], strict=False))
    return f"{name:{WIDTHS[0]}} {' '.join(columns)} {cpu:>7}  {notes}"


def terminal_lines(case, results):
    """With our CPU time per call, which a busy machine disturbs less than the rate."""
    for row in rows(case, results, case.name):
        cpu = results[OURS].get("cpu") if row[1] == UNITS["rate"] else None
        yield terminal_line(row, f"{cpu:,.0f}" if cpu else "")
    for label, result in results.items():
        if "error" in result:
            yield f"    {label} failed: {result['error']}"


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(cases, run):
    found = [row for case in cases for row in rows(case, run["cases"][case.name], case.title)]
    method = f"Medians of {run['rounds']} interleaved rounds, on {run['machine']}."
    key = "A peer too far behind to decide a target gets one round. A dash: it takes no part."
    return "\n".join([table(HEADINGS, found), "", method, key])


def publish(name, text, page=ROOT / "docs/performance.md"):
    begin, end = f"<!-- {name} table -->", f"<!-- end of {name} table -->"
    before, _, rest = page.read_text().partition(begin)
    if end not in rest:
        raise SystemExit(f"{page} needs {begin}, and {end} after it: put them back")
    page.write_text(f"{before}{begin}\n{text}\n{end}{rest.partition(end)[2]}")


def machine(with_node=False):
    cpus = Path("/proc/cpuinfo")
    model = cpus.exists() and re.search(r"model name\s*: (.*)", cpus.read_text())
    parts = [f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"]
    parts += [platform.system(), f"Python {platform.python_version()}"]
    if with_node:
        parts += [f"Node {subprocess.check_output(['node', '--version'], text=True).strip()}"]
    return ", ".join(parts)
