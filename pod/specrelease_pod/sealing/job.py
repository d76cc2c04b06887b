"""The sealing Job. It answers in its termination message, so it needs no credentials."""

import os
import sys
from pathlib import Path

from specrelease_api.bundle import Bundle
from specrelease_api.compatibility import SealResult
from specrelease_api.pod import BUNDLE_VARIABLE, IMAGE_GENERATION, TERMINATION_FILE
from specrelease_pod.sealing.progress import Stuck, while_advancing
from specrelease_pod.sealing.seal import seal
from specrelease_pod.sealing.sources import SourceError

_MESSAGE_LIMIT_BYTES = 4096
_SENTENCE_LIMIT = 500
_PATIENCE_SECONDS = 600


def answer(bundle: Bundle, kernel_build: str, patience_seconds: float = _PATIENCE_SECONDS) -> bytes:
    """The result, cut to what a termination message holds."""
    try:
        result = while_advancing(lambda: seal(bundle, kernel_build), patience_seconds)
    except Stuck as error:
        result = SealResult(unavailable=f"the models' volume or the hub is stuck: {error}")
    except SourceError as error:
        result = SealResult(unavailable=str(error)[:_SENTENCE_LIMIT])
    if sealed := result.bundle:
        # Only the image knows what it is: a bundle may name any, however old.
        runtime = sealed.runtime.replace(image_generation=IMAGE_GENERATION)
        result = result.replace(bundle=sealed.replace(runtime=runtime))
    result = result.abridged(bundle)
    faults = [fault.replace(message=fault.message[:_SENTENCE_LIMIT]) for fault in result.faults]
    while True:
        text = result.replace(faults=tuple(faults)).model_dump_json(exclude_none=True).encode()
        if len(text) <= _MESSAGE_LIMIT_BYTES or len(faults) <= 1:
            return text
        faults.pop()


def run(kernel_build: str) -> None:
    message = answer(Bundle.model_validate_json(os.environ[BUNDLE_VARIABLE]), kernel_build)
    sys.stdout.buffer.write(message + b"\n")
    sys.stdout.flush()
    Path(TERMINATION_FILE).write_bytes(message)
    os._exit(0)  # A thread that is stuck must not keep the Job alive.
