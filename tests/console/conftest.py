import pytest
from argon2 import PasswordHasher

from adcp_http import AuthInfo, HttpTransportOptions, create_app
from adcp_http.core import operators
from tests.console import agent
from tests.support.console import add_operators
from tests.support.samples import buy_request


@pytest.fixture
def quick_hashes(monkeypatch):
    hasher = PasswordHasher(time_cost=1, memory_cost=8, parallelism=1)
    monkeypatch.setattr(operators, "_hasher", lambda: hasher)


@pytest.fixture
async def make_app(quick_hashes):
    """The apps of one test are workers of one agent, unless they are given another server."""
    made, shared = [], agent.build("memory://")

    async def make(server=shared, **options):
        if "auth" not in options:
            options["auth_tokens"] = {"acme": "acme-secret-token"}
        made.append(app := create_app(server, HttpTransportOptions(**options)))
        if not await server.operators.exist():
            await add_operators(server.operators)
        return app

    yield make
    for app in made:
        await app.close()


@pytest.fixture
async def app(make_app):
    return await make_app()


@pytest.fixture
def order(app):
    async def order(buyer="acme", **changes):
        caller = AuthInfo(buyer, all_scopes=True)
        reply = await app.server.invoke("create_media_buy", buy_request(**changes), caller)
        return reply.structured_content.get("task_id")

    return order
