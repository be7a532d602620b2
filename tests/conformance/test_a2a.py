"""The official clients, in A2A mode, against the reference seller."""

import json
import os
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import pytest

from tests.conformance.storyboards import run_isolated, sdk_folder
from tests.support.a2a import TOKENS, A2a
from tests.support.a2a_agent import build
from tests.support.official_client import official_client
from tests.support.programs import program
from tests.support.receiver import Receiver
from tests.support.samples import ACCOUNT, buy_reply, buy_request, products_request
from tests.support.stores import until
from tests.support.worker import Worker

# The SDKs block for seconds on their schemas, and then miss that an idle connection was closed.
PATIENT = ["--timeout-keep-alive", "600"]


@pytest.fixture(scope="module")
def seller(tmp_path_factory):
    with Worker(tmp_path_factory.mktemp("seller"), flags=PATIENT, MCP_AUTH_TOKENS=TOKENS) as seller:
        yield seller


@asynccontextmanager
async def a2a_sdk(url):
    from a2a.client import ClientConfig, create_client
    from a2a.types import SendMessageRequest
    from google.protobuf.json_format import MessageToDict, ParseDict

    async def call(tool, request):
        message = ParseDict(A2a(None).message(tool, request), SendMessageRequest())
        events = [event async for event in client.send_message(message)]
        return MessageToDict(events[-2].artifact_update.artifact.parts[0].data)

    headers = {"Authorization": "Bearer ann-token"}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        client = await create_client(url, ClientConfig(httpx_client=http))
        yield call


@asynccontextmanager
async def python_sdk(url, version=None):
    async with official_client(url, "a2a", "ann-token", force_a2a_version=version) as (_, call):
        yield call


@contextmanager
def typescript_buyer(url, **settings):
    settings["adcpVersion"] = "3.1"  # Its default is a beta, which an agent must be set to serve.
    script = Path(__file__).with_name("a2a_buyer.cjs")
    command = [program("node"), script, sdk_folder(), url, "ann-token", json.dumps(settings)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(*line):
        print(json.dumps(line), file=node.stdin, flush=True)
        return json.loads(node.stdout.readline())

    with subprocess.Popen(command, env={"PATH": os.environ["PATH"]}, **pipes) as node:
        yield run


@asynccontextmanager
async def typescript_sdk(url):
    async def call(tool, request):
        result = run("executeTask", tool, request)
        assert result["success"], result
        return result["data"]

    with typescript_buyer(url) as run:
        yield call


@pytest.mark.parametrize(
    "buyer",
    [
        a2a_sdk,
        pytest.param(python_sdk, marks=pytest.mark.slow),
        pytest.param(
            lambda url: python_sdk(url + "/a2a", "0.3"), id="python_sdk_0.3", marks=pytest.mark.slow
        ),
        pytest.param(typescript_sdk, marks=pytest.mark.slow),
    ],
)
async def test_a_buy_goes_from_discovery_to_delivery(seller, buyer):
    async with buyer(seller.url) as call:
        assert "media_buy" in (await call("get_adcp_capabilities", {}))["supported_protocols"]
        product = (await call("get_products", products_request()))["products"][0]
        package = {
            "product_id": product["product_id"],
            "pricing_option_id": product["pricing_options"][0]["pricing_option_id"],
            "budget": 5000,
        }
        bought = await call("create_media_buy", buy_request(packages=[package]))
        ours = {"account": ACCOUNT, "media_buy_ids": [bought["media_buy_id"]]}
        [buy] = (await call("get_media_buys", ours))["media_buys"]
        [delivery] = (await call("get_media_buy_delivery", ours))["media_buy_deliveries"]
    assert buy["total_budget"] == 5000
    assert delivery["media_buy_id"] == bought["media_buy_id"]


@pytest.mark.slow
async def test_the_typescript_sdk_reads_the_push_that_ends_a_hand_off(tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    settings = {"MCP_STORE_URL": store, "MCP_AUTH_TOKENS": TOKENS, "MCP_OUTBOUND_LOOPBACK_ONLY": 1}
    with (
        Worker(
            tmp_path, flags=PATIENT, MCP_SERVER="tests.support.a2a_agent:server", **settings
        ) as agent,
        Receiver() as receiver,
        typescript_buyer(
            agent.url,
            webhookUrlTemplate=receiver.url + "/{task_type}/{operation_id}",
            keys=httpx.get(agent.url + "/.well-known/jwks.json", trust_env=False).json()["keys"],
        ) as run,
    ):
        run("getCapabilities")  # Else the SDK registers its own probe under the buy's id.
        submitted = run("executeTask", "create_media_buy", buy_request(context={"hand_off": 1}))
        assert submitted["status"] == "submitted", submitted
        back_office = build(store=store)
        await back_office.tasks.complete(
            submitted["data"]["task_id"], buy_reply(media_buy_id="mb_1")
        )
        await back_office.close()
        await until(lambda: receiver.accepted)
        [pushed] = receiver.accepted
        *_, tool, operation = pushed.url.split("/")
        received = {"rawBody": pushed.body.decode(), "headers": pushed.headers}
        route = {
            "taskType": tool,
            "operationId": operation,
            "requestMethod": "POST",
            "requestUrl": pushed.url,
        }
        parsed = run("verifyAndParseWebhook", received | route)
    assert parsed["ok"], parsed
    assert (parsed["metadata"]["status"], parsed["result"]["media_buy_id"]) == ("completed", "mb_1")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_storyboards_about_the_envelope_pass_over_a2a(tmp_path):
    only = "capability_discovery,error_compliance,idempotency,security_baseline"
    score = run_isolated("3.1", tmp_path, "--protocol", "a2a", "--only", only)
    assert score.complete and not score.failures, score.failures
    assert score.passed >= 15
    assert any("POST /a2a" in log.read_text() for log in tmp_path.rglob("worker-*.log"))
