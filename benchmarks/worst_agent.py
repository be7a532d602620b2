"""An agent with every tool, each open to strangers if it can be."""

from adcp_http import AdcpError, AdcpServer
from adcp_http.core.protocol import schemas
from benchmarks import handlers

server = AdcpServer("worst", "1.0.0")
BUILT_IN = {"get_adcp_capabilities", "comply_test_controller", "get_task_status", "list_tasks"}


@server.tool(public=True)
async def get_products(request):
    return handlers.get_products({"brief": "3 plain"})


@server.tool(rerunnable=True)
async def create_media_buy(request):
    if len(request.get("packages", ())) != 1 or "budget" not in request["packages"][0]:
        raise AdcpError("INVALID_REQUEST", "This agent books one package, with a budget")
    return handlers.create_media_buy(request)


@server.tool
async def sync_creatives(request):
    return handlers.sync_creatives({"creatives": []} | request)


@server.tool
async def sync_audiences(request):
    ids = [audience["audience_id"] for audience in request.get("audiences", ())]
    return {"audiences": [{"audience_id": id, "action": "created"} for id in ids]}


def _add_declining(name):
    async def decline(request):
        raise AdcpError("UNSUPPORTED_FEATURE", "This agent only reads the request")

    decline.__name__ = name
    server.tool(decline, public=not any(x.mutating for x in schemas.contracts(name).values()))


_ALL = {name for release in schemas.RELEASES for name in schemas.manifest(release)["tools"]}
for _name in _ALL.difference(BUILT_IN, schemas.UNLISTED_TOOLS, globals()):
    _add_declining(_name)
