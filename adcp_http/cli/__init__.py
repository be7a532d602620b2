"""`adcp-http`. A command's module imports what is slow only when the command runs."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from io import TextIOWrapper

from adcp_http.cli import (
    buyers,
    call,
    check,
    history,
    jobs,
    operators,
    serve,
    store,
    tasks,
    unsettled,
    webhooks,
)
from adcp_http.cli.common import Failure

_MODULES = serve, call, check, buyers, tasks, jobs, unsettled, webhooks, operators, history, store
"""In the order of the help."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="adcp-http", description="Serve, call and operate an AdCP agent.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _MODULES:
        module.add_command(commands)
    chosen = parser.parse_args(arguments)
    if isinstance(sys.stdout, TextIOWrapper):  # A name may hold what the locale cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = chosen.run(chosen)
        sys.stdout.flush()
        return status
    except _explained_errors() as error:
        print(f"adcp-http: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _explained_errors() -> tuple[type[Exception], ...]:
    from adcp_http.settings import ConfigError  # brings pydantic, which `call` does without

    return ConfigError, Failure
