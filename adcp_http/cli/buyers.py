"""`adcp-http buyers`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adcp_http.cli.common import (
    Failure,
    add_action,
    add_actions,
    duration,
    explained,
    print_records,
    print_result,
    printable,
    read_options,
)

if TYPE_CHECKING:
    from adcp_http.buyers.service import Buyer, NewToken
    from adcp_http.server import AdcpServer


def add_command(commands: Any) -> None:
    actions = add_actions(commands, "buyers", "Add, change, shut out, export and erase buyers.")

    def action(name: str, run: Any, **how: bool) -> ArgumentParser:
        parser = add_action(actions, name, run, **how)
        if run is not _list:
            parser.add_argument("name", help="its principal, such as acme or signer:acme")
        return parser

    add = action("add", _add, makes_store=True)
    action("list", _list)
    change = action("change", _change)
    for parser in add, change:
        scopes, limit = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
        scopes.add_argument(
            "--scopes", nargs="+", action="extend", metavar="SCOPE", help="give it only these"
        )
        limit.add_argument("--limit", help="requests over all workers, such as 20/minute")
    scopes.add_argument("--all-scopes", action="store_true", help="take its list of scopes off")
    limit.add_argument("--no-limit", action="store_true", help="count it by its address again")
    add.add_argument("--no-token", action="store_true", help="it logs in by OAuth or signature")
    action("rotate", _rotate).add_argument(
        "--overlap",
        type=duration,
        default="24h",
        metavar="TIME",
        help="how long the old token still works: 0, 90s, 30m, 24h (default) or 7d",
    )
    action("suspend", _suspend)
    action("resume", _resume)
    action("revoke", _revoke)
    action("export", _export, runs_agent=True).add_argument(
        "--output", type=Path, metavar="FILE", help="a new file, which only you can read"
    )
    action("erase", _erase, runs_agent=True).add_argument(
        "--yes", action="store_true", help="do not ask first"
    )


async def _add(server: "AdcpServer", chosen: Namespace) -> None:
    """Let a buyer in, and print its token once."""
    adding = server.buyers.add(
        chosen.name, scopes=chosen.scopes, limit=chosen.limit, token=not chosen.no_token
    )
    added = await explained(adding)
    if server.store.is_new:
        print(f"Made a new store, which the agent must use: {server.store}", file=sys.stderr)
    if read_options(chosen).auth == "none":
        print("Warning: MCP_AUTH is none, so the agent looks at no token", file=sys.stderr)
    _print_token(added, chosen, f"Added {added.buyer.name}")


async def _list(server: "AdcpServer", chosen: Namespace) -> None:
    """Show the stored buyers, and when each last called."""
    from adcp_http.core.paging import each_item

    buyers = [buyer async for buyer in each_item(server.buyers.list)]
    shown = _as_json if chosen.json else _for_people
    print_records([*map(shown, buyers)], chosen, f"No buyer is stored in {server.store!r}")


async def _change(server: "AdcpServer", chosen: Namespace) -> None:
    """Change a buyer's scopes or its limit."""
    changes: dict[str, Any] = {}
    if chosen.scopes or chosen.all_scopes:
        changes["scopes"] = chosen.scopes
    if chosen.limit is not None or chosen.no_limit:
        changes["limit"] = chosen.limit
    if not changes:
        raise Failure("Say what to change: --scopes, --all-scopes, --limit or --no-limit")
    await _print_buyer(server.buyers.change(chosen.name, **changes), chosen)


async def _rotate(server: "AdcpServer", chosen: Namespace) -> None:
    """Make a new token, and let the old one work for a while."""
    rotated = await explained(server.buyers.rotate(chosen.name, overlap_seconds=chosen.overlap))
    ends = rotated.buyer.old_token_expires_at
    fate = f"The old token works until {_time(ends)}" if ends else "No older token works any more"
    _print_token(rotated, chosen, fate)


async def _suspend(server: "AdcpServer", chosen: Namespace) -> None:
    """Refuse a buyer's calls until it is resumed."""
    await _print_buyer(server.buyers.suspend(chosen.name), chosen)


async def _resume(server: "AdcpServer", chosen: Namespace) -> None:
    """Let a suspended buyer in again, with the token that it has."""
    await _print_buyer(server.buyers.resume(chosen.name), chosen)


async def _revoke(server: "AdcpServer", chosen: Namespace) -> None:
    """Refuse a buyer's calls, and end its tokens for good. Its data stays."""
    await _print_buyer(server.buyers.revoke(chosen.name), chosen)


async def _export(server: "AdcpServer", chosen: Namespace) -> None:
    """Write all that is held for a buyer, as JSON."""
    exported = await explained(server.buyers.export(chosen.name))
    if chosen.output is None:
        json.dump(exported, sys.stdout, indent=2)
        print()
        return
    _write_new(chosen.output, exported)
    path = str(chosen.output)
    print_result({"output": path}, chosen, f"Wrote {path}")


def _write_new(path: Path, content: object) -> None:
    try:
        path.touch(mode=0o600, exist_ok=False)
        with path.open("w") as file:
            json.dump(content, file, indent=2)
    except OSError as error:
        raise Failure(f"Cannot write {path}: {error.strerror}") from None


async def _erase(server: "AdcpServer", chosen: Namespace) -> None:
    """Revoke a buyer, and remove all that is held for it. There is no way back."""
    name = chosen.name.strip()
    if not chosen.yes:
        await explained(server.buyers.check_erasable(name))
        _confirm(name, server)
    erasure = await explained(server.buyers.erase(name))
    counts = (f"{kind.replace('_', ' ')}: {count}" for kind, count in erasure.erased.items())
    lines = [f"Erased {name} ({', '.join(counts)}). These are kept:", *erasure.kept]
    print_result(asdict(erasure), chosen, "\n  ".join(map(printable, lines)))


def _confirm(name: str, server: "AdcpServer") -> None:
    question = f"This erases {name} from {server.store} for good. Type its name to go on: "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip() != name:
        raise Failure("Nothing was erased. To erase without being asked, add --yes")


def _print_token(new: "NewToken", chosen: Namespace, news: str) -> None:
    if chosen.json:
        print(json.dumps({"token": new.token} | _as_json(new.buyer), indent=2))
    elif new.token is None:
        print(f"{news}, with no token: it logs in with its own credentials")
    else:
        print(f"{news}. Give the buyer this token, which is not shown again:", file=sys.stderr)
        print(new.token)


async def _print_buyer(work: Awaitable["Buyer"], chosen: Namespace) -> None:
    buyer = await explained(work)
    if chosen.json:
        print(json.dumps(_as_json(buyer), indent=2))
    else:
        print_records([_for_people(buyer)], chosen, "")


def _as_json(buyer: "Buyer") -> dict[str, Any]:
    return {k: _time(v) if isinstance(v, datetime) else v for k, v in vars(buyer).items()}


def _for_people(buyer: "Buyer") -> dict[str, str]:
    shown = {"name": buyer.name, "status": buyer.status}
    if buyer.status in ("active", "suspended"):
        unrestricted = "all" if buyer.has_token else "those of its credentials"
        shown["scopes"] = " ".join(buyer.scopes or [unrestricted])
        shown["limit"] = buyer.limit or "that of its address"
    if buyer.old_token_expires_at:
        shown["old token"] = f"works until {_time(buyer.old_token_expires_at)}"
    return shown | {"last seen": _time(buyer.last_seen_at) if buyer.last_seen_at else "never"}


def _time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
