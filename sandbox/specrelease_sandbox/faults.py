"""Faults to try in a sandbox. They reach only its own programs and pods, and need no API server."""

import json
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from specrelease_sandbox.errors import SandboxError
from specrelease_sandbox.home import Home

MESSAGE_BYTES = 1 << 16


class Faults:
    """A target is a program, such as `kube-apiserver`, or a pod as `namespace/name`."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def kill(self, target: str) -> None:
        """It is started again, as after any crash."""
        self._ask("signal", target=target, number=signal.SIGKILL)

    @contextmanager
    def paused(self, target: str) -> Iterator[None]:
        """Stops a program, or the first process of each of a pod's containers."""
        self._ask("signal", target=target, number=signal.SIGSTOP)
        try:
            yield
        finally:
            self._ask("signal", target=target, number=signal.SIGCONT, may_be_gone=True)

    @contextmanager
    def cut(self, pod: str, port: int, *, one_way: bool = False) -> Iterator[None]:
        """Silently drops the packets of a pod's port; one way, only those that it sends."""
        self._ask("cut", target=pod, port=port, one_way=one_way, dropping=True)
        try:
            yield
        finally:
            self._ask(
                "cut", target=pod, port=port, one_way=one_way, dropping=False, may_be_gone=True
            )

    def dial(self, pod: str, port: int, timeout: float) -> socket.socket:
        """A connection to one pod, past the proxy."""
        address, (fd,) = self._ask("socket", target=pod)
        connection = socket.socket(fileno=fd)
        try:
            connection.settimeout(timeout)
            connection.connect((address, port))
        except OSError:
            connection.close()
            raise
        return connection

    def _ask(self, order: str, **arguments: object) -> tuple[Any, list[int]]:
        with fault_socket(self._home) as (connection, address):
            connection.connect(address)
            connection.send(json.dumps({"order": order, **arguments}).encode())
            message, fds, _, _ = socket.recv_fds(connection, MESSAGE_BYTES, 1)
        answer = json.loads(message)
        if "error" in answer:
            raise SandboxError(answer["error"])
        return answer.get("address"), fds


@contextmanager
def fault_socket(home: Home) -> Iterator[tuple[socket.socket, str]]:
    """The address goes by way of a descriptor, since a socket's path may have only 107 bytes."""
    folder = os.open(home.run, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            yield connection, f"/proc/self/fd/{folder}/faults"
    finally:
        os.close(folder)
