import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.worker import Worker, environment

PAGE = "docs/calling.md"


@pytest.mark.slow
def test_every_call_succeeds(tmp_path):
    [make_key] = examples(PAGE, "python")
    exec(make_key, {})
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = environment(PATH=path, ADCP_AUTH_TOKEN="")
    outputs = []
    for script, buyers in zip(
        examples(PAGE, "sh"), ["", Path("buyers.json").read_text()], strict=True
    ):
        with Worker(tmp_path, MCP_SIGNING_BUYERS=buyers) as worker:
            command = ["sh", "-ec", script.replace("8000", str(worker.port))]
            outputs.append(subprocess.check_output(command, env=env, text=True))
    plain, signed = outputs
    assert (plain.count("products:\n"), plain.count('"products": [')) == (2, 1)
    assert "media_buys: []" in signed
