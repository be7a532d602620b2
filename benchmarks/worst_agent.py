"""An agent with every tool, each open to strangers if it can be, and a route for its CPU time."""

import time

from starlette.responses import JSONResponse

from adcp_http import AdcpError, AdcpServer, create_app
from adcp_http.core.protocol import schemas
from benchmarks import handlers

server = AdcpServer("worst", "1.0.0")
BUILT_IN = {
    *("get_adcp_capabilities", "comply_test_controller", "get_task_status", "list_tasks"),
    *schemas.UNLISTED_TOOLS,
}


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
    creatives = request.get("creatives", ())
    return {
        "creatives": [{"creative_id": c["creative_id"], "action": "created"} for c in creatives]
    }


@server.tool
async def sync_audiences(request):
    audiences = request.get("audiences", ())
    return {
        "audiences": [{"audience_id": a["audience_id"], "action": "created"} for a in audiences]
    }


def _add_declining(name):
    async def decline(request):
        raise AdcpError("UNSUPPORTED_FEATURE", "This agent only reads the request")

    decline.__name__ = name
    reads = not any(contract.mutating for contract in schemas.contracts(name).values())
    server.tool(decline, public=reads)


for _name in {name for release in schemas.RELEASES for name in schemas.manifest(release)["tools"]}:
    if _name not in BUILT_IN and _name not in globals():
        _add_declining(_name)


async def cpu_seconds(request):
    return JSONResponse(time.process_time())


def __getattr__(name):
    """The app is made on demand, since the search calls the server in process."""
    if name != "app":
        raise AttributeError(name)
    app = create_app(server)
    app.add_route("/cpu", cpu_seconds)
    return app
