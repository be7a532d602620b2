import asyncio
import json
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

from adcp_http.store import Check, Conflict, StoreUnavailable, open_store
from adcp_http.webhooks import Webhooks
from adcp_http.webhooks.options import DAY, WebhookOptions
from adcp_http.webhooks.outbox import enqueue
from tests.support.clock import Clock
from tests.support.receiver import Receiver
from tests.support.signing import verify_webhook
from tests.support.worker import environment

SECRET = "a-secret-of-more-than-32-characters"
NOTHING = {"delivered": 0, "retrying": 0, "dead": 0}


class Sender(Webhooks):
    def __init__(self, url="memory://", **options):
        self.store = open_store(url)
        super().__init__(self.store, WebhookOptions(outbound_loopback_only=True, **options))

    async def send(self, url, *payloads, owner="acme", headers=None, **config):
        payloads = payloads or [{"idempotency_key": "key-1", "task_id": "task-1"}]
        config["url"] = url
        await self.store.commit(
            [op for body in payloads for op in enqueue(config, body, owner=owner, headers=headers)]
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()
        await self.store.close()


@pytest.fixture
async def sender():
    async with Sender() as sender:
        yield sender


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def numbered(count):
    return [{"idempotency_key": f"key-{number}"} for number in range(count)]


@pytest.mark.parametrize("path", ["", "/a/../%7eb//é?z=1&a=%7e#top", "?"])
@pytest.mark.slow
async def test_the_official_verifier_accepts_the_bytes_that_were_sent(sender, path):
    with Receiver() as receiver:
        await sender.send(receiver.url + path, {"name": "café", "n": 1.0})
        assert await sender.drain() == NOTHING | {"delivered": 1}
    [received], jwks = receiver.requests, await sender.jwks()
    assert received.body == '{"name":"café","n":1.0}'.encode()
    assert verify_webhook(received, jwks) == jwks["keys"][0]["kid"]
    assert "d" not in jwks["keys"][0]
    left = await sender.store.scan("webhooks/", limit=9)
    assert [key for key, value in left if value != b"0"] == ["webhooks/keys"]  # but an empty count

    received.body = received.body.replace(b"1.0", b"1")
    with pytest.raises(Exception, match=r"(?i)digest"):
        verify_webhook(received, jwks)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
async def test_the_official_verifier_accepts_the_legacy_hmac(sender):
    from adcp.signing.webhook_hmac import LegacyWebhookHmacOptions, verify_webhook_hmac

    with Receiver() as receiver:
        authentication = {"schemes": ["HMAC-SHA256"], "credentials": SECRET}
        await sender.send(receiver.url, {"name": "café", "n": 1.0}, authentication=authentication)
        await sender.drain()
    [received] = receiver.requests
    options = LegacyWebhookHmacOptions(SECRET.encode(), "seller", time.time())
    assert verify_webhook_hmac(headers=received.headers, body=received.body, options=options)
    assert not {"signature", "authorization"} & received.headers.keys()


async def test_the_legacy_bearer_mode_sends_the_token_and_no_signature(sender):
    with Receiver() as receiver:
        authentication = {"schemes": ["Bearer"], "credentials": SECRET}
        await sender.send(receiver.url, authentication=authentication, headers={"X-Token": "t"})
        await sender.drain()
    headers = receiver.requests[0].headers
    assert (headers["authorization"], headers["x-token"]) == (f"Bearer {SECRET}", "t")
    assert not {"signature", "x-adcp-signature"} & headers.keys()


async def test_text_that_would_split_a_header_is_never_sent(sender):
    with Receiver() as receiver:
        await sender.send(receiver.url, headers={"X-Token": "t\r\nX-Other: 1"})
        assert await sender.drain() == NOTHING | {"dead": 1}
    assert receiver.requests == []


async def test_a_retry_has_the_same_body_and_a_fresh_signature(store_url):
    async with Sender(store_url, webhook_first_retry_seconds=0.01) as sender:
        with Receiver(503, 404, 302) as receiver:
            sender.start()
            await sender.send(receiver.url)
            await asyncio.to_thread(receiver.wait)
        jwks = await sender.jwks()
    assert len({received.body for received in receiver.requests}) == 1
    assert len({received.headers["signature"] for received in receiver.requests}) == 4
    assert all(verify_webhook(received, jwks) for received in receiver.requests)


async def test_the_wait_doubles_and_a_longer_retry_after_is_obeyed(clock):
    async with Sender(webhook_first_retry_seconds=400) as sender:
        with Receiver(500, 500, (429, {"Retry-After": 3000}, b"")) as receiver:
            await sender.send(receiver.url)
            await sender.drain()
            for too_soon, late_enough in ((200, 401), (500, 801), (2900, 3001)):
                clock.advance(too_soon)
                assert await sender.drain() == NOTHING
                clock.advance(late_enough - too_soon)
                assert sum((await sender.drain()).values()) == 1
    assert [received.status for received in receiver.requests] == [500, 500, 429, 200]


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (409, "dead"),
        ((401, {"WWW-Authenticate": 'Signature error="webhook_signature_invalid"'}, b""), "dead"),
        ((401, {"WWW-Authenticate": "Bearer"}, b""), "retrying"),
        ((503, {"Retry-After": "9" * 5000}, b""), "retrying"),
        (202, "delivered"),
    ],
)
async def test_only_a_conflict_or_a_refused_signature_ends_the_retries(sender, answer, outcome):
    with Receiver(answer) as receiver:
        await sender.send(receiver.url)
        assert await sender.drain() == NOTHING | {outcome: 1}


