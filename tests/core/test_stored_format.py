"""Stored data must open in every later release, so stored_format.json is never rewritten."""

import hashlib
import json
from pathlib import Path

import pytest

from adcp_http import AdcpError
from adcp_http.core.idempotency.claims import fingerprint_of
from adcp_http.store import Put
from tests.support.bookings import ask, book, buy, code
from tests.support.samples import buy_reply

STORED = json.loads(Path(__file__).with_name("stored_format.json").read_text())


def request_for(name):
    return {
        "idempotency_key": f"a-key-of-some-length-{name}",
        "account": {"brand": {"domain": "buyer.example"}, "operator": "agency.example"},
        "brand": {"domain": "buyer.example"},
        "start_time": "asap",
        "end_time": "2099-01-31T00:00:00Z",
        "packages": [{"product_id": "video", "pricing_option_id": "cpm", "budget": 1000}],
        "po_number": name,
    }


@pytest.fixture
async def server(on_sqlite):
    server = on_sqlite(book)
    await server.store.commit([Put(key, value.encode()) for key, value in STORED.items()])
    return server


async def test_a_stored_reply_replays_and_its_documents_are_found(server):
    reply = await buy(server, request_for("booked"))
    assert (reply["media_buy_id"], reply["replayed"]) == ("mb_1", True)
    page = await server.store_for("alice").list("buys", where={"status": "active"})
    assert page.items == [{"n": "booked"}, {"n": "task"}]


async def test_a_stored_claim_still_fences_and_can_be_settled(server):
    assert code(await buy(server, request_for("unknown"))) == "IDEMPOTENCY_IN_FLIGHT"
    (outcome,) = await server.unsettled.list()
    await server.unsettled.accept(outcome.id, buy_reply(media_buy_id="mb_2"))
    assert (await buy(server, request_for("unknown")))["media_buy_id"] == "mb_2"
    assert await server.store_for("alice").get("buys", "unknown") == {"n": "unknown"}


async def test_a_stored_task_is_listed_and_can_be_completed(server):
    request = {"account": request_for("task")["account"], "filters": {"status": "submitted"}}
    (listed,) = (await ask(server, "list_tasks", request))["tasks"]
    assert (await server.tasks.get(listed["task_id"])).request == request_for("task")
    await server.tasks.complete("task_1", book)
    assert (await ask(server, "get_task_status", {"task_id": "task_1"}))["status"] == "completed"


async def test_the_downstream_key_of_a_request_never_changes(on_sqlite):
    async def handler(request, ctx):
        return buy_reply(media_buy_id=ctx.downstream_key)

    reply = await buy(on_sqlite(handler), request_for("task"))
    assert reply["media_buy_id"] == "e67a8ef0fc778fc7c6210bf48f83e06e"


def fingerprint(text, tool="create_media_buy"):
    return fingerprint_of(tool, text.encode())


def test_the_canonical_form_never_changes():
    sent = r'{"z": [1.0, 1e3, -0.0, 12.50, 1e-7, 1e21, 123456789012345678901234567890],'
    sent += r' "\ud83d\ude00": null, "\uffff": true, "a": "\u00e9\/\n\u001f\u2028\""}'
    canonical = '{"a":"é/\\n\\u001f\u2028\\"","z":[1,1000,0,12.5,0.0000001,1000000000000000000000,'
    canonical += '123456789012345678901234567890],"\uffff":true,"\U0001f600":null}'
    assert fingerprint(sent) == hashlib.sha256(f"create_media_buy {canonical}".encode()).hexdigest()


def webhook(**authentication):
    return json.dumps({"push_notification_config": {"authentication": authentication}})


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ('{"a": 1, "b": {"c": 2, "d": 3}}', '{"b":{"d":3,"c":2},"a":1}'),
        ('{"budget": 1000}', '{"budget": 1000.0}'),
        ('{"budget": 1000}', '{"budget": 1E+3}'),
        ('{"budget": 0.10}', '{"budget": 1e-1}'),
        ('{"budget": 0}', '{"budget": -0.0}'),
        ('{"name": "é/"}', r'{"name": "\u00e9\/"}'),
        ("{}", '{"idempotency_key": "k", "context": {"a": 1}, "governance_context": "g"}'),
        (webhook(credentials="old"), webhook(credentials="new")),
        (webhook(credentials="old"), webhook()),
    ],
)
def test_these_are_the_same_request(one, other):
    assert fingerprint(one) == fingerprint(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("{}", '{"a": null}'),
        ("{}", '{"ext": {}}'),
        ("{}", '{"adcp_version": "3.2"}'),
        ('{"a": [1, 2]}', '{"a": [2, 1]}'),
        ('{"a": 1}', '{"a": true}'),
        ('{"a": 1}', '{"a": "1"}'),
        ('{"a": 9007199254740992}', '{"a": 9007199254740993}'),
        (r'{"a": "\u00e9"}', r'{"a": "e\u0301"}'),
        ('{"packages": [{}]}', '{"packages": [{"context": {}}]}'),
        (webhook(schemes=["Bearer"]), webhook(schemes=["HMAC-SHA256"])),
    ],
)
def test_these_are_different_requests(one, other):
    assert fingerprint(one) != fingerprint(other)


def test_a_request_too_deep_to_fingerprint_is_the_buyers_error():
    with pytest.raises(AdcpError, match="nested too deeply"):
        fingerprint('{"ext":' + "[" * 300 + "]" * 300 + "}")
