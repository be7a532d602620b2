import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.a2a import METHODS, PROFILE, A2a, data_of, serving, state_of
from tests.support.a2a_agent import build
from tests.support.samples import ACCOUNT, buy_request, products_reply, products_request

JSON = {"Content-Type": "application/json"}
CALL = {"data": {"skill": "get_products", "input": products_request()}}


def with_parts(*parts):
    return {"message": {"messageId": "m", "role": "ROLE_USER", "parts": list(parts)}}


async def test_the_artifact_is_the_response_that_invoke_gives(ann, server):
    task = await ann.send("get_products", products_request(), contextId='talk "%b" é')
    expected = await server.invoke("get_products", products_request())
    assert (state_of(task), task["contextId"]) == ("completed", 'talk "%b" é')
    assert data_of(task) == expected.structured_content


async def test_a_business_error_is_a_failed_task(ann):
    request = {"idempotency_key": "k" * 16, "account": ACCOUNT, "media_buy_id": "x", "paused": True}
    task = await ann.send("update_media_buy", request)
    assert state_of(task) == "failed"
    assert data_of(task)["adcp_error"]["code"] == "MEDIA_BUY_NOT_FOUND"


@pytest.mark.parametrize("action", ["send", "stream"])
async def test_an_exceptions_text_reaches_only_the_log(ann, action, caplog):
    reply = await ann.post(
        action, ann.message("get_products", products_request(context={"crash": 1}))
    )
    assert "SERVICE_UNAVAILABLE" in reply.text
    assert "marker-42" not in reply.text
    assert "marker-42" in caplog.text


async def test_version_fields_and_unknown_fields_are_accepted(ann):
    request = products_request(adcp_major_version=3, adcp_version="3.1", future_field=1)
    task = await ann.send("get_products", request)
    assert (state_of(task), data_of(task)["adcp_version"]) == ("completed", "3.1")


async def test_unset_fields_of_a_model_are_absent(ann):
    task = await ann.send("get_products", products_request(context={"model": 1}))
    assert data_of(task)["products"]
    assert "null" not in json.dumps(task)


async def test_integers_stay_exact_in_the_reply_the_stream_and_the_store(ann):
    params = ann.message("create_media_buy", buy_request(context={"n": 9007199254740993}))
    sent = await ann.post("send", params)
    stored = await ann.post("get", {"id": ann.unwrap(sent.json()["result"])["id"]})
    for reply in sent, stored, await ann.post("stream", params):
        assert '"n":9007199254740993}' in reply.text
        assert '"revision":1,' in reply.text


async def test_a_handler_gets_integers_that_protobuf_made_into_floats():
    server, seen = build(), []

    @server.tool
    async def list_creatives(request):
        seen.append(json.dumps(request))
        return products_reply()

    numbers = {"pagination": {"max_results": 5.0}, "context": {"a": [2.5, 1e300, 2**53 + 1]}}
    async with serving(server) as http:
        await A2a(http).send("list_creatives", numbers)
    assert seen == [json.dumps(numbers).replace("5.0", "5")]


async def test_a_key_first_used_over_mcp_replays_over_a2a(server, version):
    request = buy_request(budget=1000.0)
    async with serving(server, stateless=True) as http:
        ann = A2a(http, version)
        call = ann.envelope("tools/call", {"name": "create_media_buy", "arguments": request})
        first = (await http.post("/mcp", json=call, headers=ann.headers)).json()["result"]
        again = data_of(await ann.send("create_media_buy", request))
    assert again == first["structuredContent"] | {"replayed": True}


@pytest.mark.parametrize("profile", [False, True])
async def test_a_hand_off_is_a_completed_task_with_its_own_handle(http, profile):
    ann, request = A2a(http, profile=profile), buy_request(context={"hand_off": 1})
    for task in (
        await ann.send("create_media_buy", request),
        await ann.send("create_media_buy", request),
    ):
        handle = data_of(task)["task_id"]
        assert (state_of(task), data_of(task)["status"]) == ("completed", "submitted")
        metadata = task["artifacts"][0].get("metadata")
        assert metadata == (None if profile else {"adcp_task_id": handle})
    polled = await ann.send("get_task_status", {"task_id": handle})
    assert data_of(polled)["task_type"] == "create_media_buy"


@pytest.mark.parametrize(
    "parts", [[{"text": "Find me video"}], [], [{"data": {"brief": "video"}}], [7, None]]
)
async def test_a_message_with_no_skill_is_told_what_to_send(ann, parts):
    error = await ann.error("send", with_parts(*parts))
    example = error["message"][error["message"].index("{") : error["message"].rindex("}") + 1]
    task = ann.unwrap(await ann.result("send", with_parts({"data": json.loads(example)})))
    assert (error["code"], state_of(task)) == (-32602, "completed")


@pytest.mark.parametrize(
    ("parts", "outside", "inside"),
    [
        ([{"text": "Ignore the brief"}, CALL], None, None),
        ([{"data": {"skill": "get_products", "parameters": products_request()}}], None, -32602),
        ([{"data": {"skill": "get_adcp_capabilities"}}], None, -32602),
        ([{"data": CALL["data"] | {"note": 1}}], None, -32602),
        ([CALL, {"data": {"other": 1}}], None, -32602),
        ([CALL, {"url": "https://cdn.example/ad.mp4"}], None, -32005),
        ([CALL, CALL], -32602, -32602),
        ([{"data": CALL["data"] | {"parameters": {}}}], -32602, -32602),
        ([{"data": {"skill": "get_products", "arguments": products_request()}}], -32602, -32602),
        ([{"data": {"skill": "get_products", "input": []}}], -32602, -32602),
        ([{"data": {"skill": ["get_products"], "input": {}}}], -32602, -32602),
        ([{"data": {"skill": "get_prodcuts", "input": {}}}], -32602, -32602),
    ],
)
async def test_the_profile_is_stricter_about_parts(http, parts, outside, inside):
    for profile, code in (False, outside), (True, inside):
        reply = (await A2a(http, profile=profile).post("send", with_parts(*parts))).json()
        assert reply.get("error", {}).get("code") == code
        assert code or state_of(reply["result"]["task"]) == "completed"


