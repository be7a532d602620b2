import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.worker import environment


@pytest.mark.slow
def test_the_pages_tests_pass_with_no_warning_and_leave_no_file():
    seller, tests = examples("docs/testing.md", "python")
    Path("seller.py").write_text(seller)
    Path("test_seller.py").write_text(tests)
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-Werror", "-pno:cacheprovider"]
    only_pytest = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    ran = subprocess.run(command, env=only_pytest, capture_output=True, text=True)
    assert "4 passed in" in ran.stdout, ran.stdout
    assert {path.name for path in Path().iterdir()} == {"seller.py", "test_seller.py"}
