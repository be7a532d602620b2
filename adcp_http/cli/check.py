"""`adcp-http check`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from adcp_http.cli.common import Failure, add_server_argument, printable, read_options, with_store

if TYPE_CHECKING:
    from adcp_http.applications import AdcpApp
    from adcp_http.runtime import Runtime
    from adcp_http.settings import Settings


def add_command(commands: Any) -> None:
    summary = "Show each option and its source, and try the agent and its store."
    parser: ArgumentParser = commands.add_parser("check", help=summary, description=summary)
    add_server_argument(parser)
    parser.set_defaults(run=run)


def run(chosen: Namespace) -> int:
    import asyncio

    from adcp_http.loading import load_app

    app = load_app(read_options(chosen))
    rows = list(_describe(app.options))
    widths = [min(max(len(row[column]) for row in rows), 36) for column in (0, 1)]
    for name, value, origin in rows:
        print(f"{name:{widths[0]}}  {value:{widths[1]}}  {origin}")
    print()
    for warning in _warnings(app):
        print(f"Warning: {warning}")
    asyncio.run(with_store(app.server, _try_agent(app)))
    return 0


def _describe(options: "Settings") -> Iterator[tuple[str, str, str]]:
    from pydantic_core import to_jsonable_python

    from adcp_http.settings import spelling_of
    from adcp_http.store import hide_password

    for name, field in type(options).model_fields.items():
        value = getattr(options, name)
        if name == "store_url":
            value = hide_password(value)
        elif spelling_of(field).secret and value:
            value = dict.fromkeys(value, "***") if name == "auth_tokens" else "***"
        plain = to_jsonable_python(value, fallback=lambda other: type(other).__name__)
        yield name, "-" if value is None else printable(plain), options.origin_of(name)


def _warnings(app: "AdcpApp") -> Iterator[str]:
    from adcp_http.operations.serverless import NO_STORE
    from adcp_http.settings import declared_variables, nearest, variables

    for name in sorted(variables()):
        unknown = name.startswith("MCP_") and name not in declared_variables
        if unknown and (meant := nearest(name, declared_variables, 0.8)):
            yield f"{name} is not a setting: did you mean {meant}?"
    if unread := app.options.unread_file:
        yield unread
    if app.options.auth == "none":
        yield "MCP_AUTH is none, so every tool is open to everyone"
    if not app.runtime.store.persistent:
        yield NO_STORE if app.options.serverless else "memory:// loses every booking at exit"


async def _try_agent(app: "AdcpApp") -> None:
    from adcp_http.core.protocol.specialisms import shortfalls

    server, store = app.server, app.runtime.store
    if store.persistent:
        identity = await store.probe()
        await app.stack.auth.check_store()
        print(f"{store!r} can be reached and written to")
        if identity is not None:
            state = "It is new and empty. " if store.is_new else ""
            print(f"{state}Its identity, to pin it with, is MCP_STORE_ID={identity.id}")
    runtime = server.bind(app.options)  # This call belongs in no log and no count.
    await runtime.start()
    reply = await runtime.invoke("get_adcp_capabilities")
    if reply.is_error:
        raise Failure("The agent cannot answer get_adcp_capabilities: the cause is logged above")
    products = await _try_products(runtime) if "get_products" in runtime.tools else None
    for shortfall in shortfalls(reply.structured_content, runtime.tools, products):
        print(f"Warning: {shortfall}")
    tools = ", ".join(tool["name"] for tool in server.tool_list())
    print(f"{server.name} {server.version} serves AdCP {server.get_adcp_version()}: {tools}")


async def _try_products(runtime: "Runtime") -> list[Any] | None:
    """Gives the products, if the reply has them all."""
    from adcp_http.caller import AuthInfo
    from adcp_http.core.protocol import dialects

    request = {"buying_mode": "wholesale", "adcp_version": runtime.get_adcp_version()}
    caller = AuthInfo("check", all_scopes=True)
    reply = (await runtime.invoke("get_products", request, caller)).structured_content
    if error := reply.get("adcp_error"):
        print(f"Warning: a wholesale get_products gives {error['code']}, so no product was checked")
    for product in reply.get("products", ()):
        if "format_options" not in product:
            print(f"Warning: {dialects.advice(product['product_id'])}")
    return None if reply.get("pagination", {}).get("has_more") else reply.get("products")
