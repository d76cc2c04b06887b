"""One pod's life, from being bound to this node to being deleted."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from specrelease_sandbox.node.api import NodeApiError, Object, timestamp
from specrelease_sandbox.node.container import Container
from specrelease_sandbox.node.environment import ConfigError
from specrelease_sandbox.node.image import with_entry_point
from specrelease_sandbox.node.network import NODE_NAME
from specrelease_sandbox.node.site import Node, Site
from specrelease_sandbox.node.status import pod_status

_REFRESH_SECONDS = 60
_SHORTEST_GRACE = 1

T = TypeVar("T")
log = logging.getLogger(__name__)


class Pod:
    def __init__(self, node: Node, pod: Object) -> None:
        self._node = node
        self.object = pod
        meta, spec = pod["metadata"], pod["spec"]
        self.namespace, self.name, self._uid = meta["namespace"], meta["name"], meta["uid"]
        self._path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self.site = Site(node, pod)
        self.changed = asyncio.Event()
        self.stopping = asyncio.Event()
        self.out_of_time = asyncio.Event()
        self._edited = asyncio.Event()
        self._reported: Object = {}
        self._reporting = asyncio.Lock()
        self._tasks = asyncio.TaskGroup()

        policy = spec["restartPolicy"]
        init_policy = "Never" if policy == "Never" else "OnFailure"
        self._init = [
            Container(self, each, init_policy, "PodInitializing")
            for each in spec.get("initContainers", [])
        ]
        reason = "PodInitializing" if self._init else "ContainerCreating"
        self._main = [
            Container(self, with_entry_point(each), policy, reason) for each in spec["containers"]
        ]
        self.containers = {each.status.name: each for each in self._init + self._main}

    def update(self, pod: Object, *, exists: bool) -> None:
        before, self.object = self.object["metadata"], pod
        if any(before.get(key) != pod["metadata"].get(key) for key in ("labels", "annotations")):
            self._edited.set()
        self.changed.set()  # A readiness gate may have moved.
        grace = pod["metadata"].get("deletionGracePeriodSeconds") if exists else 0
        if grace is not None:
            # The earliest of these timers counts, so a second deletion can only hasten the end.
            self.stopping.set()
            loop = asyncio.get_running_loop()
            loop.call_later(max(grace, _SHORTEST_GRACE), self.out_of_time.set)

    async def run(self) -> None:
        async with self._tasks:
            reporter = self._tasks.create_task(self._keep_reporting())
            try:
                await self._run_containers()
            except Exception as error:  # One pod must not take the node down.
                log.exception("Pod %s/%s broke down", self.namespace, self.name)
                self.warn("Failed", f"The node agent could not run the pod: {error!r}")
                self._abandon()
            await self.site.clear()
            await self.stopping.wait()
            self._abandon()
            await self._report()
            reporter.cancel()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._uid}}
        await self._insist(lambda: self._node.api.delete(self._path, options))

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        """The work's result, or None if the pod is told to stop first."""
        tasks = working, _ = asyncio.create_task(work), asyncio.create_task(self.stopping.wait())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return None if self.stopping.is_set() else working.result()
        finally:
            for task in tasks:
                task.cancel()

    def log_file(self, container: str) -> Path:
        return self._node.home.logs / "pods" / f"{self.namespace}_{self.name[:120]}_{container}.log"

    def warn(self, reason: str, message: str) -> None:
        subject = {"kind": "Pod", "namespace": self.namespace, "name": self.name, "uid": self._uid}
        event = {
            "metadata": {"generateName": f"{self.name}-"},
            "involvedObject": {"apiVersion": "v1", **subject},
            "source": {"component": "kubelet", "host": NODE_NAME},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
        }

        async def record() -> None:
            with suppress(NodeApiError):
                await self._node.api.create(f"/api/v1/namespaces/{self.namespace}/events", event)

        self._tasks.create_task(record())

    async def _run_containers(self) -> None:
        await self.unless_stopped(self._prepare())
        if self.stopping.is_set():
            return
        await self.site.connect()
        async with asyncio.TaskGroup() as tasks:
            refresher = tasks.create_task(self._keep_volumes_fresh())
            for container in self._init:
                await container.run()
                if not container.status.succeeded:
                    break
            else:
                async with asyncio.TaskGroup() as running:
                    for container in self._main:
                        running.create_task(container.run())
            refresher.cancel()

    async def _prepare(self) -> None:
        def hold(message: str) -> None:
            for container in self.containers.values():
                container.wait("ContainerCreating", message)

        pause = 0.1
        while True:
            try:
                failures = await self._node.models.wait_for(self.object, hold)
                await self.site.volumes.sync(self.object)
                break
            except (NodeApiError, ConfigError) as error:
                hold(str(error))
            await asyncio.sleep(pause := min(2 * pause, 2))
        for failure in failures:
            self.warn("FailedModelFetch", failure)
        for container in self.containers.values():
            container.wait("PodInitializing" if self._init else "ContainerCreating")

    async def _keep_volumes_fresh(self) -> None:
        """As the kubelet does: each minute, and when the pod's labels or annotations change."""
        while True:
            timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._edited.set)
            await self._edited.wait()
            timer.cancel()
            self._edited.clear()
            try:
                await self.site.volumes.sync(self.object)
            except (NodeApiError, ConfigError) as error:
                log.warning("Pod %s/%s keeps its old files: %s", self.namespace, self.name, error)

    def _abandon(self) -> None:
        for container in self.containers.values():
            container.abandon()

    async def _keep_reporting(self) -> None:
        while True:
            await self.changed.wait()
            self.changed.clear()
            await self._report()

    async def _report(self) -> None:
        async with self._reporting:
            init, main = ([each.status for each in group] for group in (self._init, self._main))
            address = self.site.address
            status = pod_status(self.object, init, main, address, self._reported, timestamp())
            if status != self._reported:
                # The UID keeps this off a new pod of the same name.
                patch = {"metadata": {"uid": self._uid}, "status": status}
                await self._insist(lambda: self._node.api.patch(f"{self._path}/status", patch))
                self._reported = status

    async def _insist(self, call: Callable[[], Awaitable[object]]) -> None:
        """Make a call through any outage. A refusal is final."""
        while True:
            try:
                await call()
                return
            except NodeApiError as error:
                if not error.transient:
                    if error.status not in (404, 409):
                        log.warning("Pod %s/%s: %s", self.namespace, self.name, error)
                    return
            await asyncio.sleep(0.5)
