"""A mail server on loopback that keeps what it is sent."""

import email
import email.policy
import ssl
from contextlib import contextmanager

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.support.certificates import self_signed
from tests.support.worker import free_port


class Mailbox:
    def __init__(self):
        self.port, self.messages, self.recipients = free_port(), [], []
        self.passwords = []
        self.settings = {
            "notice_email_to": "ops@news.example",
            "smtp_host": "127.0.0.1",
            "smtp_port": self.port,
            "smtp_security": "none",
        }

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        self.messages.append(
            email.message_from_bytes(envelope.content, policy=email.policy.default)
        )
        self.recipients += envelope.rcpt_tos
        return "250 OK"

    @property
    def texts(self):
        return [each.get_content() for each in self.messages]

    @contextmanager
    def open(self, **how):
        controller = Controller(
            self, "127.0.0.1", self.port, ready_timeout=60, server_hostname="mail", **how
        )
        controller.start()
        try:
            yield
        finally:
            controller.stop()

    def open_with_tls(self, security, certificate):
        """As `localhost`, with a new certificate. It takes any password."""
        self_signed("localhost", certificate)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)
        how = {"tls_context": tls} if security == "starttls" else {"ssl_context": tls}
        return self.open(authenticator=self._sign_in, auth_require_tls=security != "tls", **how)

    def _sign_in(self, server, session, envelope, mechanism, given):
        self.passwords.append(given.password)
        return AuthResult(success=True, auth_data=given)
