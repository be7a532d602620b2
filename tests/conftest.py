import logging
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.services"]


def pytest_sessionfinish():
    """Calls whose event loop ended before their batch are logged at exit, below the summary."""
    logging.getLogger("adcp_http.calls").setLevel(logging.WARNING)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    """No test sees the developer's settings or writes into the checkout."""
    monkeypatch.chdir(tmp_path)
    if seller := sys.modules.get("adcp_http.seller"):
        vars(seller).pop("server", None)  # It would still be bound to an earlier test's store.
    for name in list(os.environ):
        if name.upper().startswith("MCP_"):
            monkeypatch.delenv(name)
