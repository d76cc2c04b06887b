import asyncio
from contextlib import suppress

from specrelease_operator.main import end_other_tasks


async def test_a_task_that_swallows_a_cancellation_and_starts_another_still_ends():
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        tasks.append(asyncio.create_task(asyncio.Event().wait()))
        await asyncio.Event().wait()

    tasks = [asyncio.create_task(stubborn())]
    await asyncio.sleep(0)
    await end_other_tasks()
    assert [task.cancelled() for task in tasks] == [True, True]
