"""What `Store` promises, on every back end."""

import asyncio
import random
import tracemalloc

import pytest

from adcp_http.store import Add, Check, Conflict, Delete, Notify, Put, key_of
from tests.support.stores import until

AWKWARD = [b"", b"\0", b"\0\xff\0", b"0", b"-12", b"007", b"1.5", b"12\n", b"9" * 19, b"'\\x"]


async def absent(store, key):
    return await store.get(key) == [None]


async def test_values_and_keys_come_back_exactly(store):
    keys = ["", " ", "A", "a", "a ", "%_*[", "'\"\\", "\n\x01\x7f", "NULL", "k" * 2000]
    await store.commit([Put(key, value) for key, value in zip(keys, AWKWARD, strict=True)])

    assert await store.get(*keys, "missing", "A") == [*AWKWARD, None, AWKWARD[2]]
    assert await store.scan("", limit=20) == sorted(zip(keys, AWKWARD, strict=True))
    assert await store.scan("", limit=1) == [("", b"")]
    assert await store.scan("%", limit=20) == [("%_*[", b"007")]
    assert await store.get() == []
    assert await store.commit([]) == []


async def test_scans_made_together_each_get_their_own_page(store):
    rows = [(f"{letter}/{n}", b"%d" % n) for letter in "Bab" for n in range(4)]
    await store.commit([Put(*row) for row in rows])
    asked = [(prefix, limit) for prefix in ("b/", "none", "", "B/", "a/3") for limit in range(1, 9)]

    pages = await asyncio.gather(*(store.scan(prefix, limit=limit) for prefix, limit in asked))

    assert pages == [[row for row in rows if row[0].startswith(p)][:limit] for p, limit in asked]


async def test_a_conflict_names_the_first_failed_check_and_writes_nothing(store):
    await store.commit([Put("empty", b"")])
    operations = [Put("a", b"1"), Add("n", 1), Check("a", None), Check("empty", None)]

    with pytest.raises(Conflict) as raised:
        await store.commit([*operations, Check("a", b"1"), Delete("empty")])

    assert raised.value.key == "empty"
    assert await store.get("a", "n", "empty") == [None, None, b""]


async def test_an_expired_key_is_absent_to_every_operation(store):
    brief = [Put("a", b"1", 0.05), Put("kept", b"", 0.05), Add("n", 5, 0.05), Add("n", 1, 600)]
    await store.commit([*brief, Put("kept", b"2"), Put("long", b"3", 600), Put("none", b"", 0)])
    await until(lambda: absent(store, "a"))

    assert await store.get("n", "none") == [None, None]
    assert await store.scan("", limit=2) == [("kept", b"2"), ("long", b"3")]
    with pytest.raises(Conflict):
        await store.commit([Check("a", b"1")])
    assert await store.commit([Check("a", None), Add("n", 2), Add("n", -5)]) == [2, -3]
    assert await store.get("n") == [b"-3"]


async def test_counters_keep_all_eighteen_digits(store):
    assert await store.commit([Add("n", 10**17 + 1), Add("n", 2)]) == [10**17 + 1, 10**17 + 3]


async def test_pages_follow_one_another_past_expired_keys(store):
    keys = [f"p/{number:04}" for number in range(3000)]
    live = keys[::700] + keys[-3:]
    await store.commit([Put("p", b""), Put("p0", b"")])
    await store.commit([Put(key, b"", 0.01) for key in keys] + [Put(key, b"v") for key in live])
    await until(lambda: absent(store, keys[1]))

    first = await store.scan("p/", after="a", limit=5)
    second = await store.scan("p/", after=first[-1][0], limit=5)

    assert [key for key, _ in first + second] == live
    assert await store.scan("p/", after="q", limit=5) == []


def apply_to_model(model, operations):
    for check in operations:
        if isinstance(check, Check) and model.get(check.key) != check.value:
            return check.key
    totals = []
    for operation in operations:
        match operation:
            case Put(key, value):
                model[key] = value
            case Delete(key):
                model.pop(key, None)
            case Add(key, amount):
                held = model.get(key, b"")
                counts = held.lstrip(b"-").isdigit() and held not in (b"007", b"9" * 19)
                totals.append((int(held) if counts else 0) + amount)
                model[key] = b"%d" % totals[-1]
    return totals


