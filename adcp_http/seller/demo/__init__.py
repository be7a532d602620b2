"""`adcp-http serve --demo`: an invented publisher, whose past is played through the real tools."""

from pathlib import Path

from adcp_http.seller.demo.playing import fill as fill

SETTINGS = {"MCP_CATALOGUE": str(Path(__file__).with_name("catalogue.toml"))}
