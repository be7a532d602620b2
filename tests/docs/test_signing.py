import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from adcp_http import HttpTransportOptions
from adcp_http.signing.buyers import Buyers
from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.worker import Worker, environment

PAGE = "docs/signing.md"


@pytest.mark.slow
def test_the_key_that_the_page_makes_lets_its_buyer_in(tmp_path):
    [script], [command] = examples(PAGE, "python"), examples(PAGE, "sh")
    exec(script, {})
    Path("config.toml").write_text(examples(PAGE, "toml")[0])
    with Worker(tmp_path) as seller:
        program, *arguments = shlex.split(command.replace("http://127.0.0.1:8000", seller.url))
        call = [Path(sys.executable).with_name(program), *arguments]
        signed = subprocess.run(call, env=environment(), capture_output=True, text=True)
        unsigned = subprocess.run(call[:-2], env=environment(), capture_output=True, text=True)
    assert signed.returncode == 0, signed.stderr
    assert unsigned.returncode != 0


def test_the_full_buyer_is_accepted():
    Path("config.toml").write_text(examples(PAGE, "toml")[1])
    options = HttpTransportOptions()
    Buyers(options)
    assert [buyer.caller for buyer in options.signing_buyers] == list(options.auth_tokens)


def test_the_page_lists_every_error_code():
    source = "".join(path.read_text() for path in (ROOT / "adcp_http/signing").glob("*.py"))
    steps = set(re.findall(r'failure\(\s*"(\w+)"', source))
    assert len(steps) > 10
    assert steps <= set(re.findall(r"`…_(\w+)`", (ROOT / PAGE).read_text()))
