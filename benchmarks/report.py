"""The table of figures and targets, for a terminal and for docs/performance.md."""

import os
import platform
import re
import subprocess
from pathlib import Path

from benchmarks.contenders import LIMIT, OURS, PEERS
from benchmarks.targets import UNITS

BEGIN, END = "<!-- benchmark table -->", "<!-- end of benchmark table -->"
HEADINGS = ["Case", "Unit", OURS, "Limit", *PEERS, "Ratio (target)"]
WIDTHS = [24, 13, 9, 7, 9, 7, 7, 7, 0]


def verdicts(case, results, measure=None):
    targets = (target for target in case.targets if measure in (None, target.measure))
    return list(filter(None, (target.judge(results, case.cells) for target in targets)))


def _figure(result, measure):
    if "error" in result:
        return "failed"
    return f"{result[measure]:,.0f}" if result[measure] >= 100 else f"{result[measure]:.3g}"


def rows(case, results, name):
    """One for each measure."""
    for measure in case.measures:
        figures = {label: _figure(result, measure) for label, result in results.items()}
        columns = [figures.pop(who, "-") for who in (OURS, LIMIT, *PEERS)]
        notes = [verdict.text for verdict in verdicts(case, results, measure)]
        notes += [f"{label}: {figure}" for label, figure in figures.items()]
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


def markdown(cases, run):
    table = [HEADINGS, ["---", "---", *["---:"] * (len(HEADINGS) - 3), "---"]]
    table += [row for case in cases for row in rows(case, run["cases"][case.name], case.title)]
    lines = [f"| {' | '.join(row)} |" for row in table]
    method = f"Medians of {run['rounds']} interleaved rounds, on {run['machine']}."
    key = "A peer too far behind to decide a target gets one round. A dash: it takes no part."
    return "\n".join([*lines, "", method, key])


def publish(page, table):
    text = page.read_text() if page.exists() else "# Performance\n"
    if BEGIN not in text:
        text += f"\n{BEGIN}\n{END}\n"
    before, _, rest = text.partition(BEGIN)
    if END not in rest:
        raise SystemExit(f"{page} has {BEGIN} but no {END} after it: put that back")
    page.write_text(f"{before}{BEGIN}\n{table}\n{END}{rest.partition(END)[2]}")


def machine(with_node):
    cpus = Path("/proc/cpuinfo")
    model = cpus.exists() and re.search(r"model name\s*: (.*)", cpus.read_text())
    parts = [f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"]
    parts += [platform.system(), f"Python {platform.python_version()}"]
    if with_node:
        parts += [f"Node {subprocess.check_output(['node', '--version'], text=True).strip()}"]
    return ", ".join(parts)