async def test_a_dead_letter_is_listed_without_secrets_and_can_be_retried(sender, caplog):
    with Receiver(409) as receiver:
        authentication = {"schemes": ["Bearer"], "credentials": SECRET}
        await sender.send(f"{receiver.url}?key={SECRET}", authentication=authentication)
        await sender.drain()
        [letter] = await sender.dead_letters()
        expected = {"owner": "acme", "receiver": receiver.origin, "task_id": "task-1"}
        assert letter.items() >= (expected | {"attempts": 1, "error": "HTTP 409"}).items()
        assert SECRET not in json.dumps(letter) + caplog.text

        assert sorted(await asyncio.gather(*[sender.retry(letter["id"]) for _ in "ab"])) == [0, 1]
        assert await sender.drain() == NOTHING
    assert receiver.requests[0].body == receiver.requests[1].body
    assert await sender.dead_letters() == []
    assert not await sender.retry("no such é")


async def test_no_key_is_sent_again_after_the_declared_horizon(sender, clock):
    horizon = sender.capability("3.2")["delivery_retry_horizon_seconds"]
    with Receiver(503, 503) as receiver:
        await sender.send(receiver.url)
        await sender.drain()
        clock.advance(horizon - 600)
        assert await sender.drain() == NOTHING | {"retrying": 1}
        clock.advance(601)
        assert await sender.drain() == NOTHING | {"dead": 1}
        await sender.retry((await sender.dead_letters())[0]["id"])
        await sender.drain()
    first, second, by_hand = (received.json for received in receiver.requests)
    assert first == second
    assert by_hand["idempotency_key"] != first["idempotency_key"]
    assert by_hand["task_id"] == first["task_id"]


async def test_loopback_only_keeps_a_record_of_what_it_drops(sender):
    config = {"url": "https://buyer.test/hook"}
    sender.check(config)
    await sender.send(**config)
    assert await sender.drain() == NOTHING | {"dead": 1}
    assert "MCP_OUTBOUND_LOOPBACK_ONLY" in (await sender.dead_letters())[0]["error"]


async def test_nothing_is_sent_for_a_commit_that_failed(sender):
    with Receiver() as receiver:
        operations = enqueue({"url": receiver.url}, {}, owner="acme")
        with pytest.raises(Conflict):
            await sender.store.commit([Check("task", b"open"), *operations])
        assert await sender.drain() == NOTHING


async def test_a_stalled_receiver_with_a_backlog_delays_nobody_else():
    release = threading.Event()
    async with Sender(outbound_timeout_seconds=100, webhook_receiver_concurrency=2) as sender:
        with Receiver(answer=lambda _: release.wait() and 200) as slow, Receiver() as quick:
            await sender.send(slow.url, *numbered(450))
            sender.start()
            try:
                for owner in ("acme", "a", "b", "c"):
                    await sender.send(quick.url, *numbered(3), owner=owner)
                await asyncio.to_thread(quick.wait, 12)
                assert (len(slow.requests), slow.accepted) == (2, [])
            finally:
                await sender.close()
                release.set()


async def test_two_workers_send_each_webhook_once_under_one_key(store_url):
    async with Sender(store_url) as one, Sender(store_url) as other:
        with Receiver() as receiver:
            await one.send(receiver.url, *numbered(20))
            counts = await asyncio.gather(one.drain(), other.drain())
        [key] = (await one.jwks())["keys"]
    assert sum(count["delivered"] for count in counts) == 20
    assert set(Counter(received.body for received in receiver.requests).values()) == {1}
    assert all(key["kid"] in received.headers["signature-input"] for received in receiver.requests)


