"""The engine process. The front starts it, with the number of their socket as its argument."""

import gc
import os
import pickle
import select
import signal
import socket
import sys
import threading
from typing import Any

from specrelease_api.bundle import release_id
from specrelease_api.logs import log_release, start_logging
from specrelease_pod.fault import describe
from specrelease_runtime.link import HEADER, EngineStart, Event, Fatal, Ready, encode

_IDLE_SECONDS = 0.02


class _FrontLink:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)

    def send(self, event: Event) -> None:
        self._socket.sendall(encode(event))

    def poll(self, seconds: float) -> bool:
        return bool(select.select([self._socket], [], [], seconds)[0])

    def receive(self) -> Any:
        (size,) = HEADER.unpack(self._read(HEADER.size))
        return pickle.loads(self._read(size))

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data))):
                raise ConnectionError("the front has gone")
            data += part
        return bytes(data)


def _serve(front: _FrontLink) -> None:
    # Imported only now, while the front finds and verifies the checkpoint.
    from specrelease_runtime.assembly import settings_of
    from specrelease_runtime.engine.target import load_target
    from specrelease_runtime.safety.supervisor import Supervisor

    boot: EngineStart = front.receive()
    log_release(release_id(boot.bundle), boot.disables.disable_count)
    try:
        target = load_target(boot.folder, settings_of(boot.bundle, boot.vocabulary))
    except Exception as error:  # No request has been seen, so the message is safe to show.
        front.send(Fatal(f"the target did not load: {error}"))
        return
    supervisor = Supervisor(boot, target, front.send)
    # Collections, which unloading forces, then skip all that lives as long as the process.
    gc.freeze()
    kernels = target.model.kernels
    graph_rows = max(kernels.graph_buckets, default=0)
    front.send(Ready(target.limits, kernels.hardware_class, kernels.row_invariant, graph_rows))
    while True:
        wait = 0.0 if supervisor.turn() else _IDLE_SECONDS
        while front.poll(wait):
            supervisor.handle(front.receive())
            wait = 0.0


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
    front = _FrontLink(int(sys.argv[1]))
    try:
        _serve(front)
    except ConnectionError:
        pass
    except ImportError as error:
        front.send(Fatal(f"the engine did not start: {error}"))
    except Exception as error:
        front.send(Fatal(f"the engine stopped with {describe(error)}"))
    # A proposer that is still loading must not keep the process.
    os._exit(1)


if __name__ == "__main__":
    main()
