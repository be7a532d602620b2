import json
import subprocess

from tests.support.a2a import data_of
from tests.support.docs import examples
from tests.support.programs import program
from tests.support.worker import Worker, environment


def test_curl_reads_the_card_and_calls_a_skill(tmp_path):
    program("curl")
    [script] = examples("docs/a2a.md", "sh")
    with Worker(tmp_path) as worker:
        script = script.replace("8000", str(worker.port))
        out = subprocess.check_output(
            ["sh", "-ec", script], env=environment(no_proxy="*"), text=True
        )
    card, end = json.JSONDecoder().raw_decode(out)
    assert card["url"] == worker.url + "/a2a"
    assert data_of(json.loads(out[end:])["result"]["task"])["products"]
