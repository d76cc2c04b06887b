"""Signals that come before the server has handlers of its own. Quick to import."""

import os
import signal


def exit_on_signal() -> None:
    """A container's first process loses any signal that it has no handler for."""
    for number in (signal.SIGTERM, signal.SIGINT):
        # No request is open yet, and a download's threads must not keep the process.
        signal.signal(number, lambda *_: os._exit(0))
