"""Bounds how much of what is stored one request works through, however small the request."""

from typing import Any

from adcp_http import AdcpError
from adcp_http.seller.refusals import count_values, size_of

# Costs are in JSON values. These are what handling a record takes, besides its own values.
BUY = 400
CREATIVE = 20
ASSIGNMENT = 16

_WHOLE = 500_000
_BYTES_PER_VALUE = 64


class Allowance:
    def __init__(self, field: str, suggestion: str) -> None:
        self._left = _WHOLE
        self._field = field
        self._suggestion = suggestion

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def spend(self, handling: int, record: Any) -> None:
        """The record that uses it up is let through, so that no single one is out of reach."""
        if self.is_spent:
            message = (
                "A request can read about 1,000 media buys, 25,000 assignments or 30 MiB of "
                "what is stored, and this needs more"
            )
            raise AdcpError(
                "INVALID_REQUEST", message, field=self._field, suggestion=self._suggestion
            )
        self._left -= handling + count_values(record) + size_of(record) // _BYTES_PER_VALUE
