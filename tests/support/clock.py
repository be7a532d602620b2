"""A wall clock that a test can move."""

import time


class Clock:
    """Replaces `time.time`. It keeps running, unless it is `stopped_at` an instant."""

    def __init__(self, monkeypatch, stopped_at=None):
        self._offset = 0
        source = time.time if stopped_at is None else lambda: stopped_at
        monkeypatch.setattr(time, "time", lambda: source() + self._offset)

    def advance(self, seconds):
        self._offset += seconds
