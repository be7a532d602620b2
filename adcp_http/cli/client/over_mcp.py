"""One tool call over MCP's Streamable HTTP."""

from contextlib import closing, suppress
from importlib.metadata import version

from adcp_http.cli.client.connection import Connection
from adcp_http.cli.client.output import Answer, Exit, Failure, Report
from adcp_http.json import Json, as_object, as_objects, object_in
from adcp_http.transports.jsonrpc import METHOD_NOT_FOUND
from adcp_http.transports.mcp import revisions

_SESSION = "Mcp-Session-Id"
_VERSION = "MCP-Protocol-Version"


class McpClient:
    def __init__(self, connection: Connection, report: Report) -> None:
        self._connection = connection
        self._report = report
        self._headers: dict[str, str] = {}
        self._identity = {"name": "adcp-http", "version": version("adcp-http")}

    def call(self, tool: str, request: Json) -> Answer:
        meta: Json = {"progressToken": 1}
        try:
            if not self._shake_hands():
                mirrored = {"Mcp-Method": "tools/call", "Mcp-Name": tool}
                self._headers = {_VERSION: revisions.MODERN, **mirrored}
                meta |= {
                    revisions.VERSION_KEY: revisions.MODERN,
                    revisions.CAPABILITIES_KEY: {},
                    revisions.CLIENT_KEY: self._identity,
                }
            params = {"name": tool, "arguments": request, "_meta": meta}
            return _answer_in(self._ask("tools/call", params))
        finally:
            self._end_session()

    def _shake_hands(self) -> bool:
        """Returns False if the server speaks only the revisions that have no handshake."""
        connection = self._connection
        offer = {"protocolVersion": revisions.HANDSHAKE[0], "capabilities": {}}
        try:
            welcome = self._ask("initialize", offer | {"clientInfo": self._identity})
        except Failure as failure:
            if failure.error.get("code") in (revisions.UNSUPPORTED_VERSION, METHOD_NOT_FOUND):
                return False
            if failure.status not in (404, 405) or connection.url.target != "/":
                raise
            connection.url = connection.url._replace(target="/mcp")
            return self._shake_hands()
        if (agreed := welcome.get("protocolVersion")) not in revisions.HANDSHAKE:
            raise Failure(Exit.NO_ANSWER, f"The agent speaks an unknown MCP revision: {agreed}")
        self._headers[_VERSION] = agreed
        if (session := connection.reply_headers.get(_SESSION)) and session.isascii():
            self._headers[_SESSION] = session
        connection.notify({"method": "notifications/initialized"}, self._headers)
        return True

    def _ask(self, method: str, params: Json) -> Json:
        with closing(self._connection.ask(method, params, self._headers)) as messages:
            for message in messages:
                if "result" in message:
                    return as_object(message["result"])
                self._take(message)
        raise Failure(Exit.NO_ANSWER, "The stream ended before the result")

    def _take(self, message: Json) -> None:
        if message.get("method") == "notifications/progress":
            params = as_object(message.get("params"))
            self._report(params.get("progress"), params.get("total"), params.get("message"))
        elif "id" in message:
            refusal = {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}
            response = {"result": {}} if message.get("method") == "ping" else refusal
            self._connection.notify({"id": message["id"], **response}, self._headers)

    def _end_session(self) -> None:
        if _SESSION in self._headers:
            connection = self._connection
            with suppress(Failure), connection.send("DELETE", connection.url, self._headers):
                pass


def _answer_in(result: Json) -> Answer:
    if result.get("resultType", "complete") != "complete":
        return Answer(result, True)
    content = result.get("structuredContent")
    if content is None:
        blocks = as_objects(result.get("content"))
        content = {"content": blocks}
        if blocks and all(block.get("type") == "text" for block in blocks):
            content = "\n".join(str(block.get("text")) for block in blocks)
            content = object_in(content) or content
    return Answer(content, result.get("isError") is True)
