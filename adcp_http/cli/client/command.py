"""What `adcp-http call` does, from its arguments to its exit code."""

import uuid
from argparse import Namespace
from contextlib import closing

from adcp_http.cli.client import inputs, output
from adcp_http.cli.client.connection import Connection
from adcp_http.cli.client.output import Answer, Exit, Failure, as_object
from adcp_http.cli.client.over_a2a import A2aClient, looks_like_a2a
from adcp_http.cli.client.over_mcp import McpClient
from adcp_http.core.protocol import schemas
from adcp_http.json import Json
from adcp_http.outbound.guard import is_loopback


def run(arguments: Namespace) -> int:
    try:
        answer = _call(arguments)
    except Failure as failure:
        output.note(f"adcp-http call: {failure}")
        if arguments.json and failure.error:
            output.show({"error": failure.error}, as_json=True)
        return failure.code
    output.show(answer.content, as_json=arguments.json)
    content = as_object(answer.content)
    if content.get("status") == "submitted" and "task_type" not in content:
        output.note("The work goes on: call get_task_status with this task_id")
    return Exit.FAILED if answer.is_error else Exit.DONE


def _call(arguments: Namespace) -> Answer:
    url, tool = inputs.read_url(arguments.url), inputs.read_tool(arguments.tool)
    request = inputs.read_request(arguments.arguments)
    token, sign = inputs.read_token(arguments, url), inputs.read_signer(arguments)
    if token is not None and url.scheme == "http" and not is_loopback(url):
        output.note("Warning: the token goes unencrypted. Use an https URL")
    _add_key(tool, request)
    client = A2aClient if arguments.a2a or looks_like_a2a(url) else McpClient
    with closing(Connection(url, token, sign, arguments.timeout)) as connection:
        return client(connection, output.progress).call(tool, request)


def _add_key(tool: str, request: Json) -> None:
    """The key is shown before anything is sent, so that a call that is cut off can be retried."""
    needs_key = any(contract.mutating for contract in schemas.contracts(tool).values())
    if needs_key and "idempotency_key" not in request:
        key = request["idempotency_key"] = str(uuid.uuid4())
        output.note(f'To retry this call safely, add "idempotency_key": "{key}"')
