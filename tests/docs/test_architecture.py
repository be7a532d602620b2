import re

from tests.support.programs import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
PACKAGE = ROOT / "adcp_http"


def test_every_file_that_the_page_names_exists():
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert len(named) > 40
    assert [
        name for name in named if not ((PACKAGE / name).exists() or (ROOT / name).exists())
    ] == []


def test_every_part_of_the_package_has_a_place_on_the_page():
    parts = [p.name + "/" * p.is_dir() for p in PACKAGE.iterdir() if p.suffix in ("", ".py")]
    assert [part for part in parts if part[0] != "_" and f"`{part}`" not in PAGE] == []
