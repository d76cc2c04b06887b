"""Registers the node, keeps its lease, and runs each pod that is bound to it."""

import asyncio
import logging
import platform
from contextlib import suppress

from specrelease_sandbox.addresses import NODE_ADDRESS
from specrelease_sandbox.home import Home
from specrelease_sandbox.node import endpoint
from specrelease_sandbox.node.api import Api, NodeApiError, precise_timestamp, timestamp
from specrelease_sandbox.node.image import Image
from specrelease_sandbox.node.models import Hub, Models
from specrelease_sandbox.node.network import NODE_NAME, Network
from specrelease_sandbox.node.pod import Pod
from specrelease_sandbox.node.site import Node
from specrelease_sandbox.programs import KUBERNETES

# Generous, so that requests written for a real cluster are scheduled. Nothing enforces them.
_CAPACITY = {"cpu": "256", "memory": "1Ti", "ephemeral-storage": "10Ti", "pods": "1000"}
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_LEASE_SECONDS = 40

log = logging.getLogger(__name__)


class NodeAgent:
    def __init__(self, home: Home, api: Api, network: Network, hub: Hub) -> None:
        self._api, self._hub = api, hub
        self._node = Node(home, api, network, Image.of_this_python(hub.cache), Models(api, hub))
        self.pods: dict[str, Pod] = {}
        (home.logs / "pods").mkdir()

    async def register(self) -> None:
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), "unknown")
        labels = {"hostname": NODE_NAME, "os": "linux", "arch": architecture}
        times = {"lastHeartbeatTime": timestamp(), "lastTransitionTime": timestamp()}
        node = {
            "metadata": {
                "name": NODE_NAME,
                "labels": {f"kubernetes.io/{key}": value for key, value in labels.items()},
            },
            "status": {
                "capacity": _CAPACITY,
                "allocatable": _CAPACITY,
                "addresses": [{"type": "InternalIP", "address": NODE_ADDRESS}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": endpoint.PORT}},
                "conditions": [
                    {"type": "Ready", "status": "True", "reason": "KubeletReady", **times}
                ],
                "nodeInfo": {
                    "architecture": architecture,
                    "operatingSystem": "linux",
                    "kernelVersion": platform.release(),
                    "kubeletVersion": f"v{KUBERNETES}",
                },
            },
        }
        await endpoint.serve(self.pods.values(), self._node.home.pki)
        await self._api.create("/api/v1/nodes", node)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_lease())
            tasks.create_task(self._hub.listen())
            tasks.create_task(self._node.models.prefetch())
            bound = f"spec.nodeName={NODE_NAME}"
            # Outlasts a pod's entry in `pods`, since a finalizer can keep a finished pod listed.
            seen: set[str] = set()
            async for item, exists in self._api.follow("/api/v1/pods", fieldSelector=bound):
                uid = item["metadata"]["uid"]
                if exists and uid not in seen:
                    seen.add(uid)
                    self.pods[uid] = Pod(self._node, item)
                    tasks.create_task(self._run_pod(uid))
                if uid in self.pods:
                    self.pods[uid].update(item, exists=exists)
                if not exists:
                    seen.discard(uid)

    async def _run_pod(self, uid: str) -> None:
        try:
            await self.pods[uid].run()
        except Exception:  # One pod must not take the node down.
            log.exception("Could not clean up after pod %s", self.pods[uid].name)
        del self.pods[uid]

    async def _keep_lease(self) -> None:
        while True:
            spec = {
                "holderIdentity": NODE_NAME,
                "leaseDurationSeconds": _LEASE_SECONDS,
                "renewTime": precise_timestamp(),
            }
            lease = {"metadata": {"name": NODE_NAME}, "spec": spec}
            try:
                await self._api.patch(f"{_LEASES}/{NODE_NAME}", lease)
            except NodeApiError:
                with suppress(NodeApiError):
                    await self._api.create(_LEASES, lease)
            await asyncio.sleep(_LEASE_SECONDS / 4)
