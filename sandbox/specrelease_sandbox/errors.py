"""The one error that the sandbox raises, and the log excerpt that goes with it."""

from pathlib import Path


class SandboxError(Exception):
    """A failure whose message is meant for the person at the terminal."""


def log_tail(log: Path, lines: int = 25) -> str:
    try:
        text = log.read_text(errors="replace")
    except OSError:
        text = ""
    return "\n".join([f"The end of {log}:", *text.splitlines()[-lines:]])
