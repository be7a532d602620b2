"""The Lambda handler, in a new process whose working directory is read-only."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import yaml

from tests.operations import agent
from tests.operations.agent import METRICS_TOKEN, SETTINGS
from tests.support import gateway
from tests.support.operating import logged_calls
from tests.support.programs import ROOT
from tests.support.receiver import Receiver
from tests.support.rpc import initialize, tool_call
from tests.support.samples import buy_reply, buy_request, products_request
from tests.support.worker import environment

TEMPLATE = yaml.safe_load((ROOT / "deploy/aws/template.yaml").read_text())
FUNCTION = TEMPLATE["Resources"]["Agent"]["Properties"]
# Like Lambda, it runs nothing between invocations and ends with no clean-up.
RUNTIME = """
import json, os, pkgutil, sys
handler = pkgutil.resolve_name(sys.argv[1])
for line in sys.stdin:
    print(json.dumps(handler(json.loads(line), None)), flush=True)
os._exit(0)
"""
METADATA = "/.well-known/oauth-protected-resource"
KINDS = {
    "REST API": (gateway.rest_api, "/prod"),
    "REST API on a custom domain": (partial(gateway.rest_api, base="/ads", mapped=True), "/ads"),
    "HTTP API": (gateway.http_api, ""),
    "HTTP API with a stage": (partial(gateway.http_api, stage="live"), "/live"),
    "function URL": (gateway.function_url, ""),
}


def deployed_with(parameters):
    """The variables that the template makes of its parameters."""
    values = {name: each.get("Default") for name, each in TEMPLATE["Parameters"].items()}
    values |= {"Server": SETTINGS["MCP_SERVER"]} | parameters
    variables = FUNCTION["Environment"]["Variables"]
    return {name: values[each["Ref"]] for name, each in variables.items() if type(each) is dict}


class Instance:
    def __init__(self, folder, **variables):
        self.folder, self.log_file = folder / "task", folder / "log"
        self.folder.mkdir(mode=0o555, exist_ok=True)
        fixed = {k: v for k, v in FUNCTION["Environment"]["Variables"].items() if type(v) is str}
        command = [sys.executable, "-c", RUNTIME, FUNCTION["Handler"]]
        if os.geteuid() == 0 and shutil.which("setpriv"):  # or root could write all the same
            command = ["setpriv", "--bounding-set=-dac_override", *command]
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=environment(**fixed | SETTINGS | variables),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __call__(self, event):
        print(json.dumps(event), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        assert reply, self.log_file.read_text()
        return json.loads(reply)

    def call(self, name, arguments, kind=gateway.http_api):
        return gateway.content(self(kind(tool_call(name, arguments))))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert not list(self.folder.iterdir())


@pytest.fixture(scope="module")
def storeless(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("lambda")) as instance:
        yield instance


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_event_is_answered(storeless, name):
    kind, prefix = KINDS[name]
    seen = storeless.call("get_products", products_request(), kind)["ext"]["seen"]
    assert (seen["ip"], seen["base_url"]) == (gateway.CLIENT, f"https://{gateway.HOST}{prefix}")
    assert logged_calls(storeless.log_file.read_text())[-1]["request_id"] == seen["request_id"]
    card = storeless(kind(None, "/.well-known/agent-card.json", token=None))
    assert f'"https://{gateway.HOST}{prefix}/a2a"' in card["body"]
    assert storeless(kind(None, "/ready/", token=None))["statusCode"] == 200
    assert storeless(kind(tool_call("get_products"), token=None))["statusCode"] == 401


@pytest.mark.parametrize("event", [{"key1": "value1"}, {"requestContext": {"elb": {}}}])
@pytest.mark.slow
def test_another_kind_of_event_is_refused(tmp_path, event):
    with Instance(tmp_path) as instance, pytest.raises(AssertionError, match="takes API Gateway"):
        instance(event)


def test_the_template_can_set_up_oauth_and_clients_find_it(tmp_path):
    issuer, origin = "http://127.0.0.1:1", f"https://{gateway.HOST}"
    given = {"JwtIssuer": issuer, "JwtAudience": f"{origin}/mcp"}
    with Instance(tmp_path, **deployed_with(given)) as instance:
        challenge = instance(gateway.http_api(initialize(), token=None))["headers"]
        assert f'"{origin}{METADATA}/mcp"' in challenge["www-authenticate"]
        assert "max-age=31536000" in challenge["strict-transport-security"]
        for event, prefix in [
            (gateway.http_api(None, f"{METADATA}/mcp", token=None), ""),
            (gateway.rest_api(None, f"{METADATA}/prod/mcp", token=None), "/prod"),
            (gateway.rest_api(None, f"{METADATA}/prod/mcp", base="", token=None), "/prod"),
        ]:
            found = json.loads(instance(event)["body"])
            assert found["resource"] == f"{origin}{prefix}/mcp"
            assert found["authorization_servers"] == [issuer]


def test_a_base_path_that_the_event_leaves_out_is_advertised(tmp_path):
    kinds = [kind for name, (kind, _) in KINDS.items() if "custom" not in name]
    kinds.append(partial(gateway.rest_api, base="/sales", mapped=True))
    settings = deployed_with({"AuthTokens": SETTINGS["MCP_AUTH_TOKENS"], "BasePath": "/sales"})
    with Instance(tmp_path, **settings) as instance:
        for kind in kinds:
            card = instance(kind(None, "/.well-known/agent-card.json", token=None))
            assert json.loads(card["body"])["url"] == f"https://{gateway.HOST}/sales/a2a"


def test_it_keeps_no_session_and_holds_no_stream(storeless):
    reply = storeless(gateway.http_api(initialize()))
    assert reply["statusCode"] == 200 and "mcp-session-id" not in reply["headers"]
    assert storeless(gateway.http_api(None))["statusCode"] == 405


def test_progress_arrives_with_the_result(storeless):
    call = tool_call("get_products", products_request(ext={"progress": "half"}), progressToken=1)
    body = storeless(gateway.rest_api(call))["body"]
    assert body.index("half") < body.index('"isError":false')


def test_with_no_store_a_mutation_is_refused_before_it_runs(storeless, tmp_path):
    gate = agent.Gate(tmp_path / "gate")
    gate.open()
    error = storeless.call("create_media_buy", buy_request(ext=gate.ext))["adcp_error"]
    assert error["code"] == "CONFIGURATION_ERROR" and "MCP_STORE_URL" in error["message"]
    assert not gate.is_reached()
    keyed = products_request(idempotency_key="k" * 20)
    assert storeless.call("get_products", keyed)["products"]


@pytest.mark.parametrize("url", ["memory://", "sqlite:///{}/writable.db"])
@pytest.mark.slow
def test_a_store_that_dies_with_the_instance_takes_no_booking(tmp_path, url):
    with Instance(tmp_path, MCP_STORE_URL=url.format(tmp_path)) as instance:
        error = instance.call("create_media_buy", buy_request())["adcp_error"]
    assert "MCP_STORE_URL" in error["message"]


def test_missing_credentials_never_mean_open(tmp_path):
    with Instance(tmp_path, MCP_AUTH_TOKENS="") as instance:
        reply = instance(gateway.http_api(tool_call("get_products", products_request())))
    assert reply["statusCode"] == 503 and "MCP_AUTH_TOKENS" in reply["body"]


@pytest.mark.slow
def test_a_second_instance_replays_the_booking_of_the_first(tmp_path, postgresql_server):
    url, buy = postgresql_server.fresh_url(), buy_request()
    settings = {"MCP_STORE_URL": url, "MCP_METRICS_TOKEN": METRICS_TOKEN}
    sessions = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"

    def connections():
        return set(postgresql_server.sql(f"{sessions} AND pid <> pg_backend_pid()", url).split())

    with Instance(tmp_path, **settings) as first:
        booked = first.call("create_media_buy", buy)
        cold = connections()
        first.call("create_media_buy", buy_request())
        assert cold and cold == connections()
    with Instance(tmp_path, **settings) as second:
        assert second.call("create_media_buy", buy, gateway.rest_api) == booked | {"replayed": True}
        metrics = second(gateway.http_api(None, "/metrics", token=METRICS_TOKEN))["body"]
    assert 'adcp_calls_total{outcome="completed",tool="create_media_buy"} 2.0' in metrics


@pytest.mark.slow
async def test_the_schedule_sends_webhooks(tmp_path, redis_url):
    settings = {"MCP_STORE_URL": redis_url, "MCP_OUTBOUND_LOOPBACK_ONLY": "true"}
    with Receiver() as receiver, Instance(tmp_path, **settings) as instance:
        hook = {"url": receiver.url, "operation_id": "op"}
        buy = buy_request(push_notification_config=hook, ext={"hand_off": True})
        task = instance.call("create_media_buy", buy)
        approver = agent.build(redis_url)  # It may not send to loopback, so the webhook waits.
        await approver.tasks.complete(task["task_id"], buy_reply())
        await approver.close()
        counts = instance({"source": "aws.events", "detail-type": "Scheduled Event", "detail": {}})
    assert counts == {"delivered": 1, "retrying": 0, "dead": 0}
    assert receiver.accepted[0].json["task_id"] == task["task_id"]


@pytest.mark.slow
def test_the_schedule_runs_a_job_once_and_sends_what_it_queued(tmp_path, redis_url):
    event = {"source": "aws.events", "detail-type": "Scheduled Event", "detail": {}}
    settings = {
        "MCP_STORE_URL": redis_url,
        "MCP_OUTBOUND_LOOPBACK_ONLY": "true",
        "MCP_SERVER": "hourly:server",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}",
    }
    with Receiver() as receiver:
        (tmp_path / "hourly.py").write_text(
            "from adcp_http import AdcpServer\n"
            "server = AdcpServer('hourly', '1')\n"
            "@server.every(seconds=3600)\n"
            "async def report(ctx):\n"
            f"    await ctx.send_webhook({{'url': {receiver.url!r}}}, {{}})\n"
        )
        with Instance(tmp_path, **settings) as one, Instance(tmp_path, **settings) as two:
            first, second = one(event), two(event)
    assert first == {"delivered": 1, "retrying": 0, "dead": 0, "jobs": {"report": "completed"}}
    assert second == {"delivered": 0, "retrying": 0, "dead": 0}
    assert len(receiver.requests) == 1
