"""For an agent's own tests: a buyer in the same process, and valid requests from a few fields."""

from adcp_http.testing.client import QueuedWebhook, TestClient, TestResponse
from adcp_http.testing.requests import build_request

__all__ = ["QueuedWebhook", "TestClient", "TestResponse", "build_request"]
