"""Several workers on one store."""

import asyncio
import signal

import pytest

from adcp_http.store import Add, Notify, Put
from tests.support.stores import python, until

# Each turn claims one of two keys if both are absent, which only a serialisable store makes safe.
# The counters are taken in opposite orders, and some groups are large enough to lock everything.
RIVAL = """
async def turn(number, me):
    counters = [Add("x", 1), Add("y", 1)][:: 1 if me % 2 else -1]
    await store.commit(counters, durable=False)
    checks = [Check(f"claim/{number}/{side}", None) for side in (0, 1)]
    try:
        await store.commit([*checks, Put(f"claim/{number}/{me % 2}", b""), Add("won", 1)])
    except Conflict:
        pass

async def main(me):
    start = 0
    for size in [2] * 100 + [150] * 2:
        await asyncio.gather(*[turn(start + offset, me) for offset in range(size)])
        start += size

print("ready")
input()
asyncio.run(main(int(sys.argv[2])))
"""


@pytest.mark.slow
async def test_workers_that_start_together_on_an_empty_store_are_serialised(store_url, opened):
    rivals = [python(RIVAL, store_url, number) for number in range(3)]
    for rival in rivals:
        rival.stdout.readline()
    for rival in rivals:
        print(file=rival.stdin, flush=True)

    assert [rival.communicate() for rival in rivals] == [("", "")] * 3
    store = opened(store_url)
    assert await store.get("won", "x", "y") == [b"500", b"1500", b"1500"]
    assert len(await store.scan("claim/", limit=1000)) == 500


async def test_many_connections_may_lay_out_an_empty_store_at_once(store_url, opened):
    totals = await asyncio.gather(*[opened(store_url).commit([Add("n", 1)]) for _ in range(12)])
    assert sorted(totals) == [[total] for total in range(1, 13)]


async def test_a_get_never_sees_half_a_commit(store_url, opened):
    writer, reader = opened(store_url), opened(store_url)
    keys = [f"k{number}" for number in range(20)]
    for _ in range(50):
        commit = writer.commit([Add(key, 1) for key in keys], durable=False)
        _, values = await asyncio.gather(commit, reader.get(*keys))
        assert len(set(values)) == 1


async def test_every_worker_hears_each_message_once_and_in_order(store_url, opened):
    sender, receiver = opened(store_url), opened(store_url)
    channel, here, there = "c " * 1000, [], []
    await sender.listen(channel, here.append)
    await receiver.listen(channel, there.append)
    messages = ["", "same", "same", "a b\0\ud800", "é" * 2000]

    await sender.commit([Notify(channel, message) for message in messages])
    await until(lambda: len(there) >= len(messages))
    await receiver.commit([Notify(channel, "end")])
    await until(lambda: "end" in here)

    assert here == there == [*messages, "end"]


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
async def test_namespaces_share_nothing(kind, request, opened):
    url = request.getfixturevalue(f"{kind}_url")
    ours, theirs, heard = opened(url), opened(url + "_b"), []
    await theirs.listen("c", heard.append)

    await ours.commit([Put("k", b""), Notify("c", "ours")])
    await opened(url + "_b").commit([Notify("c", "theirs")])
    await until(lambda: heard)

    assert heard == ["theirs"]
    assert await theirs.scan("", limit=1) == []


BUSY = """
async def main():
    while True:
        print((await store.commit([Add("a", 1), Add("b", 1)]))[0])
asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_killed_worker_leaves_whole_commits_and_no_lock(store_url, opened):
    with python(BUSY, store_url) as worker:
        lines = [worker.stdout.readline() for _ in range(50)]
        worker.kill()
        acknowledged = int([*lines, *worker.stdout.read().split()][-1])

    a, b = await opened(store_url).commit([Add("a", 0), Add("b", 0)])
    assert acknowledged <= a == b <= acknowledged + 1


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
@pytest.mark.slow
async def test_a_paused_worker_holds_up_nobody_on_a_server(kind, request, opened):
    url = request.getfixturevalue(f"{kind}_url")
    store = opened(url)
    with python(BUSY, url) as worker:
        try:
            for _ in range(30):
                worker.stdout.readline()
                worker.send_signal(signal.SIGSTOP)
                a, b = await store.commit([Add("a", 1), Add("b", 1)])
                assert a == b
                worker.send_signal(signal.SIGCONT)
        finally:
            worker.kill()


NEVER_CLOSED = """
import threading, uvloop

async def use():
    await store.listen("c", lambda message: None)
    await store.commit([Add("n", 1), Notify("c")])
    await store.scan("", limit=1)
    print(*await store.get("n"))

asyncio.run(use())
uvloop.run(use())
for thread in threading.enumerate()[1:]:
    thread.join()
loop = asyncio.new_event_loop()
loop.run_until_complete(use())
"""


@pytest.mark.slow
def test_a_store_that_is_never_closed_lets_the_process_exit_quietly(store_url):
    process = python(NEVER_CLOSED, store_url)
    output, errors = process.communicate(timeout=60)

    assert output.split() == ["b'1'", "b'2'", "b'3'"]
    # The script itself leaves its last loop open, as Lambda does.
    assert [line for line in errors.splitlines() if "unclosed event loop" not in line] == []
    assert process.returncode == 0
