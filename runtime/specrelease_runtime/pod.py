"""A runtime pod's entry point: it serves a sealed bundle, and speculates only when directed."""

import contextlib
import os
import sys

from specrelease_runtime.signals import exit_on_signal


def main() -> None:
    exit_on_signal()
    # Slow to import, so only now.
    from specrelease_runtime.server.environment import configure, parse_arguments
    from specrelease_runtime.server.front import FatalError, run

    arguments = parse_arguments()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        run(configure(arguments))
    except FatalError as error:
        line = " ".join(str(error).split())
        with contextlib.suppress(OSError):
            arguments.termination_file.write_text(line + "\n")
        print(line, file=sys.stderr, flush=True)
        # A download's threads must not keep a failed container alive.
        os._exit(1)


if __name__ == "__main__":
    main()
