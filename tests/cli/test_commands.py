"""`unsettled` and `webhooks`."""

import asyncio
import json
from pathlib import Path

import pytest

from adcp_http import AuthInfo
from tests.operations import agent
from tests.support.operating import run_here
from tests.support.receiver import Receiver
from tests.support.samples import buy_reply, buy_request

BUYER = AuthInfo("acme\x1b[2J")


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("MCP_SERVER", agent.NAME)
    monkeypatch.setenv("MCP_OUTBOUND_LOOPBACK_ONLY", "true")

    def command(*arguments):
        monkeypatch.setattr(agent, "server", agent.build())
        return run_here(capsys, *arguments)

    return command


def on_server(work):
    async def run():
        server = agent.build()
        try:
            return await work(server)
        finally:
            await server.close()

    return asyncio.run(run())


def buy(request):
    return on_server(lambda s: s.invoke("create_media_buy", request, BUYER)).structured_content


@pytest.fixture
def unknown(command):
    """A request whose handler crashed, and the id of its outcome."""
    request = buy_request(ext={"crash_unless": "mended"})
    assert buy(request)["adcp_error"]["code"] == "SERVICE_UNAVAILABLE"
    Path("mended").touch()
    assert buy(request)["adcp_error"]["code"] == "IDEMPOTENCY_IN_FLIGHT"
    [outcome] = json.loads(command("unsettled", "list", "--json")[1])
    return request, outcome["id"]


def test_a_released_call_runs_again(command, unknown):
    request, id = unknown
    listed = command("unsettled", "list")[1]
    assert id in listed and "it raised RuntimeError" in listed and "\x1b" not in listed
    assert command("unsettled", "release", id)[0] == 0
    assert buy(request).keys() & {"media_buy_id", "replayed"} == {"media_buy_id"}
    assert command("unsettled", "list")[1].startswith("No outcome is unknown in <Store sqlite")


@pytest.mark.parametrize(("flags", "kept"), [([], 1), (["--drop-writes"], 0)])
def test_an_accepted_call_replays_the_reply_given(command, unknown, flags, kept):
    request, id = unknown
    text = json.dumps(buy_reply(media_buy_id="mb_1"), indent=1).replace("\n", "\r\n")
    Path("reply.json").write_text(text, "utf-8-sig")
    assert command("unsettled", "accept", id, "--reply", "reply.json", *flags)[0] == 0
    assert buy(request)["media_buy_id"] == "mb_1"
    page = on_server(lambda server: server.store_for(BUYER.principal).list("media_buys"))
    assert len(page.items) == kept


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (None, "with --reply FILE"),
        ("{", "not valid JSON"),
        ("null", "must hold a JSON object"),
        ('{"media_buy_id": 1}', "not valid"),
        ('{"errors": [{"code": "X", "message": "x"}]}', "is an error"),
    ],
)
def test_a_bad_reply_settles_nothing(command, unknown, reply, problem):
    Path("reply.json").write_text(reply or "")
    flags = ["--reply", "reply.json"] if reply else []
    status, _, err = command("unsettled", "accept", unknown[1], *flags)
    assert status == 1 and problem in err and len(err.splitlines()) == 1
    assert unknown[1] in command("unsettled", "list")[1]


def test_a_call_that_must_wait_its_turn_is_not_taken_for_one_to_release(command, monkeypatch):
    terms = {"proposal_id": "prop_1", "total_budget": {"amount": 1000, "currency": "USD"}}
    request = buy_request(**terms, ext={"crash_unless": "mended"})
    buy({name: value for name, value in request.items() if name != "packages"})
    [outcome] = json.loads(command("unsettled", "list", "--json")[1])
    Path("reply.json").write_text(json.dumps(buy_reply()))

    async def accept_out_of_turn(server):
        async with server.turn(BUYER.principal, proposal_id="prop_1"):
            monkeypatch.setenv("MCP_TURN_WAIT_SECONDS", "0.01")
            words = "unsettled", "accept", outcome["id"], "--reply", "reply.json"
            return await asyncio.to_thread(command, *words)

    status, _, err = on_server(accept_out_of_turn)
    assert status == 1 and "still running" in err and "release" not in err.lower()
    assert outcome["id"] in command("unsettled", "list")[1]


@pytest.mark.parametrize("words", ["unsettled release", "unsettled accept", "webhooks retry"])
def test_an_unknown_id_fails(command, words):
    buy(buy_request())
    status, _, err = command(*words.split(), "nope")
    assert status == 1 and "'nope'" in err


@pytest.mark.parametrize("words", ["unsettled list", "webhooks rotate-key --compromised"])
def test_the_wrong_folder_is_not_mistaken_for_the_agents(command, words):
    status, _, err = command(*words.split())
    assert status == 1 and "run this from the agent's folder" in err
    assert not Path(".adcp").exists()


def test_a_store_in_memory_is_not_mistaken_for_the_agents(command, monkeypatch):
    monkeypatch.setenv("MCP_STORE_URL", "memory://")
    status, _, err = command("unsettled", "list")
    assert status == 1 and "MCP_STORE_URL" in err


@pytest.mark.parametrize("everything", [False, True])
def test_a_dead_letter_is_listed_and_sent_again(command, everything):
    with Receiver(409) as receiver:
        hook = {"url": receiver.url, "operation_id": "op"}
        task = buy(buy_request(push_notification_config=hook, ext={"hand_off": True}))
        on_server(lambda server: server.tasks.complete(task["task_id"], buy_reply()))
        assert command("webhooks", "drain")[1] == "0 delivered, 0 retrying, 0 dead\n"
        [letter] = json.loads(command("webhooks", "list", "--json")[1])
        assert letter["task_id"] == task["task_id"]
        retried = command("webhooks", "retry", "--all" if everything else letter["id"])
    assert retried[:2] == (0, "1 delivered, 0 retrying, 0 dead\n")
    assert receiver.accepted[0].json["task_id"] == task["task_id"]
    assert command("webhooks", "list", "--json")[1] == "[]\n"


@pytest.mark.parametrize(
    ("words", "field"),
    [
        ("unsettled release ID", "released"),
        ("unsettled accept ID --reply reply.json", "accepted"),
        ("webhooks retry --all", "delivered"),
        ("webhooks drain", "delivered"),
        ("webhooks rotate-key", "kid"),
        ("operators remove ann", "removed"),
        ("store new-key", "key"),
        ("jobs run", None),
    ],
)
def test_a_command_that_changes_something_gives_json(command, unknown, words, field):
    Path("reply.json").write_text(json.dumps(buy_reply()))
    if "ann" in words:
        command("operators", "add", "ann", "--json")
    status, out, _ = command(*words.replace("ID", unknown[1]).split(), "--json")
    result = json.loads(out)
    assert status == 0 and (field in result if field else set(result.values()) <= {"completed"})


def test_rotation_keeps_the_old_key_unless_it_is_compromised(command):
    def published():
        return {key["kid"] for key in on_server(lambda server: server.webhooks.jwks())["keys"]}

    first = published()
    second = command("webhooks", "rotate-key")[1].strip()
    assert published() == first | {second} != first
    third = command("webhooks", "rotate-key", "--compromised")[1].strip()
    assert published() == {third}
