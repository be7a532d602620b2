"""`adcp-http calls` and `actions`: what buyers called, and what operators did."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, NamedTuple

from adcp_http.cli.common import Failure, add_action, positive_number, printable

if TYPE_CHECKING:
    from adcp_http.actions import Action
    from adcp_http.core.call_records import CallRecord
    from adcp_http.core.paging import Page
    from adcp_http.server import AdcpServer

_CALLS_LOOKED_AT_FOR_A_NAME = 2000


def add_command(commands: Any) -> None:
    calls = add_action(commands, "calls", _calls)
    calls.add_argument("--caller", metavar="NAME", type=str.strip)
    calls.add_argument("--failed", action="store_true", help="only failures and refusals")
    calls.add_argument("--tool", type=str.strip)
    calls.add_argument("--outcome", type=str.strip, help="completed, replayed, an error's code…")
    calls.add_argument("--request-id", metavar="ID", type=str.strip)
    calls.add_argument("--media-buy", metavar="ID", type=str.strip)
    actions = add_action(commands, "actions", _actions)
    actions.add_argument("--operator", metavar="NAME", type=str.strip)
    actions.add_argument("--action", type=str.strip, help="such as tasks, or tasks.approve")
    actions.add_argument("--target", type=str.strip, help="a task's id, a buyer's name…")
    for parser in calls, actions:
        _add_common_arguments(parser)


def _add_common_arguments(parser: ArgumentParser) -> None:
    times: dict[str, Any] = {"nargs": "+", "metavar": "TIME"}
    parser.add_argument(
        "--at", **times, help="within an hour of 10, yesterday 3pm or 2h ago; or all of friday"
    )
    parser.add_argument("--since", **times)
    parser.add_argument("--until", **times)
    parser.add_argument("--timezone", metavar="ZONE", help="of all times (default: this machine's)")
    parser.add_argument("--limit", type=positive_number, default=50, help="default: 50")


class _Span(NamedTuple):
    since: datetime | None
    until: datetime | None
    zone: tzinfo

    def shown(self, at: datetime) -> str:
        return at.astimezone(self.zone).isoformat(" ", "seconds")

    def __str__(self) -> str:
        ends = ("from", self.since), ("until", self.until)
        return "".join(f" {word} {self.shown(at)}" for word, at in ends if at)


def _read_span(chosen: Namespace) -> _Span:
    from adcp_http.cli.times import read_time, read_zone

    if chosen.at and (chosen.since or chosen.until):
        raise Failure("Give either --at, or --since and --until")
    try:
        now = datetime.now(zone := read_zone(chosen.timezone))
        if chosen.at:
            return _Span(*read_time(" ".join(chosen.at), now).around, zone)
        since = read_time(" ".join(chosen.since), now).at if chosen.since else None
        until = read_time(" ".join(chosen.until), now).end if chosen.until else None
    except ValueError as error:
        raise Failure(error) from None
    span = _Span(since, until, zone)
    if since and until and since > until:
        raise Failure(f"There is no time{span}: give each a day")
    return span


async def _calls(server: "AdcpServer", chosen: Namespace) -> None:
    """Show buyers' mutations, failures and refusals, newest first."""
    span = _read_span(chosen)
    names = "caller", "failed", "tool", "outcome", "request_id", "media_buy", "limit"
    given = {name: getattr(chosen, name) for name in names}
    page = await server.calls.search(since=span.since, until=span.until, **given)
    _print(page, chosen, lambda record: "\n".join(_call_lines(record, span)), "\n\n")
    if not page and not chosen.json:
        print(f"No such call is in {server.store!r}{span}")
        print(await _advice(server, chosen.caller, span))


def _call_lines(call: "CallRecord", span: _Span) -> Iterator[str]:
    what = [span.shown(call.at), call.caller, call.tool or "-", call.outcome]
    yield "  ".join(map(printable, what))
    details = [
        ("times", call.times > 1 and f"{call.times} like this within a minute"),
        ("unverified", not call.verified and "it named this caller's key, and did not prove it"),
        ("field", call.field),
        ("message", call.message),
        *(("also", issue) for issue in call.issues),
        ("cause", call.cause and f"{call.cause}, which the worker's log has"),
        ("status", call.status),
        *((kind, ", ".join(ids)) for kind, ids in call.ids.items()),
        ("account", call.account),
        ("key", call.key and f"{call.key}..."),
        ("request_id", call.request_id),
        ("ip", call.ip),
    ]
    yield from (f"  {name:12}  {printable(value)}" for name, value in details if value)


async def _advice(server: "AdcpServer", caller: str | None, span: _Span) -> str:
    from adcp_http.settings import nearest

    if not server.options.history_days:
        return "MCP_HISTORY_DAYS is 0, so no history is kept"
    if caller and (latest := await server.calls.search(caller=caller, limit=1)):
        return f"The latest record of {caller} is from {span.shown(latest.items[0].at)}"
    if caller:
        names = {
            call.caller for call in await server.calls.search(limit=_CALLS_LOOKED_AT_FOR_A_NAME)
        }
        if meant := nearest(caller, names):
            return f"Nothing is recorded of {caller}: did you mean {printable(meant)}?"
    return "Reads that worked are not kept, and requests with wrong credentials are in the log"


async def _actions(server: "AdcpServer", chosen: Namespace) -> None:
    """Show what operators did, newest first."""
    span = _read_span(chosen)
    given = {name: getattr(chosen, name) for name in ("operator", "action", "target", "limit")}
    page = await server.actions.list(since=span.since, until=span.until, **given)

    def line(done: "Action") -> str:
        details = [done.details] if done.details else []
        words = [span.shown(done.at), done.operator, done.action, done.target, *details]
        return "  ".join(map(printable, words))

    _print(page, chosen, line, "\n")
    if not page and not chosen.json:
        print(f"No such action is in {server.store!r}{span}")


def _print(page: "Page[Any]", chosen: Namespace, show: Callable[[Any], str], between: str) -> None:
    from msgspec import to_builtins

    if chosen.json:
        print(json.dumps(to_builtins(page.items), indent=2))
    elif page:
        print(between.join(map(show, page)))
    if page.cursor:
        print(f"These are the newest {len(page)}: see more with --limit", file=sys.stderr)
