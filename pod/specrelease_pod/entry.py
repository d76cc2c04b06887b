"""How each of a pod's servers starts: our own, a drafter and a stock engine's agent."""

import contextlib
import importlib
import logging
import os

from specrelease_pod.exiting import exit_on_signal


def main(program: str) -> None:
    """`program` names a module whose `run` takes the pod's configuration."""
    exit_on_signal()
    # Slow to import, so only now.
    from specrelease_api.logs import start_logging
    from specrelease_pod.serving.environment import configure, parse_arguments
    from specrelease_pod.serving.listening import LOGGED_PACKAGES, FatalError

    arguments = parse_arguments()
    start_logging(*LOGGED_PACKAGES)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        importlib.import_module(program).run(configure(arguments))
    except FatalError as error:
        line = " ".join(str(error).split())
        with contextlib.suppress(OSError):
            arguments.termination_file.write_text(line + "\n")
        logging.getLogger(__name__).critical("%s", line)
        # A download's threads must not keep a failed container alive.
        os._exit(1)
