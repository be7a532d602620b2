"""Every option of an app, in one place."""

from typing import Any, Self

from pydantic import ModelWrapValidatorHandler, model_validator

from adcp_http.core.options import CoreOptions
from adcp_http.middleware.options import SecurityOptions
from adcp_http.operations.options import OperationsOptions, serverless_mark
from adcp_http.settings import ConfigError, Given, option, unread_file
from adcp_http.signing.options import SigningOptions
from adcp_http.transports.options import A2aOptions, TransportOptions


class HttpTransportOptions(
    OperationsOptions, SigningOptions, CoreOptions, SecurityOptions, A2aOptions, TransportOptions
):
    """Keyword arguments win over `MCP_*` variables, which win over the TOML file."""

    shared_sections = ()

    server: str | None = option(
        None,
        "MCP_SERVER",
        "transport.server",
        "What `adcp_http:app`, the Lambda handler and the command line use, as "
        "`module:attribute`: an `AdcpServer`, or an app from `create_app`. Unset: the reference "
        "seller.",
    )

    @property
    def unread_file(self) -> str | None:
        return unread_file(self.config_file, (self.server or "").partition(":")[0])

    @model_validator(mode="after")
    def _limit_new_keys_like_requests(self) -> Self:
        if self.new_keys_per_minute is None:
            per_minute = self.rate_limit_max * 60_000 // self.rate_limit_window_ms
            vars(self)["new_keys_per_minute"] = max(per_minute, self.rate_limit_max)
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _notice_serverless_host(
        cls, given: dict[str, Any], validate: ModelWrapValidatorHandler[Self]
    ) -> Self:
        mark = serverless_mark()
        return validate({"serverless": Given(True, mark)} | given if mark else given)

    @model_validator(mode="after")
    def _keep_no_sessions_if_serverless(self) -> Self:
        if self.serverless and self.legacy_sse_enabled:
            raise ConfigError(
                "Legacy SSE needs a stream that stays open, which a serverless host "
                "(MCP_SERVERLESS) cannot hold: unset MCP_LEGACY_SSE_ENABLED"
            )
        if self.serverless and not self.stateless:
            vars(self)["stateless"] = True
            self._origins["stateless"] = "serverless"
        return self
