"""Tells the publisher, by email or chat, what waits for them and what is about to lapse.

A job gathers what is new into one notice. The commit that marks it told also puts the notice in
the outbox for chat, and among the unsent mail, so that nothing is told twice or lost.
"""

import asyncio
import logging
import re
import ssl
from collections import defaultdict
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from typing import Annotated, Literal, Self
from urllib.parse import urljoin

from pydantic import model_validator

from adcp_http import (
    AdcpServer,
    ConfigError,
    Documents,
    JobContext,
    Json,
    Settings,
    TextList,
    new_id,
    option,
)
from adcp_http.seller import clock
from adcp_http.seller.catalogue.file import Lower, Publisher
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.creatives import queue, verdicts
from adcp_http.seller.media_buys import buys, waiting
from adcp_http.seller.media_buys.waiting import Waiting

log = logging.getLogger(__name__)

PERIOD_SECONDS = 60

_TOLD = "notices_told"
"""For each request that waits, the last thing that was said of it: "waiting" or "lapsing"."""
_UNSENT = "notices_unsent"
"""Lines for the next mail, each after the buyer that it is about."""
_TEST_WANTED = "upkeep", "test_notice"
_KEPT_SECONDS = 30 * 86_400
_AT_ONE_GO = 1_000
_MOST_LINES = 20
_MOST_NAMED = 5
_LONGEST_QUOTE = 60
_SMTP_TIMEOUT_SECONDS = 30
_ADDRESS = r"^[^\s@<>,;\"]+@[^\s@<>,;\"]+$"
# Look-alikes of what a chat or mail program would read as a mention, a link or markup.
_INERT = {ord(c): ord(c) + 0xFEE0 for c in '!"#&*/:<>@[\\]_`|~'} | {ord("."): "\N{ONE DOT LEADER}"}


class NoticeOptions(Settings):
    notice_email_to: TextList = option(
        (),
        "MCP_NOTICE_EMAIL_TO",
        "seller.notice_email_to",
        "Who gets the reference seller's [notices](creatives.md#notices) by email.",
    )
    notice_email_from: str | None = option(
        None,
        "MCP_NOTICE_EMAIL_FROM",
        "seller.notice_email_from",
        "Their sender. Unset: the first recipient.",
        pattern=_ADDRESS,
    )
    smtp_host: str | None = option(None, "MCP_SMTP_HOST", "seller.smtp_host", "Your mail server.")
    smtp_port: int | None = option(
        None,
        "MCP_SMTP_PORT",
        "seller.smtp_port",
        "Unset: 587 for `starttls`, 465 for `tls` and 25 for `none`.",
        gt=0,
        lt=65536,
    )
    smtp_security: Annotated[Literal["starttls", "tls", "none"], Lower] = option(
        "starttls",
        "MCP_SMTP_SECURITY",
        "seller.smtp_security",
        "`starttls` or `tls`, with the certificate verified; or `none`, which takes no password.",
    )
    smtp_user: str | None = option(
        None, "MCP_SMTP_USER", "seller.smtp_user", "The name to sign in to the mail server with."
    )
    smtp_password: str | None = option(
        None,
        "MCP_SMTP_PASSWORD",
        "seller.smtp_password",
        "Its password, in ASCII.",
        secret=True,
        pattern=r"^[ -~]+$",
    )
    notice_chat_url: str | None = option(
        None,
        "MCP_NOTICE_CHAT_URL",
        "seller.notice_chat_url",
        "An incoming webhook that takes Slack's form of message, for the same notices.",
        secret=True,
        pattern=r"^https?://\S+$",
    )

    @model_validator(mode="after")
    def _can_send_mail(self) -> Self:
        if bool(self.notice_email_to) != bool(self.smtp_host):
            raise ConfigError("Notices by email need both MCP_NOTICE_EMAIL_TO and MCP_SMTP_HOST")
        if bool(self.smtp_user) != bool(self.smtp_password):
            raise ConfigError("Set both MCP_SMTP_USER and MCP_SMTP_PASSWORD, or neither")
        if self.smtp_password and self.smtp_security == "none":
            raise ConfigError("MCP_SMTP_PASSWORD is sent only over TLS: change MCP_SMTP_SECURITY")
        for address in self.notice_email_to:
            if not re.fullmatch(_ADDRESS, address):
                raise ConfigError(f"MCP_NOTICE_EMAIL_TO has {address!r}: write name@example.com")
        return self