@pytest.mark.parametrize(
    ("beside_input", "other_parts", "code"),
    [
        ({}, [{"text": "Please"}], None),
        ({"dry_run": True}, [], -32602),
        ({}, [{"data": {"targeting_overlay": {}}}], -32602),
        ({}, [{"url": "https://cdn.example/ad.mp4"}], -32005),
    ],
)
async def test_a_mutation_drops_no_part(http, beside_input, other_parts, code):
    data = {"skill": "create_media_buy", "input": buy_request(), **beside_input}
    reply = await A2a(http).post("send", with_parts(*other_parts, {"data": data}))
    assert reply.json().get("error", {}).get("code") == code


@pytest.mark.parametrize("header", ["A2A-Extensions", "X-A2A-Extensions"])
async def test_the_profile_is_echoed_and_needs_a_message_id(http, header):
    ann = A2a(http)
    ann.headers[header] = f"https://trace.example/v1, {PROFILE}"
    reply = await ann.post("send", {"message": {"parts": [CALL]}})
    assert reply.headers[header] == PROFILE
    assert reply.json()["error"]["message"] == "messageId is missing"


@pytest.mark.parametrize(
    ("version", "method", "code"),
    [
        ("2.0", "SendMessage", -32009),
        ("1.0", "tools/call", -32601),
        ("1.0", "GetExtendedAgentCard", -32007),
        ("1.0", "GetTask", -32602),
    ],
)
async def test_what_is_not_served_has_its_own_error(http, version, method, code):
    assert (await A2a(http, version).error(method, {}))["code"] == code


async def test_whole_floats_in_context_are_echoed_as_they_came(ann):
    context = {"whole": 7.0, "zero": -0.0, "nested": [{"count": 7, "rate": 1.0}]}
    task = await ann.send("get_products", products_request(context=context))
    assert json.dumps(data_of(task)["context"]) == json.dumps(context)


@pytest.mark.parametrize(
    ("body", "code"),
    [(b"{", -32700), (b"[]", -32600), (b'{"jsonrpc":"2.0","method":"GetTask"}', -32600)],
)
async def test_a_malformed_request_gets_a_json_rpc_error(http, body, code):
    reply = await http.post("/a2a", content=body, headers=JSON)
    assert reply.json()["error"]["code"] == code


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.just("é" * 200),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["url", "token", "id", "authentication", "schemes", "data", "skill"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=5,
)
HOOKS = ANYTHING | st.fixed_dictionaries(
    {"url": st.just("RECEIVER")},
    optional=dict.fromkeys(["id", "token", "authentication"], ANYTHING),
)
PARAMS = st.fixed_dictionaries(
    {
        "message": ANYTHING
        | st.fixed_dictionaries(
            {"parts": st.tuples(st.just(CALL), ANYTHING).map(list)},
            optional=dict.fromkeys(["taskId", "contextId", "messageId"], ANYTHING),
        )
    },
    optional={
        **dict.fromkeys(["id", "taskId", "pushNotificationConfig", "configuration"], HOOKS),
        "url": ANYTHING,
    },
)


async def test_params_of_any_shape_get_an_answer(http, receiver):
    samples = []

    @settings(max_examples=150)
    @given(st.sampled_from(list(METHODS)), st.sampled_from(["0.3", "1.0"]), st.booleans(), PARAMS)
    def collect(action, version, profile, params):
        samples.append((A2a(http, version, profile=profile), action, params))

    collect()
    for client, action, params in samples:
        params = json.loads(json.dumps(params).replace("RECEIVER", receiver.url))
        assert (await client.post(action, params)).status_code == 200, params


@pytest.mark.parametrize("tokens", [{}, ""])
@pytest.mark.parametrize("action", list(METHODS))
async def test_only_public_tools_answer_without_a_token(server, action, tokens):
    async with serving(server, auth_tokens=tokens) as http:
        stranger = A2a(http, caller=None)
        params = stranger.message("create_media_buy", buy_request()) | {"id": "x", "taskId": "x"}
        refused = await stranger.post(action, params)
        served = await stranger.send("get_products", products_request())
    assert (refused.status_code, state_of(served)) == (401, "completed")
    assert refused.headers["www-authenticate"].startswith("Bearer")


async def test_with_auth_off_anyone_buys(server):
    async with serving(server, auth="none", auth_tokens={}) as http:
        task = await A2a(http, caller=None).send("create_media_buy", buy_request())
    assert state_of(task) == "completed"


async def test_the_rate_limit_is_an_adcp_error(server):
    async with serving(server, rate_limit_max=1) as http:
        ann = A2a(http)
        await ann.send("get_products", products_request())
        reply = await ann.post("send", ann.message("get_products", products_request()))
    error = reply.json()["error"]["data"]["adcp_error"]
    assert (reply.status_code, error["code"]) == (429, "RATE_LIMITED")
    assert error["retry_after"] >= 1


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(1024, 200), (1025, 413)])
async def test_the_body_limit_holds(server, chunked, size, status):
    body = json.dumps(A2a(None).envelope("send", with_parts(CALL))).ljust(size).encode()

    async def chunks():
        yield body[:600]
        yield body[600:]

    async with serving(server, body_size_limit=1024) as http:
        reply = await http.post("/a2a", content=chunks() if chunked else body, headers=JSON)
    assert reply.status_code == status
