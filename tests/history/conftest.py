import pytest

from adcp_http import HttpTransportOptions, create_app
from tests.operations import agent
from tests.support.rpc import Rpc


@pytest.fixture
async def serve():
    """`serve(**options)` gives a server, served in this process, and acme's client of it."""
    apps = []

    def serve(store="memory://", server=None, authenticate=None, **options):
        server = server or agent.build(store)
        usual = {"auth_tokens": {"acme": agent.TOKEN, "bolt": "token-of-bolt"}, "call_log": False}
        settings = HttpTransportOptions(**usual | options)
        apps.append(create_app(server, settings, authenticate=authenticate))
        return server, Rpc(app=apps[-1], token=agent.TOKEN)

    yield serve
    for app in apps:
        await app.close()
