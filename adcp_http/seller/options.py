"""Settings of the reference seller: the [seller] section."""

from pathlib import Path

from adcp_http import Settings, TextList, beside_file, option


class SellerOptions(Settings):
    catalogue: Path | None = option(
        None,
        "MCP_CATALOGUE",
        "seller.catalogue",
        "The reference seller's [catalogue](seller.md), in TOML or JSON. Unset: the example one.",
        anchor=beside_file,
    )
    sandbox_callers: TextList = option(
        (),
        "MCP_SANDBOX_CALLERS",
        "seller.sandbox_callers",
        "Callers with test credentials: every account that they open is a sandbox account.",
    )