async def test_concurrent_commits_each_succeed_or_fail_as_if_made_in_turn(store):
    rng, model, keys = random.Random(1), {}, list("abcde")

    def operation():
        key, value = rng.choice(keys), rng.choice(AWKWARD)
        held = rng.choice([value, None, model.get(key), model.get(key)])
        return rng.choice(
            [Put(key, value), Delete(key), Check(key, held), Add(key, rng.randint(-3, 3), 600)]
        )

    for _ in range(30):
        commits, expected = [], []
        for _ in range(rng.randint(1, 30)):
            commits.append([operation() for _ in range(rng.randint(0, 6))])
            expected.append(apply_to_model(model, commits[-1]))
        sent = [store.commit(commit, durable=rng.random() < 0.1) for commit in commits]
        results = await asyncio.gather(*sent, return_exceptions=True)

        assert [getattr(result, "key", result) for result in results] == expected
        assert await asyncio.gather(*map(store.get, keys)) == [[model.get(key)] for key in keys]
        assert await store.scan("", limit=9) == sorted(model.items())


async def test_one_of_many_claims_of_an_absent_key_wins(store):
    claims = [store.commit([Check("k", None), Put("k", b"%d" % n)]) for n in range(600)]
    results = await asyncio.gather(*claims, return_exceptions=True)

    assert sum(isinstance(result, Conflict) for result in results) == 599
    assert await store.get("k") == [b"%d" % results.index([])]


@pytest.mark.slow
async def test_large_commits_and_values(store):
    big, keys = random.Random(1).randbytes(16 * 2**20), [f"k{n:05}" for n in range(10_000)]
    puts = [Put(key, key.encode()) for key in keys]
    await store.commit([Put("big", big), *(Check(key, None) for key in keys), *puts])
    await store.commit([Check("big", big), Put("after", b"1")])

    assert await store.get("big", "after") == [big, b"1"]
    assert await store.get(*keys) == [key.encode() for key in keys]
    assert await store.scan("k", limit=10**12) == [(key, key.encode()) for key in keys]


@pytest.mark.parametrize(
    "mistake",
    [
        Put("é", b""),
        Put("a\0b", b""),
        Put("k" * 2001, b""),
        Put("k", "text"),
        Put("k", None),
        Put("k", b"", float("nan")),
        Put("k", b"", float("inf")),
        Check("k", "text"),
        Add("k", 1.5),
        Add("k", 10**18),
        Notify("k", "é" * 2001),
        ("k", b""),
    ],
)
async def test_a_malformed_commit_fails_alone(opened, mistake):
    store = opened("memory://")
    commits = [[Put("a", b"1")], [Put("b", b"22"), mistake], [Put("c", b"333")]]
    first, second, third = await asyncio.gather(*map(store.commit, commits), return_exceptions=True)

    assert first == third == []
    assert isinstance(second, ValueError | TypeError)
    assert await store.get("a", "b", "c") == [b"1", None, b"333"]


async def test_a_key_too_long_to_store_is_absent(store):
    assert await store.get(key_of("é" * 5000)) == [None]


async def test_a_cancelled_caller_does_not_disturb_its_group(store):
    calls = [asyncio.create_task(store.commit([Add(key, n)])) for n, key in enumerate("abc")]
    await asyncio.sleep(0)
    calls[0].cancel()

    assert await asyncio.gather(*calls[1:]) == [[1], [2]]


async def test_listeners_hear_their_channel_until_they_stop(store, caplog):
    heard, other = [], []
    await store.listen("c", lambda _: 1 / 0)
    stop = await store.listen("c", heard.append)
    await store.listen("other", other.append)

    await store.commit([Notify("c", "one"), Notify("c")])
    with pytest.raises(Conflict):
        await store.commit([Notify("c", "lost"), Check("k", b"")])
    stop()
    stop()
    await store.commit([Notify("c", "late")])

    assert (heard, other) == (["one", ""], [])
    assert "A store listener failed" in caplog.text


async def test_a_listener_takes_little_memory_and_gives_it_back(opened):
    store, channels = opened("memory://"), [f"session/{n}" for n in range(2000)]
    await store.listen("first", print)
    tracemalloc.start(1)
    try:
        stops = [await store.listen(channel, print) for channel in channels]
        listening = tracemalloc.get_traced_memory()[0]
        while stops:
            stops.pop()()
        stopped = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()

    assert listening < 2000 * 300
    assert stopped < listening / 2


async def test_closing_finishes_commits_ends_listeners_and_allows_reuse(store):
    heard = []
    await store.listen("c", heard.append)
    commit = asyncio.create_task(store.commit([Add("n", 1)]))
    await asyncio.sleep(0)
    await store.close()

    assert await commit == [1]
    assert await store.commit([Add("n", 1), Notify("c")]) == [2]
    assert heard == []


async def test_it_serves_other_event_loops(store):
    heard = []
    await store.listen("c", heard.append)
    for count in 1, 2:
        commit = store.commit([Add("n", 1), Notify("c", str(count))])
        assert await asyncio.to_thread(asyncio.run, commit) == [count]

    await until(lambda: heard == ["1", "2"])
