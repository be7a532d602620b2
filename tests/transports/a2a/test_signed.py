import json

import pytest

from adcp_http.signing import sign_request
from tests.support.a2a import A2a, data_of, serving
from tests.support.samples import buy_request
from tests.support.signing import new_buyer

JSON = {"Content-Type": "application/json"}


@pytest.fixture
async def signing(server):
    key, buyer = new_buyer("carol")
    options = {"signing_buyers": [buyer], "signing_required_for": ["create_media_buy"]}
    async with serving(server, **options) as http:
        yield http, key


async def test_a_signature_alone_buys_and_owns_the_task(signing, version):
    http, key = signing
    carol = A2a(http, version, caller=None)

    async def signed(action, params):
        body = json.dumps(carol.envelope(action, params)).encode()
        headers = sign_request("POST", "http://localhost/a2a", JSON, body, key)
        return (await http.post("/a2a", content=body, headers=headers)).json()["result"]

    task = carol.unwrap(await signed("send", carol.message("create_media_buy", buy_request())))
    assert data_of(task)["media_buy_id"]
    assert await signed("get", {"id": task["id"]}) == task


@pytest.mark.parametrize("action", ["send", "stream"])
@pytest.mark.parametrize("name", ["input", "parameters"])
@pytest.mark.parametrize("others", [[], [{"text": "get_products"}, {"data": {}}, 7]])
async def test_every_way_to_name_a_skill_needs_its_signature(
    signing, version, action, name, others
):
    parts = [*others, {"data": {"skill": "create_media_buy", name: buy_request()}}]
    reply = await A2a(signing[0], version, caller=None).post(action, {"message": {"parts": parts}})
    assert "request_signature_required" in reply.headers["www-authenticate"]
