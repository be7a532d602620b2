import asyncio
from unittest.mock import Mock, call

import pytest

from adcp_http.cli.corking import Corked

HEAD = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.fixture
async def ends():
    transport = Mock(spec=asyncio.Transport, is_closing=lambda: False)
    return Corked(transport, asyncio.get_running_loop()), transport


async def test_a_head_goes_out_with_its_body(ends):
    corked, transport = ends
    corked.write(HEAD)
    corked.write(b"one")
    corked.write(b"two")
    await asyncio.sleep(0)
    assert transport.method_calls == [call.writelines((HEAD, b"one")), call.write(b"two")]


async def test_a_head_alone_goes_out_on_the_next_turn(ends):
    corked, transport = ends
    corked.write(HEAD)
    await asyncio.sleep(0)
    assert transport.method_calls == [call.write(HEAD)]


async def test_closing_sends_a_waiting_head_first(ends):
    corked, transport = ends
    corked.write(HEAD)
    corked.close()
    assert transport.method_calls == [call.write(HEAD), call.close()]
