import pytest

from adcp_http import AdcpError
from adcp_http.webhooks.outbox import count_webhooks
from tests.support.a2a import A2a, data_of, serving, state_of
from tests.support.receiver import Receiver
from tests.support.samples import buy_reply, buy_request, products_request
from tests.support.signing import verify_webhook
from tests.support.stores import until

HAND_OFF = {"hand_off": 1}


async def delivered(receiver):
    await until(lambda: receiver.accepted)
    return receiver.accepted[0]


async def nothing_is_sent(server, receiver):
    return await server.store.scan("webhooks/letter/", limit=1) == [] and not receiver.requests


def setting(client, task, **hook):
    return {"taskId": task["id"], **(hook if client.is_new else {"pushNotificationConfig": hook})}


def naming(client, task, id):
    if client.is_new:
        return {"taskId": task["id"], "id": id}
    return {"id": task["id"], "pushNotificationConfigId": id}


async def test_the_end_of_a_background_call_is_pushed_signed(ann, receiver, server):
    hook = {"url": receiver.url, "token": "mine"}
    task = await ann.send("create_media_buy", buy_request(), at_once=True, hook=hook)
    pushed = await delivered(receiver)
    assert ann.unwrap(pushed.json) == await ann.get(task)
    assert data_of(ann.unwrap(pushed.json))["media_buy_id"]
    assert pushed.headers["x-a2a-notification-token"] == "mine"
    assert verify_webhook(pushed, await server.webhooks.jwks())


async def test_the_end_of_a_streamed_call_is_pushed(ann, receiver):
    await ann.post(
        "stream", ann.message("get_products", products_request(), hook={"url": receiver.url})
    )
    assert data_of(ann.unwrap((await delivered(receiver)).json))["products"]


async def test_a_cancellation_is_pushed(ann, receiver, gate):
    request = products_request(context=gate.context)
    task = await ann.send("get_products", request, at_once=True, hook={"url": receiver.url})
    await ann.result("cancel", {"id": task["id"]})
    assert state_of(ann.unwrap((await delivered(receiver)).json)) == "canceled"


async def test_a_result_that_is_in_the_reply_is_not_pushed(ann, receiver, server):
    task = await ann.send("create_media_buy", buy_request(), hook={"url": receiver.url})
    assert state_of(task) == "completed"
    assert await nothing_is_sent(server, receiver)


@pytest.mark.parametrize("outcome", ["completed", "failed", "rejected"])
async def test_outside_the_profile_the_end_of_a_hand_off_is_pushed(ann, receiver, server, outcome):
    request = buy_request(context=HAND_OFF)
    task = await ann.send("create_media_buy", request, hook={"url": receiver.url})
    handle = data_of(task)["task_id"]
    if outcome == "completed":
        await server.tasks.complete(handle, buy_reply(media_buy_id="mb_1"))
    else:
        end = server.tasks.fail if outcome == "failed" else server.tasks.reject
        await end(handle, AdcpError("POLICY_VIOLATION", "No"))
    pushed = ann.unwrap((await delivered(receiver)).json)
    assert (pushed["id"], state_of(pushed)) == (task["id"], outcome)
    assert pushed["artifacts"][0]["metadata"] == {"adcp_task_id": handle, "adcp_status": outcome}
    if outcome == "completed":
        assert data_of(pushed)["media_buy_id"] == "mb_1"
    else:
        data = data_of(pushed)
        assert (data["status"], data["adcp_error"]["code"]) == (outcome, "POLICY_VIOLATION")


async def test_in_the_profile_a_hook_ends_with_the_a2a_task(http, receiver, server):
    ann, request = A2a(http, profile=True), buy_request(context=HAND_OFF)
    task = await ann.send("create_media_buy", request, hook={"url": receiver.url})
    await server.tasks.complete(data_of(task)["task_id"], buy_reply())
    assert await nothing_is_sent(server, receiver)


async def test_a_webhook_in_the_input_has_adcps_form(http, receiver, server):
    config = {"url": receiver.url, "operation_id": "op-1"}
    request = buy_request(context=HAND_OFF, push_notification_config=config)
    task = await A2a(http, profile=True).send("create_media_buy", request)
    await server.tasks.complete(data_of(task)["task_id"], buy_reply())
    pushed = (await delivered(receiver)).json
    assert (pushed["operation_id"], pushed["status"]) == ("op-1", "completed")


