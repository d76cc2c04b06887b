"""The user's pod settings, merged with what the runtime and the sealing Job need."""

import json
from typing import Any

from specrelease_api import pod
from specrelease_api.bundle import Bundle
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL, RUNTIME_CONTAINER
from specrelease_api.release import ReleaseSpec, Sealing, only_sizes_ours
from specrelease_api.wire import Json, within
from specrelease_operator.credentials import Credentials

_SEAL_FOLDER, _, SEAL_KEY = pod.SEAL_FILE.rpartition("/")
IDENTITY_VOLUME = "specrelease-identity"
_HEALTH = {"httpGet": {"path": "/health", "port": "http"}}
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
_PROBE_ACTIONS = {"exec", "grpc", "httpGet", "tcpSocket"}
_PORTS = {"http": pod.HTTP_PORT, "control": pod.CONTROL_PORT}
_KEYS = {"volumeMounts": "mountPath"}

_POD_DEFAULTS: Json = {
    "automountServiceAccountToken": False,
    "enableServiceLinks": False,
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "volumes": [{"name": "specrelease-tmp", "emptyDir": {}}],
}
_CONTAINER_DEFAULTS: Json = {
    "name": RUNTIME_CONTAINER,
    "env": [{"name": "HOME", "value": "/tmp"}],
    "volumeMounts": [{"name": "specrelease-tmp", "mountPath": "/tmp"}],
    "securityContext": {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    },
}
_PROBE_DEFAULTS: Json = {
    # Half an hour, for a large model to download.
    "startupProbe": {"periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 1800},
    "readinessProbe": {"periodSeconds": 2, "timeoutSeconds": 5},
    "livenessProbe": {"periodSeconds": 10, "timeoutSeconds": 5},
}
_SEALING_RESOURCES = {
    "requests": {"cpu": "100m", "memory": "512Mi"},
    "limits": {"cpu": "2", "memory": "1Gi"},
}


def serving_template(
    name: str,
    spec: ReleaseSpec,
    sealed: Bundle,
    *,
    labels: Json,
    seal: str,
    credentials: Credentials,
) -> Json:
    """`seal` names the ConfigMap with the sealed bundle."""
    metadata, pod_spec, container, sidecars = _user_settings(spec)
    for probe in PROBES:
        given = container.get(probe) or {}
        action = {} if _PROBE_ACTIONS & given.keys() else _HEALTH
        container[probe] = _PROBE_DEFAULTS[probe] | action | given
    served_names = json.dumps([*spec.service.served_model_names, name])
    ports = [{"name": port, "containerPort": number} for port, number in _PORTS.items()]
    if sealed.runtime.is_first_generation:
        controller = literal(pod.TOKEN_HASH_VARIABLE, pod.token_hash(credentials.token))
        mounts, volumes = [], []
    else:
        # The operator's certificate is not in the Secret, so writing that gives no control.
        controller = literal(pod.OPERATOR_VARIABLE, credentials.operator.certificate)
        mounts = [{"name": IDENTITY_VOLUME, "mountPath": pod.IDENTITY_FOLDER, "readOnly": True}]
        secret = {"secretName": credentials.secret_name(name)}
        volumes = [{"name": IDENTITY_VOLUME, "secret": secret}]
        # They are not merged by name, since a port needs none.
        ports = [*filter(_is_another_port, container.pop("ports", ())), *ports]
        if not within(pod_spec, "affinity").get("podAntiAffinity"):
            pod_spec.setdefault("topologySpreadConstraints", [_soft_spread(labels)])
        if not sealed.runtime.is_stock and any(it.startswith("nvidia.com/") for it in spec.devices):
            container["env"] = merge([literal(pod.DEVICE_VARIABLE, "cuda")], container["env"])
    ours = {
        "image": sealed.runtime.image,
        "command": list(pod.SERVE_COMMAND),
        "env": [literal(pod.SERVED_NAMES_VARIABLE, served_names), controller],
        "ports": ports,
        "volumeMounts": [
            {"name": "specrelease-seal", "mountPath": _SEAL_FOLDER, "readOnly": True},
            {"name": "specrelease-state", "mountPath": pod.STATE_FOLDER},
            *mounts,
        ],
    }
    our_pod = {
        "containers": [merge(container, ours), *sidecars],
        "terminationGracePeriodSeconds": spec.rollout.drain_deadline_seconds,
        "volumes": [
            {"name": "specrelease-seal", "configMap": {"name": seal}},
            {"name": "specrelease-state", "emptyDir": {}},
            *volumes,
        ],
    }
    scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": str(pod.HTTP_PORT)}
    return {
        "metadata": merge(merge({"annotations": scrape}, metadata), {"labels": labels}),
        "spec": merge(pod_spec, our_pod),
    }


def sealing_template(spec: ReleaseSpec, bundle: Bundle, *, labels: Json) -> Json:
    """The serving pods' token and volumes, but not their GPUs or sidecars."""
    metadata, pod_spec, container, _ = _user_settings(spec)
    settings = spec.sealing or Sealing()
    for serving_only in (*PROBES, "lifecycle", "ports", "resources"):
        container.pop(serving_only, None)
    for serving_only in (
        "readinessGates",
        "resourceClaims",
        "resources",
        "topologySpreadConstraints",
    ):
        pod_spec.pop(serving_only, None)
    for preparing in pod_spec.get("initContainers", []):
        preparing["resources"] = without_devices(within(preparing, "resources"))
    if affinity := within(pod_spec, "affinity"):
        pod_spec["affinity"] = _for_a_helper(affinity)
    # A cluster may add these by itself, but only to pods that ask for the device.
    taints = [{"key": it, "operator": "Exists", "effect": "NoSchedule"} for it in spec.devices]
    if taints and isinstance(given := pod_spec.get("tolerations", []), list):
        pod_spec["tolerations"] = given + [it for it in taints if it not in given]
    ours = {
        "image": bundle.runtime.agent_image or bundle.runtime.image,
        "command": list(pod.SEAL_COMMAND),
        "env": [literal(pod.BUNDLE_VARIABLE, json.dumps(bundle.to_json()))],
        "resources": _SEALING_RESOURCES if settings.resources is None else settings.resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    our_pod = {
        "containers": [merge(container, ours)],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,  # It has nothing to finish.
    }
    # A Service or a disruption budget of the user's may select the serving pods' labels.
    metadata = metadata | {"labels": (settings.labels or {}) | labels}
    return {"metadata": metadata, "spec": merge(pod_spec, our_pod)}


def without_devices(resources: Json) -> Json:
    plain = ("cpu", "memory", "ephemeral-storage")
    return {
        bound: {name: amount for name, amount in within(resources, bound).items() if name in plain}
        for bound in ("requests", "limits")
        if bound in resources
    }


def _for_a_helper(affinity: Json) -> Json:
    """Rules about other pods were written for those that serve, and must not keep it waiting."""
    terms = within(affinity, "podAffinity").get("requiredDuringSchedulingIgnoredDuringExecution")
    kept = {"nodeAffinity": affinity["nodeAffinity"]} if "nodeAffinity" in affinity else {}
    if isinstance(terms, list):
        wishes = [{"weight": 100, "podAffinityTerm": it} for it in terms]
        kept["podAffinity"] = {"preferredDuringSchedulingIgnoredDuringExecution": wishes}
    return kept


def _is_another_port(port: object) -> bool:
    """What is no port at all is left for the API server to refuse."""
    given = port if isinstance(port, dict) else {}
    return not any(
        it == given.get("name") or n == given.get("containerPort") for it, n in _PORTS.items()
    )


def _soft_spread(labels: Json) -> Json:
    peers = {key: it for key, it in labels.items() if key in (RELEASE_LABEL, COMPONENT_LABEL)}
    return {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": peers},
    }


def _user_settings(spec: ReleaseSpec) -> tuple[Json, Json, Json, list[Json]]:
    """The metadata, the pod, the runtime's container and the others, over our defaults."""
    template = spec.template.to_json() if spec.template else {}
    pod_spec = merge(_POD_DEFAULTS, template.get("spec", {}))
    for kind in pod_spec.keys() & {"containers", "initContainers"}:
        pod_spec[kind] = [it for it in pod_spec[kind] if not only_sizes_ours(it)]
    containers = pod_spec.pop("containers", [])
    own: Json = next((c for c in containers if c["name"] == RUNTIME_CONTAINER), {})
    container = merge(_CONTAINER_DEFAULTS, own)
    container.pop("args", None)
    sidecars = [other for other in containers if other is not own]
    return template.get("metadata", {}), pod_spec, container, sidecars


def merge(base: Any, over: Any, key: str = "name") -> Any:
    """Maps merge by key, and lists of named things by name; otherwise `over` wins."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {k: merge(base.get(k), v, _KEYS.get(k, "name")) for k, v in over.items()}
    lists = isinstance(base, list) and isinstance(over, list)
    if lists and all(isinstance(item, dict) and key in item for item in base + over):
        return list({item[key]: item for item in base + over}.values())
    return over


def literal(name: str, value: str) -> Json:
    return {"name": name, "value": escaped(value)}


def escaped(text: str) -> str:
    """The kubelet would expand $(NAME) in a value or an argument."""
    return text.replace("$", "$$")
