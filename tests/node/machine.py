"""A virtual machine as the sandbox's node. `main` runs in its network, which has no route out.

The control plane is the sandbox's, outside the machine. The node has Debian's kernel, containerd,
runc and bridge CNI, with a kubelet and kube-proxy on iptables. It uses KVM where there is one, and
otherwise one emulated core. There is no second node, DNS, GPU or enforcement of network policies.

It starts with vLLM's layers and the runtime's libraries in place, since emulation would take half
an hour to unpack them. It pulls every manifest, and each layer with this project's code. Disks and
the registry are cached in `~/.cache/specrelease/node*`, and layers in buildah's store.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from itertools import accumulate
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from pyroute2 import IPRoute

from specrelease_sandbox.addresses import API_PORT, NODE_ADDRESS, PODS
from specrelease_sandbox.control_plane import inside_kubeconfig
from specrelease_sandbox.home import BootPlan, Home
from tests.node import images, registry

GUEST = Path(__file__).with_name("guest")
REGISTRY = f"{NODE_ADDRESS}:5000"
PAUSE = images.cache("node-pause.tar")
STORAGE = images.cache("node-registry")
_ADDRESS, _PODS = str(PODS[2]), "10.245.0.0/24"
_KVM = "kvm -cpu max -smp 4"
_EMULATED = "tcg -cpu max,erms=off,la57=off,smap=off,pku=off -smp 1"
"""Those features, and keeping several processors in step, are slow to emulate."""


def disks() -> list[Path]:
    """Their folders: the root's, and then one for each large set of layers.

    Emulated, containerd unpacks 2 MB a second. So the node starts with torch's and vLLM's layers,
    as one that had pulled them before would. It pulls every manifest, and all that is ours.
    """
    if not PAUSE.exists():
        images.buildah("push", images.pause(), f"docker-archive:{PAUSE}:localhost/pause:latest")
    images.build(GUEST, root := "localhost/specrelease-test-guest")
    return [_disk(it) for it in (root, images.ours("runtime-libraries"), images.vllm())]


def _disk(image: str) -> Path:
    described = json.loads(images.buildah("inspect", "--type=image", image))
    chain = list(accumulate(described["OCIv1"]["rootfs"]["diff_ids"], _chain_id))
    folder = images.cache(f"node-disk-{chain[-1][-12:]}")
    if not (folder / "chain").exists():
        folder.mkdir(exist_ok=True)
        script = """root=$(buildah mount "$0") && mke2fs -q -F -t ext4 -d "$root" disk 12G &&
            find "$root/boot" -type f -exec cp {} . ';'"""
        container = images.buildah("from", image)
        try:
            as_root = ["buildah", "unshare"] if os.geteuid() else []
            subprocess.run([*as_root, "sh", "-c", script, container], cwd=folder, check=True)
        finally:
            images.buildah("rm", container)
        (folder / "chain").write_text(" ".join(chain))
    return folder


def _chain_id(parent: str, layer: str) -> str:
    return f"sha256:{hashlib.sha256(f'{parent} {layer}'.encode()).hexdigest()}"


def has_kvm() -> bool:
    """The device alone is not enough: a nested machine may have it, and no means to use it."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return os.access("/dev/kvm", os.R_OK | os.W_OK) and bool({"vmx", "svm"} & flags)


def main(home: Home, root: Path, *layers: Path) -> None:
    (folder := home.run / "node").mkdir()
    _write_settings(home, folder)
    chains = (
        f"vd{disk} {(it / 'chain').read_text()}\n" for disk, it in zip("cdef", layers, strict=False)
    )
    (folder / "layers").write_text("".join(chains))
    settings = home.run / "node.ext4"
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", folder, settings, "600M"], check=True)
    with IPRoute() as links:
        links.link("add", ifname="guest", kind="tuntap", mode="tap")
        (tap,), (bridge,) = (links.link_lookup(ifname=it) for it in ("guest", "pods"))
        links.link("set", index=tap, master=bridge, state="up")
        links.route("add", dst=_PODS, gateway=_ADDRESS)
    registry.start(REGISTRY, STORAGE, home.run)

    kernel, initrd = (str(next(root.glob(it))) for it in ("vmlinuz-*", "initrd.img-*"))
    command = ["qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"]
    command += ["-accel", *(_KVM if has_kvm() else _EMULATED).split(), "-serial", "stdio"]
    command += ["-m", "7G", "-kernel", kernel, "-initrd", initrd]
    command += ["-append", "root=/dev/vda init=/sbin/node console=ttyS0 quiet panic=-1"]
    command[-1] += " net.ifnames=0 mitigations=off norandmaps init_on_alloc=0"
    for disk in (root / "disk", settings, *(it / "disk" for it in layers)):
        command += ["-drive", f"if=virtio,format=raw,snapshot=on,file={disk}"]
    command += ["-nic", "tap,ifname=guest,script=no,downscript=no,model=virtio-net-pci"]
    subprocess.run([*command, "-device", "virtio-rng-pci"], stdin=subprocess.DEVNULL, check=True)


def _write_settings(home: Home, folder: Path) -> None:
    for program in ("kubelet", "kube-proxy"):
        shutil.copy(BootPlan.load(home).programs / program, folder)
    shutil.copy(GUEST / "boot.sh", folder)
    shutil.copy(PAUSE, folder / "pause.tar")
    _certify_kubelet(home.pki, folder)
    kubeconfig = yaml.safe_load(inside_kubeconfig(home).read_text())
    kubeconfig["clusters"][0]["cluster"]["server"] = f"https://{NODE_ADDRESS}:{API_PORT}"
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": "cgroupfs",
        "authentication": {"x509": {"clientCAFile": "/node/ca.crt"}},
        "authorization": {"mode": "AlwaysAllow"},
        "tlsCertFile": "/node/kubelet.crt",
        "tlsPrivateKeyFile": "/node/kubelet.key",
        "runtimeRequestTimeout": "30m",
        "localStorageCapacityIsolation": False,  # Counting files is slow to emulate.
    }
    addresses = {"type": "host-local", "subnet": _PODS, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    files = {
        "addresses": f"HOST={NODE_ADDRESS} GUEST={_ADDRESS} PODS={_PODS}",
        "kubeconfig": json.dumps(kubeconfig),
        "kubelet.json": json.dumps(kubelet),
        "bridge.conflist": json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}),
        "containerd.toml": f"""version = 2
            [debug]
            level = "warn"
            [{cri}]
            sandbox_image = "localhost/pause:latest"
            cni.bin_dir = "/usr/lib/cni"
            registry.mirrors."{REGISTRY}".endpoint = ["http://{REGISTRY}"]
        """,
    }
    for name, text in files.items():
        (folder / name).write_text(text + "\n")


def _certify_kubelet(pki: Path, folder: Path) -> None:
    authority = x509.load_pem_x509_certificate((pki / "ca.crt").read_bytes())
    signer, key = (
        serialization.load_pem_private_key((pki / it).read_bytes(), None)
        for it in ("ca.key", "apiserver.key")
    )
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(authority.subject, x509.Name.from_rfc4514_string("CN=node"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + 30 * day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(_ADDRESS))]), False)
        .sign(signer, hashes.SHA256())
    )
    (folder / "kubelet.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    shutil.copy(pki / "apiserver.key", folder / "kubelet.key")
    shutil.copy(pki / "ca.crt", folder)


if __name__ == "__main__":
    main(Home(Path(sys.argv[1])), *map(Path, sys.argv[2:]))