async def test_hooks_are_set_read_and_deleted_while_a_task_runs(ann, receiver, gate):
    task = await ann.send("get_products", products_request(context=gate.context), at_once=True)
    scheme = {"scheme": "Bearer"} if ann.is_new else {"schemes": ["Bearer"]}
    secrets = {"token": "secret-1", "authentication": scheme | {"credentials": "secret-2"}}
    await ann.result("set_hook", setting(ann, task, id="old", url=receiver.url + "/old"))
    made = await ann.result("set_hook", setting(ann, task, id="new", url=receiver.url, **secrets))
    await ann.result("delete_hook", naming(ann, task, "old"))
    listed = await ann.result("list_hooks", naming(ann, task, None))
    assert made == setting(ann, task, id="new", url=receiver.url, authentication=scheme)
    assert (listed["configs"] if ann.is_new else listed) == [made]
    assert await ann.result("get_hook", naming(ann, task, "new")) == made
    assert (await ann.error("get_hook", naming(ann, task, "old")))["code"] == -32001
    gate.open()
    pushed = await delivered(receiver)
    assert (pushed.url, pushed.headers["authorization"]) == (receiver.url, "Bearer secret-2")


async def test_a_hook_that_comes_too_late_is_told_at_once_and_once(ann, receiver, server):
    task = await ann.send("create_media_buy", buy_request())
    for _ in range(2):
        await ann.result("set_hook", setting(ann, task, url=receiver.url))
    assert ann.unwrap((await delivered(receiver)).json) == task
    while await server.store.scan("webhooks/letter/", limit=1):
        await server.webhooks.drain()
    assert len(receiver.requests) == 1


async def test_late_hooks_stop_at_the_callers_cap_on_webhooks(server, version):
    with Receiver(409) as receiver:
        async with serving(server, max_webhooks_per_caller=1) as http:
            ann = A2a(http, version)
            task = await ann.send("create_media_buy", buy_request())
            await ann.result("set_hook", setting(ann, task, url=receiver.url))
            refused = await ann.post("set_hook", setting(ann, task, url=receiver.url + "/other"))
            assert refused.status_code == 429 and "MCP_MAX_WEBHOOKS_PER_CALLER" in refused.text
            assert await count_webhooks(server.store, "ann") == 1


async def test_a_task_takes_only_so_many_hooks(ann, receiver, gate):
    task = await ann.send("get_products", products_request(context=gate.context), at_once=True)
    for number in range(8):
        await ann.result("set_hook", setting(ann, task, id=str(number), url=receiver.url))
    error = await ann.error("set_hook", setting(ann, task, url=receiver.url))
    gate.open()
    assert "delete one" in error["message"]


@pytest.mark.parametrize(
    "hook",
    [
        {"url": "not a URL"},
        {"url": None},
        {"token": "a\r\nX-Injected: 1"},
        {"authentication": {"scheme": "Basic", "schemes": ["Basic"]}},
    ],
)
@pytest.mark.parametrize(
    ("action", "at_once"), [("send", False), ("send", True), ("stream", False)]
)
async def test_a_hook_that_cannot_work_is_refused_before_the_handler_runs(
    ann, gate, receiver, hook, action, at_once
):
    gate.open()
    request, hook = buy_request(context=gate.context), {"url": receiver.url} | hook
    reply = await ann.post(
        action, ann.message("create_media_buy", request, at_once=at_once, hook=hook)
    )
    assert "-32602" in reply.text or "INVALID_REQUEST" in reply.text
    assert not gate.saw("arrival")


async def test_an_hmac_secret_that_could_be_guessed_is_refused(ann, receiver):
    scheme = {"scheme": "HMAC-SHA256"} if ann.is_new else {"schemes": ["HMAC-SHA256"]}
    hook = {"url": receiver.url, "authentication": scheme | {"credentials": "x" * 31}}
    message = ann.message("create_media_buy", buy_request(), at_once=True, hook=hook)
    assert "32 characters" in (await ann.error("send", message))["message"]
