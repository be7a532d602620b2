import subprocess
import sys

import pytest

from tests.support.docs import examples
from tests.support.programs import ROOT


@pytest.mark.parametrize("page", ["docs/bookings.md", "docs/documents.md", "docs/tasks.md"])
@pytest.mark.slow
def test_the_script_prints_what_the_page_shows(page):
    (script,) = examples(page, "python")
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert [ran.stdout] == examples(page, "text"), ran.stderr


@pytest.mark.slow
def test_the_commands_exist():
    """Small runs of both are in tests/chaos."""
    (commands,) = examples("docs/bookings.md", "sh")
    for command in commands.splitlines():
        arguments = [sys.executable, *command.split()[1:], "--help"]
        assert b"--store" in subprocess.run(arguments, cwd=ROOT, capture_output=True).stdout
