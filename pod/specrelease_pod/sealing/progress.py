"""A deadline that moves whenever more of a model has been read, so that size never ends a seal."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_T = TypeVar("_T")
_advanced_at = time.monotonic()


class Stuck(Exception):
    pass


def advance() -> None:
    global _advanced_at
    _advanced_at = time.monotonic()


def detached(work: Callable[[], _T]) -> Future[_T]:
    """Unlike an executor's thread, this lets the process exit in the middle of a download."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def while_advancing(work: Callable[[], _T], patience_seconds: float) -> _T:
    """Raises Stuck, and leaves the work behind: a read from a dead mount cannot be cancelled."""
    advance()
    outcome = detached(work)
    while (left := _advanced_at + patience_seconds - time.monotonic()) > 0:
        if wait([outcome], left).done:
            return outcome.result()
    raise Stuck(f"nothing more could be read for {patience_seconds:g} s")