async def test_an_attempt_that_was_cut_short_is_made_again_when_its_lease_ends(clock):
    arrived, release = threading.Event(), threading.Event()
    async with Sender(outbound_timeout_seconds=100) as sender:
        with Receiver(answer=lambda _: arrived.set() or (release.wait() and 200)) as receiver:
            await sender.send(receiver.url)
            sender.start()
            await asyncio.to_thread(arrived.wait, 60)
            await sender.close()
            release.set()
            assert await sender.drain() == NOTHING
            clock.advance(106)
            assert await sender.drain() == NOTHING | {"delivered": 1}


async def test_delivery_goes_on_after_the_store_was_away(sender, monkeypatch):
    monkeypatch.setattr("adcp_http.webhooks.scheduler.PAUSE_SECONDS", 0.01)
    with Receiver() as receiver:
        await sender.send(receiver.url)
        for name in ("listen", "scan", "commit"):
            monkeypatch.setattr(sender.store, name, failing_once(getattr(sender.store, name)))
        sender.start()
        assert len(await asyncio.to_thread(receiver.wait)) == 1


def failing_once(method):
    failures = [StoreUnavailable("away")]

    async def call(*args, **kwargs):
        if failures:
            raise failures.pop()
        return await method(*args, **kwargs)

    return call


def test_delivery_starts_again_under_a_new_event_loop():
    sender = Sender()

    async def deliver(count):
        sender.start()
        sender.start()
        assert [task.get_name() for task in asyncio.all_tasks()].count("webhooks") == 1
        await sender.send(receiver.url)
        await asyncio.to_thread(receiver.wait, count)

    with Receiver() as receiver:
        asyncio.run(deliver(1))
        asyncio.run(deliver(2))
    asyncio.run(sender.__aexit__())


def test_an_empty_outbox_loads_no_heavy_module():
    script = """
import asyncio, sys
from adcp_http.store import open_store
from adcp_http.webhooks import Webhooks
from adcp_http.webhooks.options import WebhookOptions

async def main():
    webhooks = Webhooks(open_store("memory://"), WebhookOptions())
    webhooks.start()
    await webhooks.drain()
    print(*{"httpx2", "cryptography", "jwt"} & sys.modules.keys())

asyncio.run(main())
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert output.strip() == ""


async def test_a_new_key_is_published_before_it_signs_and_the_old_one_after(sender, clock):
    async def signer():
        with Receiver() as receiver:
            await sender.send(receiver.url)
            await sender.drain()
        return receiver.requests[0].headers["signature-input"].split('keyid="')[1].split('"')[0]

    async def published():
        return [key["kid"] for key in (await sender.jwks())["keys"]]

    old, new = await signer(), await sender.rotate_key()
    assert (await signer(), await published()) == (old, [old, new])
    clock.advance(61)
    assert (await signer(), await published()) == (new, [old, new])
    clock.advance(DAY)
    assert await published() == [new]
    newest = await sender.rotate_key(compromised=True)
    assert (await signer(), await published()) == (newest, [newest])


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"url": "http://buyer.test/"}, "https://"),
        ({"url": "https://10.0.0.1/"}, "public internet"),
        ({"url": "http://127.0.0.1:9/"}, "MCP_OUTBOUND_LOOPBACK_ONLY"),
        ({"url": "buyer.test"}, "well-formed"),
        ({"url": None}, "needs a url"),
        ({"authentication": {"schemes": ["Basic"], "credentials": SECRET}}, "schemes"),
        ({"authentication": {"schemes": ["Bearer"]}}, "credentials"),
        ({"authentication": {"schemes": ["Bearer"], "credentials": "a\r\nb"}}, "printable"),
    ],
)
def test_a_registration_that_can_never_work_is_refused_at_once(config, problem):
    with pytest.raises(ValueError, match=problem):
        Webhooks(None, WebhookOptions()).check({"url": "https://buyer.test/"} | config)


def test_a_legacy_registration_is_logged_without_its_secret(caplog):
    authentication = {"schemes": ["HMAC-SHA256"], "credentials": SECRET}
    config = {"url": f"https://buyer.test/{SECRET}", "authentication": authentication}
    Webhooks(None, WebhookOptions()).check(config)
    assert "https://buyer.test is registered in legacy HMAC-SHA256 mode" in caplog.text
    assert SECRET not in caplog.text
