"""`server.actions`: writing to the operators' record, and reading it."""

import math
from datetime import datetime
from typing import Any

from adcp_http import actions
from adcp_http.actions import ALL, Action, prefix_of, read_action
from adcp_http.core.paging import DEFAULT_PAGE_SIZE, PageFiller, cursor_at, position_in
from adcp_http.history.findings import Findings, found_so_far
from adcp_http.store import Store
from adcp_http.store.timelines import start_at

_ROWS_AT_ONCE = 200


class Actions:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def record(self, action: str, target: str, /, **details: Any) -> None:
        """Notes that the operator did `action` to `target`. `details` are JSON, and no secrets."""
        await actions.record(self._store, action, target, **details)

    async def list(
        self,
        *,
        operator: str | None = None,
        action: str | None = None,
        target: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
        scan_limit: float = math.inf,
    ) -> Findings[Action]:
        """Newest first. The action `tasks` also finds `tasks.approve`."""
        prefix = ALL if target is None else prefix_of(target)
        after = position_in(cursor) if cursor else start_at(until.timestamp()) if until else ""
        filler = PageFiller(limit, math.inf)
        while rows := await self._store.scan(prefix, after=prefix + after, limit=_ROWS_AT_ONCE):
            for key, stored in rows:
                done = read_action(stored)
                if since and done.at.timestamp() < since.timestamp():
                    return Findings(filler.items)
                wanted = operator in (None, done.operator) and target in (None, done.target)
                wanted &= action is None or f"{done.action}.".startswith(f"{action}.")
                if wanted and not filler.add(done, 0):
                    return Findings(filler.items, cursor_at(after))
                after = key.removeprefix(prefix)
            if (scan_limit := scan_limit - len(rows)) <= 0 and len(rows) == _ROWS_AT_ONCE:
                return found_so_far(filler.items, after)
        return Findings(filler.items)
