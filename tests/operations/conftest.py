import pytest

from adcp_http import HttpTransportOptions, create_app
from tests.operations import agent
from tests.support.rpc import Rpc


@pytest.fixture
async def serve():
    """`serve(**options)` gives an app, in this process, and a client of it."""
    apps = []

    def serve(store="memory://", **options):
        defaults = {"auth_tokens": {"acme": agent.TOKEN}, "metrics_token": agent.METRICS_TOKEN}
        apps.append(create_app(agent.build(store), HttpTransportOptions(**defaults | options)))
        return apps[-1], Rpc(app=apps[-1], token=agent.TOKEN)

    yield serve
    for app in apps:
        await app.close()
