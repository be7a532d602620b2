"""The publisher is told once, by a real mail server and a chat webhook on loopback."""

import asyncio

import pytest

from adcp_http import ConfigError, HttpTransportOptions
from adcp_http.middleware.buyers import roster
from adcp_http.seller import Seller, SellerOptions
from tests.seller.buyer import GUARANTEED, SANDBOX_ACCOUNT, Buyer, banner, in_days
from tests.support.clock import Clock
from tests.support.mail import Mailbox
from tests.support.receiver import Receiver


@pytest.fixture
def mailbox():
    return Mailbox()


@pytest.fixture
async def start():
    sellers = []

    def start(store="memory://", **settings):
        sellers.append(seller := Seller(SellerOptions(**settings), store=store))
        seller.bind(HttpTransportOptions(outbound_loopback_only=True))
        return seller

    yield start
    for seller in sellers:
        await seller.close()


async def tell(seller):
    await seller.jobs.run("send_notices")
    await seller.webhooks.drain()


@pytest.mark.slow
async def test_two_workers_send_one_message_for_all_that_is_new(start, mailbox, tmp_path):
    with mailbox.open(), Receiver() as chat:
        settings = mailbox.settings | {"notice_chat_url": chat.url}
        workers = [start(f"sqlite:///{tmp_path}/store.db", **settings) for _ in range(2)]
        buyer = Buyer(workers[0])
        await buyer.call("sync_creatives", creatives=[banner(f"c{n}") for n in range(100)])
        task = await buyer.buy(GUARANTEED)
        await Buyer(workers[0], account=SANDBOX_ACCOUNT).running_buy(GUARANTEED)
        await asyncio.gather(*map(tell, workers))
        await buyer.call("sync_creatives", creatives=[banner("c1", name="Renamed")])
        await tell(workers[1])
    for [text] in mailbox.texts, [each.json["text"] for each in chat.requests]:
        assert '100 creatives from "ann" wait for your review' in text
        assert text.count("waits for your approval") == 1 and task["task_id"] in text


async def test_mail_outlasts_an_outage_and_chat_does_not_wait_for_it(start, mailbox):
    with Receiver() as chat:
        seller = start(**mailbox.settings, notice_chat_url=chat.url)
        for id in "first", "second":
            await Buyer(seller).call("sync_creatives", creatives=[banner(id)])
            with pytest.raises(ValueError, match=f"127.0.0.1:{mailbox.port} did not take"):
                await tell(seller)
        with mailbox.open():
            await tell(seller)
            await tell(seller)
    [text] = mailbox.texts
    assert '"first"' in text and '"second"' in text
    assert len(chat.requests) == 2


async def test_one_warning_comes_before_an_order_lapses(start, mailbox, monkeypatch):
    clock, seller = Clock(monkeypatch), start(**mailbox.settings)
    late, answered = [await Buyer(seller).buy(GUARANTEED, end_time=in_days(3)) for _ in range(2)]
    with mailbox.open():
        await tell(seller)
        await seller.tasks.approve(answered["task_id"])
        for hours, messages in (47, 1), (2, 2), (1, 2), (48, 2):
            clock.advance(hours * 3600)
            await tell(seller)
            assert len(mailbox.texts) == messages
    assert f"is about to lapse. Answer {late['task_id']}" in mailbox.texts[1]
    assert answered["task_id"] not in mailbox.texts[1]


async def test_a_buyers_text_stays_text(start, mailbox):
    words = "x\r\nBcc: a@b.example <!channel> @all *[a](https://b.example)*"
    with mailbox.open(), Receiver() as chat:
        seller = start(**mailbox.settings, notice_chat_url=chat.url)
        await Buyer(seller).buy(GUARANTEED | {"creatives": [banner(words)]}, name=words)
        await tell(seller)
    assert mailbox.recipients == ["ops@news.example"]
    assert not any("b.example" in value for value in mailbox.messages[0].values())
    for text in mailbox.texts[0], chat.requests[0].json["text"]:
        assert (len(text.splitlines()), text.count("channel")) == (4, 2)
        assert not any(mark in text for mark in ("@", "<", "*", "[", "b.example"))


@pytest.mark.slow
@pytest.mark.parametrize("security", ["starttls", "tls"])
async def test_the_password_goes_only_to_a_verified_server(
    start, mailbox, tmp_path, monkeypatch, security
):
    login = {"smtp_security": security, "smtp_user": "ops", "smtp_password": "hunter2"}
    seller = start(**mailbox.settings | login | {"smtp_host": "localhost"})
    with mailbox.open_with_tls(security, tmp_path / "mail.pem"):
        with pytest.raises(ValueError, match="CERTIFICATE_VERIFY_FAILED"):
            await seller.notices.send_test()
        assert mailbox.passwords == []
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "mail.pem"))
        assert (await seller.notices.send_test())["emailed_to"] == ["ops@news.example"]
    assert mailbox.passwords == [b"hunter2"] and "This is a test" in mailbox.texts[0]


async def test_a_server_that_offers_no_tls_gets_nothing(start, mailbox):
    seller = start(**mailbox.settings | {"smtp_security": "starttls"})
    with mailbox.open(), pytest.raises(ValueError, match="STARTTLS"):
        await seller.notices.send_test()
    assert mailbox.messages == []


async def test_with_no_channel_there_is_no_job(start):
    seller = start()
    assert "send_notices" not in [job.name for job in await seller.jobs.list()]
    with pytest.raises(ValueError, match="MCP_NOTICE_CHAT_URL"):
        await seller.notices.send_test()


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"smtp_host": None}, "MCP_SMTP_HOST"),
        ({"notice_email_to": "ops"}, "name@example.com"),
        ({"smtp_user": "ops"}, "MCP_SMTP_PASSWORD"),
        ({"smtp_user": "ops", "smtp_password": "hunter2"}, "only over TLS"),
        ({"notice_chat_url": "chat.example/hunter2"}, "notice_chat_url"),
    ],
)
def test_wrong_settings_stop_the_start_and_show_no_secret(mailbox, wrong, named):
    with pytest.raises(ConfigError, match=named) as raised:
        SellerOptions(**mailbox.settings | wrong)
    assert "hunter2" not in str(raised.value)


async def test_mail_that_is_not_sent_yet_forgets_a_buyer_who_is_erased(start, mailbox, monkeypatch):
    monkeypatch.setattr(roster, "USABLE_SECONDS", 0)
    seller = start(**mailbox.settings)
    for buyers in ["zebra", "ann"], ["zebra"]:
        for name in buyers:
            await Buyer(seller, name).call("sync_creatives", creatives=[banner(f"c{len(buyers)}")])
        with pytest.raises(ValueError, match="did not take"):
            await tell(seller)
    await seller.buyers.erase("zebra")
    with mailbox.open():
        await tell(seller)
    [text] = mailbox.texts
    assert '"ann"' in text and "zebra" not in text
