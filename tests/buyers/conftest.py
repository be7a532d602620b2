import pytest

from adcp_http.middleware.buyers import roster


@pytest.fixture
def at_once(monkeypatch):
    """Workers read the store on every request, so that a test need not wait for them to hear."""
    monkeypatch.setattr(roster, "FRESH_SECONDS", 0)
    monkeypatch.setattr(roster, "USABLE_SECONDS", 0)
    monkeypatch.setattr(roster, "PATIENCE_SECONDS", 60)
