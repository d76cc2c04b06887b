"""Why an engine did not start, and whether the shim is to blame, as its container's last words.

The end of vLLM's log says only that another process failed, and that is all that the kubelet would
keep. No request has come by then, so an error's message can quote none. This must also run on a
Python that is too old for the rest of the shim.
"""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path

# As in the API package, which is not here.
TERMINATION_FILE = "/dev/termination-log"
SHIM_FAILED = "its shim failed with "
_LONGEST = 400


@contextlib.contextmanager
def blaming_the_shim() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _say(SHIM_FAILED, error)
        raise


def listen(logger: str, words: str, entries: Collection[object]) -> None:
    """For errors that the engine logs with `words`. `entries` are what it is handed of the shim."""

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info and (error := record.exc_info[1]) and words in str(record.msg):
                _say(SHIM_FAILED if _is_ours(error, entries) else "", error)

    logging.getLogger(logger).addHandler(Listener(logging.ERROR))


def _is_ours(error: BaseException, entries: Collection[object]) -> bool:
    """Raised in the shim, or where the engine takes it up. The engine's own only pass through."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        Path(frame.f_code.co_filename).parent == Path(__file__).parent
        or any(value is entry for value in frame.f_locals.values() for entry in entries)
        for frame in frames[-1:]
    )


def _say(blame: str, error: BaseException) -> None:
    """The first to fail is the cause. Outside a container there is no such file."""
    words = " ".join(f"{blame}{type(error).__name__}: {error}".split())
    with contextlib.suppress(OSError), Path(TERMINATION_FILE).open("r+", encoding="utf-8") as file:
        if not file.read(1):
            file.write(words[:_LONGEST])
