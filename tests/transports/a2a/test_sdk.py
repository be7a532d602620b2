"""The official A2A client, which refuses any member that it does not know."""

from contextlib import asynccontextmanager

import httpx
import pytest
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.utils.errors import TaskNotFoundError
from google.protobuf.json_format import MessageToDict, ParseDict

from tests.support.a2a import A2a
from tests.support.receiver import Receiver
from tests.support.samples import buy_request, products_request
from tests.support.stores import until


@asynccontextmanager
async def official(url, version, **config):
    headers = {"Authorization": "Bearer ann-token"}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        [chosen] = [each for each in card.supported_interfaces if each.protocol_version == version]
        only = types.AgentCard(supported_interfaces=[chosen], capabilities=card.capabilities)
        yield ClientFactory(ClientConfig(httpx_client=http, **config)).create(only)


async def send(client, skill, arguments):
    request = ParseDict(A2a(None).message(skill, arguments), types.SendMessageRequest())
    return [event async for event in client.send_message(request)]


async def test_it_streams(worker, version):
    async with official(worker.url + "/a2a", version) as client:
        events = await send(client, "create_media_buy", buy_request(context={"step": "Booking"}))
        task, progress, artifact, end = events
        fetched = await client.get_task(types.GetTaskRequest(id=task.task.id))
    assert progress.status_update.status.message.parts[0].data.struct_value["percentage"] == 50
    assert end.status_update.status.state == types.TaskState.TASK_STATE_COMPLETED
    assert fetched.artifacts[0] == artifact.artifact_update.artifact
    assert MessageToDict(fetched.artifacts[0].parts[0].data)["media_buy_id"]


async def test_it_polls_subscribes_cancels_and_sets_hooks(worker, version, gate):
    with Receiver() as receiver:
        async with official(worker.url, version, streaming=False, polling=True) as client:
            [event] = await send(client, "get_products", products_request(context=gate.context))
        id = event.task.id
        async with official(worker.url, version) as client:
            for name in "kept", "dropped":
                hook = types.TaskPushNotificationConfig(task_id=id, id=name, url=receiver.url)
                assert await client.create_task_push_notification_config(hook) == hook
            named = {"task_id": id, "id": "dropped"}
            wanted = types.GetTaskPushNotificationConfigRequest(**named)
            assert await client.get_task_push_notification_config(wanted) == hook
            unwanted = types.DeleteTaskPushNotificationConfigRequest(**named)
            await client.delete_task_push_notification_config(unwanted)
            every = types.ListTaskPushNotificationConfigsRequest(task_id=id)
            listed = await client.list_task_push_notification_configs(every)
            updates = client.subscribe(types.SubscribeToTaskRequest(id=id))
            await anext(updates)
            canceled = await client.cancel_task(types.CancelTaskRequest(id=id))
            *_, end = [update async for update in updates]
            with pytest.raises(TaskNotFoundError):
                await client.get_task(types.GetTaskRequest(id="unknown"))
        await until(lambda: receiver.accepted)
    assert [hook.id for hook in listed.configs] == ["kept"]
    assert canceled.status == end.status_update.status
    assert canceled.status.state == types.TaskState.TASK_STATE_CANCELED
    assert (
        version == "0.3"
        or ParseDict(receiver.accepted[0].json, types.StreamResponse()).task == canceled
    )
