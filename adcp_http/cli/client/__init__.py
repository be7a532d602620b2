"""The client behind `adcp-http call`. It never imports the `mcp` SDK, which is slow to load."""
