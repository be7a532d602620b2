"""The test agent over stdio."""

import asyncio

from mcp.server.stdio import stdio_server

from tests.transports.mcp.full_agent import server


async def main():
    await server.connect(stdio_server())
    await server.wait_closed()
    await server.close()


asyncio.run(main())
