import re
from pathlib import Path

import adcp_http
from tests.support.docs import examples
from tests.support.programs import ROOT

PAGE = "docs/api.md"


def test_the_page_lists_exactly_the_public_names():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / PAGE).read_text(), re.MULTILINE)
    listed = re.findall(r"`(\w+)[^`]*`", " ".join(first_cells))
    assert sorted(listed) == sorted([*adcp_http.__all__, "app"])


def test_options_of_ones_own_come_from_the_environment_and_the_file(monkeypatch):
    Path("config.toml").write_text('[acme]\nfloor = 7\nrates = "rates.csv"\n')
    monkeypatch.setenv("ACME_REGIONS", "US, CA")
    [script] = examples(PAGE, "python")
    exec(script, page := {})
    options = page["options"]
    assert (options.floor, options.regions) == (7, ("US", "CA"))
    assert options.rates == Path("rates.csv").absolute()
    assert options.origin_of("regions") == "ACME_REGIONS"
