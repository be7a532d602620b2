import gc
import logging

import pytest

from tests.transports.mcp.agent import Gate


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def no_errors_logged(caplog):
    gc.disable()  # asyncio logs an error when a task that an earlier test left is collected.
    yield
    gc.enable()
    logged = caplog.get_records("call")
    assert [each.getMessage() for each in logged if each.levelno >= logging.ERROR] == []
