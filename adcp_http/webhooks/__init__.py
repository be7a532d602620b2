"""Webhooks: written to an outbox with the change that they announce, delivered at least once."""

from adcp_http.webhooks.service import Webhooks

__all__ = ["Webhooks"]
