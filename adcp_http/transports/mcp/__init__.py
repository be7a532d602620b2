"""MCP over Streamable HTTP, legacy SSE and two-way links."""
