"""`adcp-http call`: its arguments. The work is in `client`, which loads only when it is run."""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from adcp_http.cli.common import TOKEN_VARIABLE, duration


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "call",
        help="call a tool of any agent, over MCP or A2A",
        description="Calls a tool of any agent, over MCP or A2A, and prints the result.",
        epilog="Exit codes: 0 done or submitted, 1 the agent reported an error, 2 bad input, "
        "3 credentials refused, 4 no answer.",
    )
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000/mcp")
    parser.add_argument("tool", metavar="TOOL", help="such as get_products")
    parser.add_argument(
        "arguments",
        metavar="JSON",
        nargs="?",
        default="{}",
        help="the request: a JSON object, @FILE, or - for standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--a2a", action="store_true", help="speak A2A (a URL ending in /a2a does)")
    parser.add_argument(
        "--timeout",
        type=_timeout,
        default=120,
        metavar="SECONDS",
        help="how long the agent may be silent (default: 120)",
    )
    token = parser.add_mutually_exclusive_group()
    token.add_argument(
        "--token",
        help=f"a bearer token (default: ${TOKEN_VARIABLE}, or on loopback ./.adcp/token)",
    )
    token.add_argument("--token-file", type=Path, metavar="FILE", help="a file with the token")
    parser.add_argument(
        "--key", type=Path, metavar="FILE", help="sign with this private key, a JWK or PEM"
    )
    parser.add_argument("--key-id", metavar="KID", help="the key's id, which a PEM file lacks")
    parser.add_argument(
        "--sign-for",
        choices=("3.0", "3.1", "3.2"),
        help="the agent's highest AdCP release, which decides a signature's form (default: 3.2)",
    )
    parser.set_defaults(run=_run)


def _timeout(text: str) -> float:
    if not 0 < (seconds := duration(text)) <= 86_400:
        raise ArgumentTypeError("give a number of seconds, above 0 and up to 86400")
    return seconds


def _run(arguments: Namespace) -> int:
    from adcp_http.cli.client.command import run

    return run(arguments)
