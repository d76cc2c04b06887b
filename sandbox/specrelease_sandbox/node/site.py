"""What a pod's containers share (address, volumes, files), and how each is launched on it."""

import asyncio
import shutil
from dataclasses import dataclass
from pathlib import Path

from specrelease_sandbox.addresses import API_PORT, NODE_ADDRESS
from specrelease_sandbox.home import Home
from specrelease_sandbox.node.api import Api, Object
from specrelease_sandbox.node.environment import ConfigError, declared_env, expand
from specrelease_sandbox.node.image import USER_ID, Image
from specrelease_sandbox.node.launch import Launch
from specrelease_sandbox.node.models import Models
from specrelease_sandbox.node.network import Attachment, Network
from specrelease_sandbox.node.rootfs import Mount
from specrelease_sandbox.node.volumes import Volumes
from specrelease_sandbox.registry import Pulled, Registry

_API_ENV = {"KUBERNETES_SERVICE_HOST": NODE_ADDRESS, "KUBERNETES_SERVICE_PORT": str(API_PORT)}


@dataclass(frozen=True)
class Node:
    home: Home
    api: Api
    network: Network
    image: Image
    models: Models


class Site:
    def __init__(self, node: Node, pod: Object) -> None:
        self._node = node
        self._folder: Path = node.home.run / "pods" / pod["metadata"]["uid"]
        self.attachment: Attachment | None = None
        self.address: str | None = None
        self.volumes = Volumes(node.api, pod["metadata"]["namespace"], self._folder / "volumes")

    async def connect(self) -> None:
        self.attachment = await asyncio.to_thread(self._node.network.attach)
        self.address = self.attachment.address

    async def clear(self) -> None:
        if attachment := self.attachment:
            self.attachment = None
            await asyncio.to_thread(self._node.network.detach, attachment)
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    def termination_log(self, container: Object) -> Path:
        return self._files(container) / "termination-log"

    def pull(self, container: Object) -> Pulled:
        return Registry(self._node.home).pull(container["image"])

    async def launch(self, pod: Object, container: Object, pulled: Pulled) -> Launch:
        assert self.attachment
        _refuse_the_unsupported(pod, container)
        pod = pod | {"status": {"podIP": self.address, "hostIP": NODE_ADDRESS}}
        env = await declared_env(pod, container, self.volumes.lookup, _API_ENV)
        security = pod["spec"].get("securityContext", {}) | container.get("securityContext", {})
        uid, gid = security.get("runAsUser", USER_ID), security.get("runAsGroup", USER_ID)
        hostname = pod["spec"].get("hostname") or pod["metadata"]["name"][:63]
        mounts = self._own_files(container, hostname, uid, gid)
        mounts += [self._mount(mount, env) for mount in container.get("volumeMounts", [])]
        root = self._files(container) / "root"
        root.mkdir(exist_ok=True)
        image = self._node.image.with_source(pulled.source)
        return Launch(
            command=[
                expand(word, env) for word in container["command"] + container.get("args", [])
            ],
            env=image.env | {"HOSTNAME": hostname} | env,
            working_dir=container.get("workingDir", "/"),
            hostname=hostname,
            uid=uid,
            gid=gid,
            network_fd=self.attachment.namespace_fd,
            root=str(root),
            read_only=security.get("readOnlyRootFilesystem", False),
            mounts=mounts,
            needed=[str(path) for path in image.paths + self._node.models.paths()],
        )

    def _files(self, container: Object) -> Path:
        return self._folder / "containers" / str(container["name"])

    def _own_files(self, container: Object, hostname: str, uid: int, gid: int) -> list[Mount]:
        folder = self._files(container)
        folder.mkdir(parents=True, exist_ok=True)
        etc = {
            "hostname": hostname,
            "hosts": f"127.0.0.1 localhost\n{self.address} {hostname}",
            "resolv.conf": "",
            "passwd": f"nonroot:x:{uid}:{gid}::/tmp:/sbin/nologin",
            "group": f"nonroot:x:{gid}:",
        }
        for name, text in etc.items():
            (folder / name).write_text(text + "\n")
        message = self.termination_log(container)
        message.write_bytes(b"")
        return [
            *(Mount(str(folder / name), f"/etc/{name}", read_only=True) for name in etc),
            Mount(str(message), container["terminationMessagePath"], read_only=False),
        ]

    def _mount(self, mount: Object, env: dict[str, str]) -> Mount:
        volume = self.volumes.by_name[mount["name"]]
        part = mount.get("subPath") or expand(mount.get("subPathExpr", ""), env)
        source = volume.path / part
        if not source.resolve().is_relative_to(volume.path.resolve()):
            raise ConfigError(f"the subPath {part} leads out of the volume {mount['name']}")
        if not source.exists():
            source.mkdir(parents=True)
        read_only = volume.read_only or mount.get("readOnly", False)
        return Mount(str(source), mount["mountPath"], read_only, volume.is_scratch)


def _refuse_the_unsupported(pod: Object, container: Object) -> None:
    if not container.get("command"):
        raise ConfigError(
            f"The sandbox pulls no images, so it cannot run {container['image']}. Give the "
            "container a command, which runs in the sandbox's own Python environment"
        )
    probes = [container.get(f"{kind}Probe", {}) for kind in ("startup", "readiness", "liveness")]
    features = {
        "sidecars or a container's own restartPolicy": "restartPolicy" in container,
        "gRPC probes": any("grpc" in probe for probe in probes),
        **{
            name: pod["spec"].get(name)
            for name in ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace")
        },
    }
    for feature, used in features.items():
        if used:
            raise ConfigError(f"The sandbox does not support {feature}")
