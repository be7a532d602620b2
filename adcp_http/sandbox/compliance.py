"""`server.compliance`: the test controller's scenarios, and a clean start for a test run."""

from collections.abc import Callable
from typing import Any, TypeVar

from adcp_http.core.call import Agent, Handler, begin
from adcp_http.core.documents.records import DOCUMENTS, read_record
from adcp_http.core.idempotency.claims import CLAIMS, LEASES, REPLIES, SANDBOX, SPENT, read_claim
from adcp_http.core.registry import as_handler
from adcp_http.store import Delete, scan_all

Function = TypeVar("Function", bound=Callable[..., Any])


class Compliance:
    def __init__(self, agent: Agent, scenarios: dict[str, Handler]) -> None:
        self._agent = agent
        self._scenarios = scenarios

    def scenario(self, function: Function) -> Function:
        """Registers the test controller's scenario that has the function's name.

        It gets the request's `params` and a `ctx` whose documents are only those that sandbox
        accounts wrote. It returns the reply's fields, or raises `AdcpError`.
        """
        self._scenarios[function.__name__] = as_handler(function)
        return function

    async def reset(self) -> None:
        """Forgets documents, tasks and idempotency keys.

        On `memory://` it forgets them all. On any other store it needs `MCP_SANDBOX`, and
        forgets only what sandbox accounts wrote.
        """
        store = self._agent.store
        everything = not store.persistent
        if not everything and not self._agent.options.sandbox:
            raise RuntimeError(
                "compliance.reset() would delete stored data: use memory://, or set MCP_SANDBOX"
            )
        async for key, stored in scan_all(store, DOCUMENTS):
            if everything or read_record(stored).sandbox:
                await self._forget_document(key, everything)
        async for key, stored in scan_all(store, SPENT):
            if everything or stored == SANDBOX:
                await store.commit([Delete(key), Delete(REPLIES + key.removeprefix(SPENT))])
        async for key, stored in scan_all(store, CLAIMS):
            claim, lease = read_claim(stored), LEASES + key.removeprefix(CLAIMS)
            if everything or claim.call.sandbox:
                await store.commit([Delete(key), Delete(lease), *claim.uncounting()])

    async def _forget_document(self, key: str, even_if_live: bool) -> None:
        async with begin(self._agent) as transaction:
            (record,) = await transaction.read(key)
            if record and (even_if_live or record.sandbox):
                transaction.write(key, None)
                await transaction.commit()
