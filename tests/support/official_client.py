"""The official Python AdCP client."""

from contextlib import asynccontextmanager


@asynccontextmanager
async def official_client(url, protocol, token, **settings):
    """Yields the client, and `call(tool, request)`, which takes and gives plain JSON."""
    import adcp

    async def call(tool, request):
        model = getattr(adcp.types, tool.title().replace("_", "") + "Request")
        result = await getattr(client, tool)(model.model_validate(request))
        assert result.success, result.error
        return result.data.model_dump(mode="json", exclude_none=True)

    agent = adcp.AgentConfig(
        id="seller",
        agent_uri=url,
        protocol=protocol,
        auth_token=token,
        auth_type="bearer",
        auth_header="Authorization",
        timeout=60,
    )
    async with adcp.ADCPClient(agent, account_policy="off", **settings) as client:
        yield client, call
