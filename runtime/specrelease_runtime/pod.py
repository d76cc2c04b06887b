"""A runtime pod's entry point: it serves a sealed bundle, and speculates only when directed."""

import contextlib
import importlib
import logging
import os

from specrelease_runtime.exiting import exit_on_signal


def main(program: str = "specrelease_runtime.server.front") -> None:
    """`program` names a module whose `run` takes the pod's configuration."""
    exit_on_signal()
    # Slow to import, so only now.
    from specrelease_api.logs import start_logging
    from specrelease_runtime.server.environment import configure, parse_arguments
    from specrelease_runtime.server.serving import FatalError

    arguments = parse_arguments()
    start_logging("specrelease_runtime")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        importlib.import_module(program).run(configure(arguments))
    except FatalError as error:
        line = " ".join(str(error).split())
        with contextlib.suppress(OSError):
            arguments.termination_file.write_text(line + "\n")
        logging.getLogger("specrelease_runtime").critical("%s", line)
        # A download's threads must not keep a failed container alive.
        os._exit(1)


if __name__ == "__main__":
    main()
