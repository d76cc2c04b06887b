"""Carries out the orders of `Faults`, from inside the namespace."""

import asyncio
import json
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specrelease_sandbox.faults import MESSAGE_BYTES, fault_socket
from specrelease_sandbox.home import Home
from specrelease_sandbox.node.network import Attachment, drop_packets
from specrelease_sandbox.node.pod import Pod


@dataclass(frozen=True)
class FaultServer:
    programs: Mapping[str, asyncio.subprocess.Process]
    pods: Collection[Pod]

    async def run(self, home: Home) -> None:
        loop = asyncio.get_running_loop()
        with fault_socket(home) as (listener, address):
            listener.bind(address)
            listener.listen()
            listener.setblocking(False)
            while True:
                connection, _ = await loop.sock_accept(listener)
                with connection, suppress(OSError):
                    await self._answer(connection, await loop.sock_recv(connection, MESSAGE_BYTES))

    async def _answer(self, connection: socket.socket, message: bytes) -> None:
        order: dict[str, Any] = {}
        try:
            order = json.loads(message)
            target = order["target"]
            if order["order"] == "socket":
                answer = json.dumps({"address": self._attachment(target).address}).encode()
                with socket.socket() as inside:
                    socket.send_fds(connection, [answer], [inside.fileno()])
                return
            if order["order"] == "cut":
                how = order["port"], order["one_way"], order["dropping"]
                await asyncio.to_thread(drop_packets, self._attachment(target), *how)
            else:
                self._signal(target, order["number"])
        except Exception as error:  # A bad order must not take the cluster down.
            if not order.get("may_be_gone"):
                connection.send(json.dumps({"error": str(error) or repr(error)}).encode())
                return
        connection.send(b"{}")

    def _signal(self, target: str, number: int) -> None:
        if program := self.programs.get(target):
            program.send_signal(number)
            return
        processes = [it.process for it in self._pod(target).containers.values() if it.process]
        if not processes:
            raise LookupError(f"Pod {target} has no running container")
        for process in processes:
            process.signal(number)

    def _attachment(self, target: str) -> Attachment:
        if (attachment := self._pod(target).site.attachment) is None:
            raise LookupError(f"Pod {target} has no network")
        return attachment

    def _pod(self, target: str) -> Pod:
        for pod in self.pods:
            if target == f"{pod.namespace}/{pod.name}":
                return pod
        raise LookupError(f"The sandbox runs no {target}")
