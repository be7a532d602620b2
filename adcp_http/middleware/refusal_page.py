"""A refusal as a page, for a person whom a guard turns away before the console sees them.

It needs no template, store or stylesheet, since any of those may be out of reach just then.
"""

from collections.abc import Iterable
from html import escape

from starlette.types import Send

from adcp_http.exchange import Exchange, Header, Refusal

_ADVICE = {
    408: ("That took too long to send", "Go back, and send it again."),
    413: ("That file is too large", "Go back, and choose a smaller one."),
    429: ("Too many requests", "Wait a little, and then try again."),
    503: ("The agent cannot do this just now", "Try again soon."),
}
_OTHERWISE = ("That did not work", "Tell whoever runs this agent.")
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<main style="max-width: 36em; margin: 15vh auto; padding: 1em; font: 16px/1.5 system-ui">
<h1>{title}</h1>
<p>Nothing was done. {advice}</p>
<p><small>{cause}</small></p>
</main>
</html>
"""


def wants_page(exchange: Exchange, refusal: Refusal) -> bool:
    """A console that is off answers as any other path with nothing at it."""
    return refusal.status != 404 and b"text/html" in exchange.fields.get(b"accept", b"")


async def send_page(send: Send, refusal: Refusal, headers: Iterable[Header]) -> None:
    title, advice = _ADVICE.get(refusal.status, _OTHERWISE)
    page = _PAGE.format(title=title, advice=advice, cause=escape(refusal.message))
    body = page.encode(errors="replace")
    own = [(b"content-type", b"text/html; charset=utf-8"), (b"content-length", b"%d" % len(body))]
    fields = [*own, *headers]
    await send({"type": "http.response.start", "status": refusal.status, "headers": fields})
    await send({"type": "http.response.body", "body": body})
