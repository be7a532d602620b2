"""Every option of an app, in one place."""

from typing import Self

from pydantic import model_validator

from adcp_http.core.options import CoreOptions
from adcp_http.edge.options import EdgeOptions
from adcp_http.settings import option
from adcp_http.signing.options import SigningOptions
from adcp_http.transports.options import TransportOptions


class HttpTransportOptions(SigningOptions, CoreOptions, EdgeOptions, TransportOptions):
    """Keyword arguments win over `MCP_*` variables, which win over the TOML file."""

    server: str | None = option(
        None,
        "MCP_SERVER",
        "transport.server",
        "The `AdcpServer` that `adcp_http:app` serves, as `module:attribute`. "
        "Unset: the reference seller.",
    )

    @model_validator(mode="after")
    def _limit_new_keys_like_requests(self) -> Self:
        if self.new_keys_per_minute is None:
            per_minute = self.rate_limit_max * 60_000 // self.rate_limit_window_ms
            vars(self)["new_keys_per_minute"] = max(per_minute, self.rate_limit_max)
        return self
