import pytest

from tests.support.a2a import A2a, serving
from tests.support.samples import buy_request


async def listed(caller, **query):
    return await caller.result("ListTasks", query)


def ids(page):
    return [task["id"] for task in page["tasks"]]


async def test_pages_hold_every_task_once_and_the_latest_first(server):
    async with serving(server, rate_limit_max=10_000) as http:
        ann = A2a(http)
        tasks = [await ann.send("update_media_buy", {}) for _ in range(205)]
        pages = [await listed(ann, pageSize=100)]
        while token := pages[-1]["nextPageToken"]:
            pages.append(await listed(ann, pageSize=100, pageToken=token))
    tasks.sort(key=lambda task: (task["status"]["timestamp"], task["id"]), reverse=True)
    assert [id for page in pages for id in ids(page)] == ids({"tasks": tasks})
    assert [page["totalSize"] for page in pages] == [205] * 3


async def test_a_caller_lists_only_its_own_tasks(server):
    async with serving(server, auth_tokens="ann:ann-token,anna:anna-token") as http:
        await A2a(http, caller="anna").send("create_media_buy", buy_request())
        page = await listed(A2a(http))
        stranger = await A2a(http, caller=None).post("ListTasks", {})
    assert page == {"tasks": [], "nextPageToken": "", "pageSize": 50, "totalSize": 0}
    assert stranger.status_code == 401


async def test_filters_narrow_the_list_and_artifacts_come_on_request(http):
    ann = A2a(http)
    bought = await ann.send("create_media_buy", buy_request(), contextId="spring")
    failed = await ann.send("update_media_buy", {})
    assert (await listed(ann, contextId="spring", includeArtifacts=True))["tasks"] == [bought]
    [brief] = (await listed(ann, status="TASK_STATE_FAILED"))["tasks"]
    assert brief | {"artifacts": failed["artifacts"]} == failed != brief
    assert len(ids(await listed(ann, statusTimestampAfter=bought["status"]["timestamp"]))) == 2
    assert ids(await listed(ann, statusTimestampAfter="2999-01-01T00:00:00Z")) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("pageSize", 101), ("pageToken", "2"), ("status", "done"), ("statusTimestampAfter", "May")],
)
async def test_a_bad_query_names_its_field(http, name, value):
    error = await A2a(http).error("ListTasks", {name: value})
    assert (error["code"], name in error["message"]) == (-32602, True)


async def test_a_page_reads_only_its_tasks(server, monkeypatch):
    read = []

    def counted(method):
        async def counting(*arguments, **keywords):
            read.extend(found := await method(*arguments, **keywords))
            return found

        return counting

    async with serving(server) as http:
        ann = A2a(http)
        tasks = [await ann.send("update_media_buy", {}) for _ in range(60)]
        await listed(ann)
        for name in ("get", "scan"):
            monkeypatch.setattr(server.store, name, counted(getattr(server.store, name)))
        page = await listed(ann, pageSize=5, status="TASK_STATE_FAILED")
        assert (len(ids(page)), page["totalSize"]) == (5, 60)
        assert 5 <= len(read) <= 20
        assert ids(await listed(ann, contextId=tasks[7]["contextId"])) == [tasks[7]["id"]]
        assert (await listed(ann))["totalSize"] == 60
