"""What an app tells buyers about its own features: capabilities and well-known documents."""

from functools import partial

from starlette.types import ASGIApp

from adcp_http.core.capabilities import agent_type
from adcp_http.core.context import Context
from adcp_http.core.protocol.schemas import UNLISTED_TOOLS
from adcp_http.exchange import Exchange
from adcp_http.json import Json
from adcp_http.options import HttpTransportOptions
from adcp_http.routing import document
from adcp_http.runtime import Runtime
from adcp_http.signing import brand_json, capability

BRAND_PATH = "/.well-known/brand.json"


class Discovery:
    def __init__(self, server: Runtime, options: HttpTransportOptions) -> None:
        self._server = server
        # A2A buyers are often given the bare address, and look that up to verify a webhook.
        self._paths = ["/mcp", "/a2a", "/"] if options.a2a_enabled else ["/mcp"]

    @property
    def routes(self) -> dict[str, ASGIApp]:
        ours = {"/.well-known/jwks.json": document(self._keys), BRAND_PATH: document(self._brand)}
        declared = self._server.registry.well_known
        return ours | {f"/.well-known/{n}": document(partial(self._declared, n)) for n in declared}

    async def _declared(self, name: str, exchange: Exchange) -> Json:
        return await self._server.registry.well_known[name]()

    async def _keys(self, exchange: Exchange) -> Json:
        return await self._server.webhooks.jwks()

    async def _brand(self, exchange: Exchange) -> Json:
        server = self._server
        role = agent_type(server.tools, server.get_adcp_version(), server.registry.capabilities)
        return brand_json(exchange.base_url, server.name, role, self._paths)


def app_capabilities(options: HttpTransportOptions, server: Runtime, ctx: Context) -> Json:
    release = ctx.adcp_version
    declared: Json = {}
    if options.oauth_enabled and release >= "3.2":
        declared["oauth"] = {"supported": True}
    if options.signing_enabled:
        listed = [name for name in server.tools if name not in UNLISTED_TOOLS]
        declared["request_signing"] = capability(options, release, listed)
    if "tasks/get" in server.tools:
        declared["webhook_signing"] = server.webhooks.capability(release)
    # Since 3.1 the schema allows only https here. 3.0's is open, and an agent whose
    # webhooks stay on loopback has no network between it and those who check them.
    may_be_plain = options.outbound_loopback_only and release == "3.0"
    if ctx.http and (ctx.http.scheme == "https" or may_be_plain):
        declared["identity"] = {
            "brand_json_url": ctx.http.base_url + BRAND_PATH,
            "key_origins": {"webhook_signing": f"{ctx.http.scheme}://{ctx.http.host}"},
        }
    return declared
