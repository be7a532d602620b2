"""`ctx`: what a handler gets beside the request."""

import logging
from typing import Any

from adcp_http.caller import AuthInfo
from adcp_http.core.call import Call, HttpInfo
from adcp_http.core.documents.collections import SHARED, Documents, private
from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.violations import find_violations, schema_error
from adcp_http.core.tasks import records as task_records
from adcp_http.json import Json, decode, encode

log = logging.getLogger(__name__)


class Context:
    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def auth_info(self) -> AuthInfo | None:
        return self._call.auth_info

    @property
    def account(self) -> Any:
        """What `resolve_account` returned, else the reference as sent; None if none was."""
        return self._call.account

    @property
    def account_id(self) -> str | None:
        """One stable name for the account, however the request spelt it."""
        return self._call.account_id

    @property
    def sandbox(self) -> bool:
        """Whether the account is a test account, for which nothing real may happen."""
        return bool(self._call.transaction.sandbox)

    @property
    def sandbox_caller(self) -> bool:
        """Whether the caller has test credentials, and so has only sandbox accounts."""
        return self._call.sandbox_caller

    @property
    def adcp_version(self) -> str:
        """The release that answers this call, such as "3.1"."""
        return self._call.contract.release

    @property
    def http(self) -> HttpInfo | None:
        return self._call.http

    @property
    def downstream_key(self) -> str | None:
        """An idempotency key for your own ad server: the same on every retry of this request."""
        return self._call.downstream_key

    @property
    def schema_error_code(self) -> str:
        """The code with which this agent refuses a request that breaks a schema."""
        return self._call.options.schema_error_code

    @property
    def store(self) -> Documents:
        """The caller's private documents."""
        return Documents(private(self._principal()), lambda: self._call.transaction)

    @property
    def shared(self) -> Documents:
        """The seller's own documents, written in the same commit."""
        return Documents(SHARED, lambda: self._call.transaction)

    async def progress(
        self, done: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Tells the buyer how far the call has got, if the buyer asked to know."""
        if self._call.progress:
            try:
                await self._call.progress(done, total, message)
            except Exception as error:
                log.debug("Progress did not reach the buyer: %r", error)

    async def submit(self, message: str | None = None, *, task_id: str | None = None) -> Json:
        """Hands the work off as a task, and gives the `submitted` reply to return."""
        self._principal()
        return await task_records.open_task(self._call, message, task_id)

    def discard_writes(self) -> None:
        """Drops what this call has written so far, as a dry run must. A task is kept."""
        task_records.discard_all_but_the_task(self._call.transaction)

    def require_valid(self, value: Any, schema: str) -> None:
        """Refuses the call unless the value fits a schema of this release: "core/product.json"."""
        validator = schemas.validator(self.adcp_version, schema)
        text = encode(value)  # It may hold a model or a date, so its JSON form is judged.
        if not validator.is_valid(sent := decode(text)):
            violations = find_violations(validator, sent, len(text))
            raise schema_error(self.schema_error_code, violations)

    def _principal(self) -> str:
        if self._call.auth_info is None:
            raise AdcpError("AUTH_MISSING", "This request needs credentials")
        return self._call.auth_info.principal