class Undelivered(ValueError):
    """The notice is kept, and tried again."""


class Notices:
    def __init__(
        self, server: AdcpServer, catalogue: LiveCatalogue, options: NoticeOptions
    ) -> None:
        self._server, self._catalogue, self._options = server, catalogue, options
        self.are_on = bool(options.notice_email_to or options.notice_chat_url)

    async def send_test(self) -> Json:
        """Sends a notice now, the way that any goes. Raises ValueError with what went wrong."""
        if not self.are_on:
            raise ValueError("Set MCP_NOTICE_EMAIL_TO and MCP_SMTP_HOST, or MCP_NOTICE_CHAT_URL")
        if url := self._options.notice_chat_url:
            self._server.webhooks.check({"url": url})
        await self._server.shared.put(*_TEST_WANTED, True)
        try:
            await self._server.jobs.run(self.send_notices.__name__)
        finally:
            outbox = await self._server.webhooks.drain() if url else {}
        return {"emailed_to": list(self._options.notice_email_to), "webhooks": outbox}

    async def send_notices(self, ctx: JobContext) -> None:
        try:
            await self._gather(ctx)
        finally:
            if self._options.notice_email_to:
                await self._mail_unsent(ctx.shared)

    async def _gather(self, ctx: JobContext) -> None:
        publisher, options = (await self._catalogue.current()).publisher, self._options
        await verdicts.queue_older_records(self._server)
        requests = await _requests_to_tell(ctx.shared)
        async with ctx.transaction() as work:
            about: list[tuple[str, str]] = []
            if await work.shared.get(*_TEST_WANTED):
                await work.shared.delete(*_TEST_WANTED)
                about.append(("", "This is a test. Notices reach you here."))
            for record, stage in requests:
                await work.shared.put(_TOLD, record.task_id, stage, ttl=_KEPT_SECONDS)
                about.append((record.principal, _about_request(record, stage, publisher)))
            about += _about_creatives(await _take_untold(work.shared))
            if not (lines := [line for _, line in about]):
                return
            if options.notice_email_to:
                await work.shared.put(_UNSENT, new_id("notice"), about, ttl=_KEPT_SECONDS)
            if options.notice_chat_url:
                message = {"text": _text(lines, publisher), "mrkdwn": False, "unfurl_links": False}
                is_queued = await work.send_webhook({"url": options.notice_chat_url}, message)
                if not (is_queued or options.notice_email_to):
                    raise Undelivered("The outbox did not take the notice: see MCP_NOTICE_CHAT_URL")

    async def _mail_unsent(self, shared: Documents) -> None:
        """All in one message, however long the mail server was away."""
        if not (unsent := await shared.list(_UNSENT, limit=_AT_ONE_GO)):
            return
        publisher = (await self._catalogue.current()).publisher
        text = _text([line for about in unsent for _, line in about], publisher)
        message_id = f"<{unsent.ids[-1]}@{publisher.domain}>"
        await asyncio.to_thread(_send_mail, self._options, publisher.name, text, message_id)
        await asyncio.gather(*(shared.delete(_UNSENT, id) for id in unsent.ids))


async def forget(shared: Documents, buyer: str) -> None:
    """Takes a buyer that is being erased out of the mail that has not been sent."""
    async for id, about in shared.items(_UNSENT):
        if not (others := [each for each in about if each[0] != buyer]):
            await shared.delete(_UNSENT, id)
        elif others != about:
            await shared.put(_UNSENT, id, others, ttl=_KEPT_SECONDS)


async def _requests_to_tell(shared: Documents) -> list[tuple[Waiting, str]]:
    """Those that lapse soonest come first, so that a long notice has room for them."""
    found: list[tuple[Waiting, str]] = []
    cursor = None
    while len(found) < _AT_ONE_GO:
        page = await shared.search(
            waiting.WAITING, buys.EVERYONE, sort="lapses_at", limit=200, cursor=cursor
        )
        records = [each for each in map(waiting.as_waiting, page) if not each.has_lapsed]
        told = await shared.get_many(_TOLD, (each.task_id for each in records))
        for record, said in zip(records, told, strict=True):
            if (stage := "lapsing" if _lapses_soon(record) else "waiting") != said:
                found.append((record, stage))
        if (cursor := page.cursor) is None:
            break
    return found


