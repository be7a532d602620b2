import re
from pathlib import Path

from adcp_http import HttpTransportOptions
from tests.docs.options_page import PAGE, render
from tests.support.programs import ROOT

EXAMPLE = ROOT / "config/example.toml"


def test_the_page_matches_the_model():
    assert PAGE.read_text() == render(), "run `make docs`"


def test_the_example_as_shipped_changes_nothing():
    example = HttpTransportOptions(config_file=EXAMPLE).model_dump(exclude={"config_file"})
    assert example == HttpTransportOptions().model_dump(exclude={"config_file"})


def test_every_line_of_the_example_works_when_uncommented():
    text, count = re.subn(r"^#(?=\w+ = )", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    Path("config.toml").write_text(text)
    options = HttpTransportOptions()
    given = [n for n in HttpTransportOptions.model_fields if " in config" in options.origin_of(n)]
    assert len(given) == count > 15
