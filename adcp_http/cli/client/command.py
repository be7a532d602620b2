"""What `adcp-http call` does, from reading what the user gave to its exit code."""

import os
import re
import sys
import uuid
from argparse import Namespace
from contextlib import closing
from functools import partial
from pathlib import Path

from adcp_http import json
from adcp_http.cli.client import output
from adcp_http.cli.client.connection import Connection, Signer, Token
from adcp_http.cli.client.output import Answer, Exit, Failure
from adcp_http.cli.client.over_a2a import A2aClient, looks_like_a2a
from adcp_http.cli.client.over_mcp import McpClient
from adcp_http.cli.common import TOKEN_VARIABLE
from adcp_http.core.protocol import schemas
from adcp_http.json import Json, as_object
from adcp_http.outbound.guard import is_loopback
from adcp_http.outbound.urls import BadUrl, Url, parse_url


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
    url, tool = _read_url(arguments.url), _read_tool(arguments.tool)
    request = _read_request(arguments.arguments)
    token, sign = _read_token(arguments, url), _read_signer(arguments)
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


def _read_url(text: str) -> Url:
    text = text.strip()
    try:
        url = parse_url(text if "://" in text else f"https://{text}")
        if "://" not in text and is_loopback(url):
            url = parse_url(f"http://{text}")
    except BadUrl as error:
        raise _bad(f"The URL cannot be used: {error}") from None
    if url.has_userinfo:
        raise _bad("The URL holds a user name: take it out, and use --token")
    return url


def _read_tool(text: str) -> str:
    if not re.fullmatch(r"[\w./:-]+", tool := text.strip(), re.ASCII):
        raise _bad("TOOL must be a tool's name, such as get_products. The JSON comes after it")
    return tool


def _read_request(given: str) -> Json:
    if given == "-":
        source, text = "standard input", _decode(sys.stdin.buffer.read(), "Standard input")
    elif given.startswith("@"):
        source, text = given[1:], _read(Path(given[1:]))
    else:
        source, text = "the JSON argument", given
    try:
        request = json.decode(text)
    except (ValueError, RecursionError) as error:
        advice = ""
        if given is text and not text.lstrip().startswith(("{", "[")):
            advice = ". Give an object in quotes, or a file as @FILE"
        raise _bad(f"Cannot read {source}: {error}{advice}") from None
    if not isinstance(request, dict):
        raise _bad(f"The request in {source} must be a JSON object")
    return request


def _read_token(arguments: Namespace, url: Url) -> Token | None:
    if arguments.token is not None:
        return _token(arguments.token, "--token")
    if arguments.token_file is not None:
        return _token(_read(arguments.token_file), str(arguments.token_file))
    if value := os.environ.get(TOKEN_VARIABLE, "").strip():
        return _token(value, TOKEN_VARIABLE)
    # A key names a caller of its own, and an agent refuses two callers in one request.
    if arguments.key is None and is_loopback(url):
        from adcp_http.middleware.auth.tokens import TOKEN_FILE

        if TOKEN_FILE.is_file():
            return _token(_read(TOKEN_FILE), str(TOKEN_FILE))
    return None


def _read_signer(arguments: Namespace) -> Signer | None:
    if arguments.key is None:
        if arguments.key_id or arguments.sign_for:
            raise _bad("--key-id and --sign-for need --key")
        return None
    from adcp_http.signing import read_private_key, sign_request

    try:
        key = read_private_key(_read(arguments.key), arguments.key_id)
    except ValueError as error:
        raise _bad(f"Cannot sign with {arguments.key}: {error}") from None
    return partial(sign_request, key=key, release=arguments.sign_for or "3.2")


def _token(text: str, origin: str) -> Token:
    found = re.fullmatch(r"\s*(?:bearer\s+)?([!-~]+)\s*", text, re.IGNORECASE | re.ASCII)
    if found is None:
        raise _bad(f"The token from {origin} must be one word of ASCII text")
    return Token(found[1], origin)


def _read(path: Path) -> str:
    try:
        return _decode(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise _bad(f"Cannot read {path}: {error.strerror}") from None
    except RuntimeError:
        raise _bad(f"Cannot read {path}: its ~ names no user's home folder") from None


def _decode(content: bytes, source: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _bad(f"{source} is not UTF-8: save it with that encoding") from None


def _bad(message: str) -> Failure:
    return Failure(Exit.BAD_INPUT, message)
