import asyncio

import pytest

from adcp_http.core.deadlines import Deadline


async def wait_within(seconds, event):
    with Deadline(seconds):
        await event.wait()


async def test_a_slow_block_times_out_and_its_task_carries_on():
    with pytest.raises(TimeoutError):
        await wait_within(0.02, asyncio.Event())
    assert asyncio.current_task().cancelling() == 0


async def test_a_block_that_ended_is_not_cancelled_later():
    with Deadline(0.02):
        pass
    with pytest.raises(TimeoutError):
        await asyncio.create_task(wait_within(0.05, asyncio.Event()))
    assert asyncio.current_task().cancelling() == 0


async def test_someone_elses_cancellation_stays_one():
    task = asyncio.create_task(wait_within(60, asyncio.Event()))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
