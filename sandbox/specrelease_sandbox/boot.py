"""The namespace's first process: it starts the control plane and then acts as the node."""

import asyncio
import logging
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from specrelease_sandbox import control_plane, credentials, linux
from specrelease_sandbox.addresses import API_PORT, ETCD_PORT, PROMETHEUS_PORT
from specrelease_sandbox.control_plane import Program
from specrelease_sandbox.errors import SandboxError, log_tail
from specrelease_sandbox.fault_server import FaultServer
from specrelease_sandbox.home import BootPlan, Home
from specrelease_sandbox.node.agent import NodeAgent
from specrelease_sandbox.node.api import Api, NodeApiError
from specrelease_sandbox.node.models import Hub
from specrelease_sandbox.node.network import Network
from specrelease_sandbox.relay import relay

_START_SECONDS = 120

log = logging.getLogger(__name__)


def main(home: Home, plan: BootPlan) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    linux.unshare_mounts()
    linux.mount_proc(Path("/proc"))

    # The fetcher alone stays on the host's network, by starting before we leave it.
    to_hub, hub_end = socket.socketpair()
    with hub_end:
        fetcher = [sys.executable, "-P", "-m", "specrelease_sandbox.fetcher"]
        subprocess.Popen(fetcher, stdin=hub_end.fileno())
    linux.unshare(linux.LinuxNamespace.NET)
    asyncio.run(Boot(home, plan, Network()).run(to_hub))


class Boot:
    def __init__(self, home: Home, plan: BootPlan, network: Network) -> None:
        self._home, self._plan, self._network = home, plan, network
        self._up = False
        self._programs: dict[str, asyncio.subprocess.Process] = {}

    async def run(self, to_hub: socket.socket) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                await self._start(tasks, await Hub.connect(to_hub))
                self._up = True
                os.write(self._plan.ready_fd, b"1")
                os.close(self._plan.ready_fd)
        except* SandboxError as errors:
            _give_up(errors.exceptions[0])

    async def _start(self, tasks: asyncio.TaskGroup, hub: Hub) -> None:
        home, plan = self._home, self._plan

        def keep(program: Program) -> None:
            tasks.create_task(self._keep_running(program))

        token = credentials.issue(home, plan)
        api = Api(f"https://127.0.0.1:{API_PORT}", home.pki / "ca.crt", token)
        tasks.create_task(relay(plan.doors["api"], API_PORT))
        tasks.create_task(relay(plan.doors["prometheus"], PROMETHEUS_PORT))
        keep(control_plane.etcd(home))
        await self._until("etcd", lambda: _dial(ETCD_PORT))
        keep(control_plane.api_server(home))
        await self._until("kube-apiserver", lambda: api.get("/readyz"))

        keep(control_plane.controller_manager(home))
        keep(control_plane.scheduler(home))
        keep(control_plane.traefik(home, plan))
        keep(control_plane.prometheus(home))
        if plan.node:
            keep(Program("node", plan.node[1:], dict(os.environ), path=plan.node[0]))
        else:
            agent = NodeAgent(home, api, self._network, hub)
            await agent.register()
            tasks.create_task(agent.run())
            tasks.create_task(FaultServer(self._programs, agent.pods.values()).run(home))
        # No pod is admitted before the controllers have made this account.
        account = "/api/v1/namespaces/default/serviceaccounts/default"
        await self._until("kube-controller-manager", lambda: api.get(account))
        await self._until("prometheus", lambda: _dial(PROMETHEUS_PORT))

    async def _keep_running(self, program: Program) -> None:
        output = self._home.logs / f"{program.name}.log"
        while True:
            with output.open("ab") as file:
                process = await asyncio.create_subprocess_exec(
                    *program.command(self._plan.programs),
                    env=program.env,
                    cwd=self._home.run,
                    stdout=file,
                    stderr=file,
                    pass_fds=list(program.sockets.values()),
                )
            self._programs[program.name] = process
            code = await process.wait()
            del self._programs[program.name]
            if not self._up:
                raise SandboxError(f"{program.name} exited with code {code}. {log_tail(output)}")
            log.warning("%s exited with code %d; restarting it", program.name, code)
            await asyncio.sleep(1)

    async def _until(self, name: str, ready: Callable[[], Awaitable[object]]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while True:
                    with suppress(NodeApiError, OSError):
                        await ready()
                        log.info("%s is ready", name)
                        return
                    await asyncio.sleep(0.1)
        output = self._home.logs / f"{name}.log"
        raise SandboxError(f"{name} was not ready after {_START_SECONDS} s. {log_tail(output)}")


async def _dial(port: int) -> None:
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.close()


def _give_up(error: BaseException) -> NoReturn:
    log.error("%s", error)
    os._exit(1)  # At once, so that this stays the log's last word.