def _lapses_soon(record: Waiting) -> bool:
    """Within a day, and past the middle of its wait."""
    since, now, end = map(datetime.fromisoformat, (record.since, clock.now(), record.lapses_at))
    return (end - now).days < 1 and end - now <= now - since


async def _take_untold(shared: Documents) -> list[queue.Entry]:
    entries = (await queue.page(shared, limit=_AT_ONE_GO, told=False)).items
    for entry in entries:
        entry.told = True
        await queue.put(shared, entry)
    return entries


def _about_request(record: Waiting, stage: str, publisher: Publisher) -> str:
    what = f"A change to {record.media_buy_id}" if record.media_buy_id else "An order"
    if name := (record.order or {}).get("name"):
        what += f", {_quoted(name)},"
    when = clock.local(record.lapses_at, publisher.zone)
    state = "is about to lapse" if stage == "lapsing" else "waits for your approval"
    return (
        f"{what} from {_quoted(record.principal)} {state}. "
        f"Answer {record.task_id} by {when:%Y-%m-%d %H:%M %Z}."
    )


def _about_creatives(entries: list[queue.Entry]) -> list[tuple[str, str]]:
    by_buyer = defaultdict(list)
    for entry in entries:
        by_buyer[entry.buyer].append(entry.key.partition("/")[2])
    lines = []
    for buyer, ids in by_buyer.items():
        count, verb = (
            ("A creative", "waits") if len(ids) == 1 else (f"{len(ids)} creatives", "wait")
        )
        named = ", ".join(map(_quoted, ids[:_MOST_NAMED])) + " and others" * (
            len(ids) > _MOST_NAMED
        )
        lines.append((buyer, f"{count} from {_quoted(buyer)} {verb} for your review: {named}."))
    return lines


def _quoted(text: str) -> str:
    """A buyer's words, short, on one line, and with no power in any program that shows them."""
    shown = "".join(c if c.isprintable() else " " for c in text[:_LONGEST_QUOTE])
    return f'"{shown.translate(_INERT)}{"…" * (len(text) > _LONGEST_QUOTE)}"'


def _text(lines: list[str], publisher: Publisher) -> str:
    if (more := len(lines) - _MOST_LINES) > 0:
        lines = [*lines[:_MOST_LINES], f"And {more:,} more."]
    console = urljoin(str(publisher.agent_url), "/console")
    return "\n".join([*lines, "", f"See {console} or run: python -m adcp_http.seller pending"])


def _send_mail(options: NoticeOptions, publisher: str, text: str, message_id: str) -> None:
    import smtplib
    from email.message import EmailMessage
    from email.utils import formatdate

    message = EmailMessage()
    message["Subject"] = f"{' '.join(publisher.split())}: waiting for your answer"
    message["From"] = options.notice_email_from or options.notice_email_to[0]
    message["To"] = ", ".join(options.notice_email_to)
    message["Date"] = formatdate()
    message["Message-ID"] = message_id
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(text, cte="quoted-printable")

    host, security, tls = (
        options.smtp_host or "",
        options.smtp_security,
        ssl.create_default_context(),
    )
    port = options.smtp_port or {"starttls": 587, "tls": 465, "none": 25}[security]
    connect = partial(smtplib.SMTP_SSL, context=tls) if security == "tls" else smtplib.SMTP
    try:
        # Not its own `with`, in which a failed QUIT would undo a message that has been taken.
        with closing(connect(host, port, "localhost", timeout=_SMTP_TIMEOUT_SECONDS)) as smtp:
            if security == "starttls":
                smtp.starttls(context=tls)
            if options.smtp_user and options.smtp_password:
                smtp.login(options.smtp_user, options.smtp_password)
            for address, answer in smtp.send_message(message).items():
                log.warning("The mail server refused a notice for %s: %r", address, answer)
            with suppress(OSError):
                smtp.quit()
    except OSError as error:
        raise Undelivered(
            f"The mail server {host}:{port} did not take the notice: {error}"
        ) from None
