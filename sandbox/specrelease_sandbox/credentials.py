"""The cluster's certificates, its administrator's token and the kubeconfig files."""

import base64
import json
import secrets
import subprocess
from pathlib import Path

import yaml

from specrelease_sandbox.addresses import API_PORT, NODE_ADDRESS
from specrelease_sandbox.control_plane import inside_kubeconfig, token_file
from specrelease_sandbox.errors import SandboxError
from specrelease_sandbox.home import BootPlan, Home
from specrelease_sandbox.node.network import NODE_NAME
from specrelease_sandbox.programs import KUBERNETES


def issue(home: Home, plan: BootPlan) -> str:
    """Write them all, and return the token."""
    _make_certificates(home, plan)
    token = secrets.token_hex(32)
    _write_private(token_file(home), f"{token},admin,admin,system:masters\n")
    authority = base64.b64encode((home.pki / "ca.crt").read_bytes()).decode()
    ports = {home.kubeconfig: plan.doors["api"].port, inside_kubeconfig(home): API_PORT}
    for path, port in ports.items():
        name = "specrelease-sandbox"
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
        _write_private(path, yaml.safe_dump(config))
    return token


def _make_certificates(home: Home, plan: BootPlan) -> None:
    version = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
    node = {
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": NODE_ADDRESS},
        # Naming a socket stops kubeadm from looking for the host's container runtime.
        "nodeRegistration": {"name": NODE_NAME, "criSocket": "unix:///dev/null"},
    }
    cluster = {
        "kind": "ClusterConfiguration",
        "kubernetesVersion": f"v{KUBERNETES}",
        "certificatesDir": str(home.pki),
        "encryptionAlgorithm": "ECDSA-P256",
        "apiServer": {"certSANs": ["127.0.0.1"]},
    }
    config = home.run / "kubeadm.yaml"
    config.write_text("\n---\n".join(json.dumps(version | part) for part in (node, cluster)))
    result = subprocess.run(
        [plan.programs / "kubeadm", "init", "phase", "certs", "all", "--config", config],
        env={},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise SandboxError(f"kubeadm could not make the certificates: {result.stderr.strip()}")


def _write_private(path: Path, text: str) -> None:
    path.touch(0o600)
    path.write_text(text)
