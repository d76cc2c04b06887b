"""The only way that a pod starts a task, so that none can die unseen.

If a task that a pod cannot do without fails, the container exits and names it. A failure in a
probe, a replay or the reading of a workload is logged, and shows in the release's status.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any

from specrelease_pod.fault import describe
from specrelease_pod.serving.listening import FatalError

Work = Coroutine[Any, Any, Any]

_log = logging.getLogger(__name__)


def start(name: str, work: Work, on_failure: Callable[[str], object]) -> asyncio.Task[Any]:
    """For work that the process can outlive. The caller keeps the task."""
    task = asyncio.create_task(work, name=name)
    watch(name, task, on_failure)
    return task


def watch(
    name: str,
    future: asyncio.Future[Any] | Future[Any],
    on_failure: Callable[[str], object] = lambda _: None,
) -> None:
    def look(_: object) -> None:
        if not future.cancelled() and (error := future.exception()):
            _log.error("%s", problem := _problem(name, error))
            on_failure(problem)

    future.add_done_callback(look)


async def until_one_ends(parts: Mapping[str, Work]) -> None:
    """For work that the process cannot outlive. Raises FatalError if any part has failed."""
    tasks = [asyncio.create_task(work, name=name) for name, work in parts.items()]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        if isinstance(error := task.exception(), FatalError):
            raise error
        if error:
            raise FatalError(_problem(task.get_name(), error)) from None


def _problem(name: str, error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{name} stopped with {describe(error)}"
