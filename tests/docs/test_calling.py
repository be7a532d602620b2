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
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = environment(PATH=path, ADCP_AUTH_TOKEN="")
    [script] = examples(PAGE, "sh")
    with Worker(tmp_path) as worker:
        command = ["sh", "-ec", script.replace("8000", str(worker.port))]
        printed = subprocess.check_output(command, env=env, text=True)
    assert (printed.count("products:\n"), printed.count('"products": [')) == (2, 1)
