"""How each of the cluster's programs is started. All addresses here are inside the namespace."""

import json
import os
import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path

from specrelease_sandbox import linux
from specrelease_sandbox.addresses import API_PORT, ETCD_PORT, NODE_ADDRESS, PROMETHEUS_PORT
from specrelease_sandbox.home import BootPlan, Home
from specrelease_sandbox.routes import ENTRY_POINTS

_CONTROLLER_FLAGS = (
    "--leader-elect=false",
    "--secure-port=0",
    "--kube-api-qps=200",
    "--kube-api-burst=400",
)


@dataclass(frozen=True)
class Program:
    name: str
    flags: list[str]
    env: dict[str, str] = field(default_factory=dict)
    sockets: dict[str, int] = field(default_factory=dict)
    path: str | None = None
    """Of one that is not in the programs' folder."""

    def command(self, folder: Path) -> list[str]:
        command = [self.path or str(folder / self.name), *self.flags]
        if not self.sockets:
            return command
        activate = str(Path(__file__).with_name("activate.py"))
        return [sys.executable, "-I", activate, json.dumps(self.sockets), *command]


def inside_kubeconfig(home: Home) -> Path:
    return home.run / "kubeconfig-inside"


def token_file(home: Home) -> Path:
    return home.pki / "tokens.csv"


def etcd(home: Home) -> Program:
    # In memory, where fsync costs nothing: a cluster's state ends with it anyway.
    data = home.run / "etcd"
    data.mkdir()
    linux.mount_tmpfs(data)
    flags = [
        f"--data-dir={data / 'data'}",
        f"--listen-client-urls=http://127.0.0.1:{ETCD_PORT}",
        f"--advertise-client-urls=http://127.0.0.1:{ETCD_PORT}",
        "--listen-peer-urls=http://127.0.0.1:2380",
        "--election-timeout=500",
        "--logger=zap",
        "--log-level=warn",
    ]
    on_arm = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if platform.machine() == "aarch64" else {}
    return Program("etcd", flags, on_arm)


def api_server(home: Home) -> Program:
    pki, admission = home.pki, home.run / "admission.yaml"
    pod_security = {
        "apiVersion": "pod-security.admission.config.k8s.io/v1",
        "kind": "PodSecurityConfiguration",
        "defaults": {"enforce": "restricted", "warn": "restricted"},
    }
    configuration = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "PodSecurity", "configuration": pod_security}],
    }
    admission.write_text(json.dumps(configuration))
    flags = [
        f"--etcd-servers=http://127.0.0.1:{ETCD_PORT}",
        f"--advertise-address={NODE_ADDRESS}",
        f"--secure-port={API_PORT}",
        f"--tls-cert-file={pki / 'apiserver.crt'}",
        f"--tls-private-key-file={pki / 'apiserver.key'}",
        f"--token-auth-file={token_file(home)}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        f"--service-account-key-file={pki / 'sa.pub'}",
        f"--service-account-signing-key-file={pki / 'sa.key'}",
        "--service-cluster-ip-range=10.96.0.0/16",
        f"--kubelet-certificate-authority={pki / 'ca.crt'}",
        f"--kubelet-client-certificate={pki / 'apiserver-kubelet-client.crt'}",
        f"--kubelet-client-key={pki / 'apiserver-kubelet-client.key'}",
        "--kubelet-preferred-address-types=InternalIP",
        # Its taint is lifted by the node lifecycle controller, which does not run here.
        "--disable-admission-plugins=TaintNodesByCondition",
        f"--admission-control-config-file={admission}",
        "--profiling=false",
    ]
    # A benchmark of many releases trades memory for the server's time.
    return Program("kube-apiserver", flags, {"GOGC": os.environ.get("GOGC", "100")})


def controller_manager(home: Home) -> Program:
    flags = [
        f"--kubeconfig={inside_kubeconfig(home)}",
        f"--root-ca-file={home.pki / 'ca.crt'}",
        f"--service-account-private-key-file={home.pki / 'sa.key'}",
        # A laptop that slept must not wake to find its only node given up for lost.
        "--controllers=*,-node-lifecycle-controller",
        # Otherwise it makes this folder under the host's /usr.
        f"--flex-volume-plugin-dir={home.run / 'volume-plugins'}",
        *_CONTROLLER_FLAGS,
    ]
    return Program("kube-controller-manager", flags)


def scheduler(home: Home) -> Program:
    flags = [f"--kubeconfig={inside_kubeconfig(home)}", *_CONTROLLER_FLAGS]
    return Program("kube-scheduler", flags)


def traefik(home: Home, plan: BootPlan) -> Program:
    """Traefik accepts on the host's sockets itself, so nothing of ours is in a stream's path."""
    sockets = {name: plan.doors[name].fd for name in ("traefik", "web", *ENTRY_POINTS)}
    unlimited = {"respondingTimeouts": {"readTimeout": "0s"}}
    entry_points: dict[str, object] = {
        name: {"address": f"127.0.0.1:{plan.doors[name].port}", "transport": unlimited}
        for name in sockets
    }
    # Takes the routes that name no entry point, which would otherwise land on every URL.
    entry_points["web"] = {"address": ":80", "asDefault": True, "transport": unlimited}
    config = {
        "global": {"checkNewVersion": False, "sendAnonymousUsage": False},
        "api": {"insecure": True, "dashboard": False},
        "entryPoints": entry_points,
        # The default proxy reads a reply while it is still finishing with the request, and now
        # and then cuts a stream that begins at once. This one sends the whole request first.
        "experimental": {"fastProxy": {}},
        "providers": {
            "providersThrottleDuration": "0s",
            # It waits until the Gateway API's CRDs are installed, if they ever are.
            "kubernetesGateway": {},
            "kubernetesIngress": {"allowEmptyServices": True},
        },
    }
    path = home.run / "traefik.yaml"
    path.write_text(json.dumps(config))
    env = {"KUBECONFIG": str(inside_kubeconfig(home))}
    return Program("traefik", [f"--configFile={path}"], env, sockets)


def prometheus(home: Home) -> Program:
    pod = "__meta_kubernetes_pod"
    annotation = f"{pod}_annotation_prometheus_io"
    relabelling = [
        {"action": "keep", "source_labels": [f"{annotation}_scrape"], "regex": "true"},
        {"action": "keep", "source_labels": [f"{pod}_phase"], "regex": "Running"},
        {
            "source_labels": [f"{annotation}_path"],
            "regex": "(.+)",
            "target_label": "__metrics_path__",
        },
        {
            "source_labels": [f"{pod}_ip", f"{annotation}_port"],
            "regex": "(.+);(.+)",
            "replacement": "$1:$2",
            "target_label": "__address__",
        },
        {"action": "labelmap", "regex": f"{pod}_label_(.+)"},
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": [f"{pod}_name"], "target_label": "pod"},
    ]
    job = {
        "job_name": "pods",
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": str(inside_kubeconfig(home))}],
        "relabel_configs": relabelling,
    }
    path = home.run / "prometheus.yaml"
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "5s"},
        "rule_files": [home.rules.name],
        "scrape_configs": [job],
    }
    path.write_text(json.dumps(config))
    flags = [
        f"--config.file={path}",
        f"--storage.tsdb.path={home.run / 'prometheus'}",
        "--storage.tsdb.retention.time=1d",
        f"--web.listen-address=:{PROMETHEUS_PORT}",
        "--web.enable-lifecycle",  # To load the chart's rules once it is installed.
    ]
    return Program("prometheus", flags)
