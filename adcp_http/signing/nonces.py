"""The replay cache, in the store so that every worker shares it."""

import logging

from adcp_http.signing.message import CLOCK_SKEW, MAX_LIFETIME, SignatureError, failure
from adcp_http.store import Add, Check, Conflict, Put, Store, key_of

logger = logging.getLogger(__name__)


class Nonces:
    """The nonces of one key."""

    def __init__(self, store: Store, buyer: str, kid: str, cap: int) -> None:
        self._store = store
        self._counter = key_of("nonces", buyer, kid)
        self._cap = cap
        self.near_cap = False

    async def require_room(self) -> None:
        """Step 9a, needed only while `near_cap`. `spend` has the last word."""
        [count] = await self._store.get(self._counter)
        self.near_cap = count is not None and int(count) >= self._cap
        if self.near_cap:
            raise self._abuse()

    async def spend(self, nonce: str, seconds: float) -> None:
        """Steps 12 and 13, in one commit."""
        key = f"{self._counter}/{nonce}"
        count_it = Add(self._counter, 1, MAX_LIFETIME + CLOCK_SKEW)
        try:
            [count] = await self._store.commit(
                [Check(key, None), Put(key, b"1", seconds, listed=False), count_it], durable=False
            )
        except Conflict:
            raise failure("replayed", "the nonce has been used") from None
        if count >= self._cap and not self.near_cap:
            self.near_cap = True
            logger.error("%s is at MCP_SIGNING_MAX_NONCES: is the key stolen?", self._counter)
        if count > self._cap:
            raise self._abuse()

    def _abuse(self) -> SignatureError:
        return failure("rate_abuse", f"the key has used {self._cap} nonces")
