"""A release's credentials, both ends of its control link, and a relay that sees what crosses."""

import contextlib
import socket
import threading

from specrelease_api import pod
from specrelease_operator.credentials import ControlKey
from specrelease_operator.settings import ChartValues
from specrelease_pod.control.port import listen_for_operator
from specrelease_pod.serving.config import ControlPort

KEY = ControlKey(b"k" * 32)
CHART = ChartValues("specrelease", "specrelease-system", "ours:1")
OURS, ANOTHER = (
    KEY.grant({"metadata": {"namespace": "a", "name": "chat", "uid": uid}}, []) for uid in "12"
)


def give_identity(folder, credentials=OURS):
    """As the kubelet would. Returns the pod's variables."""
    (folder / pod.CERTIFICATE_FILE).write_text(credentials.pod.certificate)
    (folder / pod.KEY_FILE).write_text(credentials.pod.key)
    return {pod.OPERATOR_VARIABLE: credentials.operator.certificate}


@contextlib.asynccontextmanager
async def control_port(port, state, obey, credentials=OURS):
    tls = credentials.pod.accepting(credentials.operator.certificate)
    async with contextlib.AsyncExitStack() as stack:
        await listen_for_operator(stack, "127.0.0.1", ControlPort(port, tls, None, 0), state, obey)
        yield


@contextlib.contextmanager
def relay(port):
    """Of one connection to that port. Gives its own port, and the bytes that went either way."""
    seen = bytearray()

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                seen.extend(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def serve():
        with server.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=copy, args=(far, near), daemon=True).start()
            copy(near, far)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1], seen
