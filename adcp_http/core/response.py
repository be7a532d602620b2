"""What `invoke` returns."""

import msgspec

from adcp_http import jsontext
from adcp_http.jsontext import Json


class ToolResponse(msgspec.Struct):
    body: bytes
    """The AdCP response as JSON. Transports send these bytes as they are."""
    outcome: str
    """"completed", "submitted" and so on, "replayed", or the error's code."""
    is_error: bool = False

    @property
    def structured_content(self) -> Json:
        content: Json = jsontext.decode(self.body)
        return content

    @property
    def handed_off_as(self) -> str | None:
        """The id of the task that goes on with the work, if this is or replays a hand-off."""
        if self.outcome not in ("submitted", "replayed"):
            return None
        content = self.structured_content
        return content.get("task_id") if content.get("status") == "submitted" else None

    @property
    def content(self) -> list[Json]:
        """The same JSON as MCP text content."""
        return [{"type": "text", "text": self.body.decode()}]
