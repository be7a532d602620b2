"""The official Python AdCP SDK: plain dicts, its default validation, uvloop, no access log."""

import asyncio
import logging

import uvloop
from adcp.server import ADCPHandler, IdempotencyStore, MemoryBackend, serve
from adcp.server.auth import (
    BearerTokenAuth,
    Principal,
    auth_context_factory,
    validator_from_token_map,
)

from benchmarks import handlers
from benchmarks.peers import read_setup

setup = read_setup()


def backend():
    if not setup.store_url:
        return MemoryBackend()
    from adcp.server.idempotency import PgBackend, create_lazy_backend
    from psycopg_pool import AsyncConnectionPool

    async def connect():
        pools = [AsyncConnectionPool(setup.store_url, min_size=16, open=False) for _ in range(2)]
        for pool in pools:
            await pool.open(wait=True)
        durable = PgBackend(pool=pools[0], lock_pool=pools[1])
        await durable.create_schema()
        return durable

    return create_lazy_backend(connect)


idempotency = IdempotencyStore(backend=backend(), ttl_seconds=86400)


class Seller(ADCPHandler):
    async def get_products(self, params, context=None):
        return handlers.get_products(params)

    @idempotency.wrap
    async def create_media_buy(self, params, context=None):
        return handlers.create_media_buy(params)

    @idempotency.wrap
    async def sync_creatives(self, params, context=None):
        return handlers.sync_creatives(params)


def credentials():
    if setup.auth == "signed":
        from adcp.server import RequestSignatureVerification
        from adcp.signing import StaticSignerKeys

        keys = StaticSignerKeys({"https://buyer.example": {"keys": [setup.public_key]}})
        verification = RequestSignatureVerification(
            signer_keys=keys,
            required_for=frozenset(handlers.TOOLS),
            covers_content_digest="required",
            signing_profile_version="3.2",
        )
        return {"request_signature_verification": verification}
    tokens = validator_from_token_map({setup.token: Principal(caller_identity="buyer")})
    return {"auth": BearerTokenAuth(validate_token=tokens), "context_factory": auth_context_factory}


if __name__ == "__main__":
    logging.disable(logging.INFO)
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    serve(
        Seller(),
        host="127.0.0.1",
        port=setup.port,
        transport="a2a" if setup.mode == "a2a" else "streamable-http",
        stateless_http=setup.mode == "stateless",
        **credentials(),
    )
