"""The replies that the edge sends itself."""

from adcp_http.exchange import send_json

__all__ = ["send_json"]
