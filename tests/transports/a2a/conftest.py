import pytest

from tests.support.a2a import TOKENS, A2a, serving
from tests.support.a2a_agent import Gate, build
from tests.support.receiver import Receiver
from tests.support.worker import Worker


@pytest.fixture(params=["0.3", "1.0"])
def version(request):
    return request.param


@pytest.fixture
def server():
    return build()


@pytest.fixture
async def http(server):
    async with serving(server) as http:
        yield http


@pytest.fixture
def ann(http, version):
    return A2a(http, version)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def gate(tmp_path):
    gate = Gate.in_folder(tmp_path)
    yield gate
    gate.open()


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    settings = {"MCP_AUTH_TOKENS": TOKENS, "MCP_OUTBOUND_LOOPBACK_ONLY": "true"}
    folder = tmp_path_factory.mktemp("a2a")
    with Worker(folder, MCP_SERVER="tests.support.a2a_agent:server", **settings) as worker:
        yield worker
