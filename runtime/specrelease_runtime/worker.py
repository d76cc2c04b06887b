"""The engine process. The front starts it, with the number of their socket as its argument."""

import gc
import logging
import os
import select
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from specrelease_api.bundle import release_id
from specrelease_api.logs import log_release, start_logging
from specrelease_pod.fault import describe
from specrelease_runtime.grammar import load_vocabulary
from specrelease_runtime.link import EngineStart, Event, Fatal, Ready, pickle_event

_IDLE_MILLISECONDS = 20
_log = logging.getLogger("specrelease_runtime.worker")


def _serve(front: "Connection[Event, Any]") -> None:
    # Imported only now, while the front finds and verifies the checkpoint.
    from specrelease_runtime.assembly import settings_of
    from specrelease_runtime.engine.target import load_target
    from specrelease_runtime.safety.supervisor import Supervisor

    boot: EngineStart = front.recv()
    log_release(release_id(boot.bundle), boot.disables.disable_count)
    if boot.for_grammars:
        try:
            load_vocabulary(boot.for_grammars)
        except ValueError as error:
            _log.warning("this tokenizer cannot serve tools or schemas: %s", error)
    try:
        target = load_target(boot.folder, settings_of(boot.bundle, boot.vocabulary))
    except Exception as error:  # No request has been seen, so the message is safe to show.
        front.send(Fatal(f"the target did not load: {error}"))
        return
    supervisor = Supervisor(boot, target, lambda event: front.send_bytes(pickle_event(event)))
    # Collections, which unloading forces, then skip all that lives as long as the process.
    gc.freeze()
    kernels = target.model.kernels
    graph_rows = max(kernels.graph_buckets, default=0)
    front.send(Ready(target.limits, kernels.hardware_class, kernels.row_invariant, graph_rows))
    inbox = select.poll()  # `front.poll` would build a selector in every round.
    inbox.register(front, select.POLLIN)
    while True:
        wait = 0 if supervisor.turn() else _IDLE_MILLISECONDS
        while inbox.poll(wait):
            supervisor.handle(front.recv())
            wait = 0


def _die_with_the_front() -> None:
    """Standard input is a pipe that the front holds open, and never writes to."""
    try:
        os.read(sys.stdin.fileno(), 1)
    finally:
        os._exit(0)


def main() -> None:
    # The front drains first, and a terminal sends Ctrl-C to both processes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_die_with_the_front, daemon=True).start()
    start_logging("specrelease_pod", "specrelease_runtime")
    front: Connection[Event, Any] = Connection(int(sys.argv[1]))
    os.set_blocking(front.fileno(), True)
    try:
        _serve(front)
    except (ConnectionError, EOFError):
        pass
    except ImportError as error:
        front.send(Fatal(f"the engine did not start: {error}"))
    except Exception as error:
        front.send(Fatal(f"the engine stopped with {describe(error)}"))
    # A proposer that is still loading must not keep the process.
    os._exit(1)


if __name__ == "__main__":
    main()
