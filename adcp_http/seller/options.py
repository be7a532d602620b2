"""Settings of the reference seller: the [seller] section."""

from pathlib import Path

from adcp_http import Settings, beside_file, option


class SellerOptions(Settings):
    catalogue: Path | None = option(
        None,
        "MCP_CATALOGUE",
        "seller.catalogue",
        "The reference seller's [catalogue](seller.md), in TOML or JSON. Unset: the example one.",
        anchor=beside_file,
    )
