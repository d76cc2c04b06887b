"""Real checkpoints, with no seal to check them against."""

from pathlib import Path

from specrelease_pod.sealing.sources import locate


def fetch(model: str, revision: str | None = None) -> Path:
    """The folder that holds all of a model's files."""
    source = locate(model, revision)
    source.download_weights()
    return source.folder
