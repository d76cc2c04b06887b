"""A workload's pod as a release's template, under which it runs as it did."""

import json

from specrelease_api import pod as ours
from specrelease_api.names import RUNTIME_CONTAINER
from specrelease_api.wire import Json, within
from specrelease_cli.importing.bundle import Served
from specrelease_cli.importing.remarks import Remarks
from specrelease_operator.manifests.pod_template import PROBES

_OUR_PORTS = (ours.HTTP_PORT, ours.CONTROL_PORT, ours.ENGINE_PORT, ours.KUBELET_PORT)
_OUR_NAMES = (RUNTIME_CONTAINER, "agent", "stage")
_ACTIONS = ("exec", "grpc", "httpGet", "tcpSocket")
_FROM_THE_BUNDLE = ("image", "command", "args")
_FILLED_IN = {
    "dnsPolicy": "ClusterFirst",
    "restartPolicy": "Always",
    "schedulerName": "default-scheduler",
    "terminationMessagePath": "/dev/termination-log",
    "terminationMessagePolicy": "File",  # It would keep the engine's last words out of status.
}
"""By the API server, in whatever is read from a cluster."""


def template_of(pod: Json, engine: Json, served: Served, selected: Json, remarks: Remarks) -> Json:
    """`selected` has the labels by which the old pods get their traffic."""
    spec = _as_written(pod["spec"])
    sidecars = [it for it in spec["containers"] if it is not engine]
    for other in (*sidecars, *spec.get("initContainers", ())):
        _check_beside(other, served.port, remarks)
    own = {key: it for key, it in _as_written(engine).items() if key not in _FROM_THE_BUNDLE}
    own |= {"name": RUNTIME_CONTAINER, "env": [*own.get("env", ()), *served.env]}
    ports = own.get("ports", ())
    own["ports"] = [it for it in ports if it["containerPort"] != served.port]
    for it in ports:
        if it["containerPort"] == served.port and it.get("name", "http") != "http":
            remarks.note(f"the port {it['name']}", f"it is named http now, at {ours.HTTP_PORT}")
    _check_ports(engine["name"], own["ports"], remarks)
    if any(it.get("hostPort") for it in ports if it["containerPort"] == served.port):
        remarks.lose("hostPort", "clients reach a release through its Service")
    own |= {name: _probe(name, own[name], remarks) for name in PROBES if name in own}
    if served.port != ours.HTTP_PORT and str(served.port) in json.dumps(own.get("lifecycle")):
        why = f"it names port {served.port}, and the engine is reached at {ours.HTTP_PORT} now"
        remarks.lose("lifecycle", why)
        del own["lifecycle"]
    _keep_rights(spec, own, remarks)
    if spec.get("hostNetwork"):
        remarks.note("hostNetwork", "a node holds one pod, so a canary needs a spare node")
    if sidecars or spec.get("serviceAccountName", "default") != "default":
        spec.setdefault("automountServiceAccountToken", True)
    spec.pop("terminationGracePeriodSeconds", None)  # It becomes the drain's deadline.
    spec["containers"] = [{key: it for key, it in own.items() if it not in ([], {})}, *sidecars]
    renamed = json.dumps(spec).replace(
        json.dumps({"containerName": engine["name"]})[1:-1],
        json.dumps({"containerName": RUNTIME_CONTAINER})[1:-1],
    )
    metadata = _metadata(within(pod, "metadata"), selected, remarks)
    return ({"metadata": metadata} if metadata else {}) | {"spec": json.loads(renamed)}


def _as_written(stored: Json) -> Json:
    return {key: it for key, it in stored.items() if (key, it) not in _FILLED_IN.items()}


def _metadata(given: Json, selected: Json, remarks: Remarks) -> Json:
    labels = {key: it for key, it in within(given, "labels").items() if key not in selected}
    labels = {key: it for key, it in labels.items() if not key.startswith("leaderworkerset.")}
    if dropped := [key for key in within(given, "labels") if key in selected]:
        why = "left out, or new pods would get traffic before they are ready for all of it"
        remarks.note(f"the labels {', '.join(dropped)}", f"{why}; see to what else selects them")
    annotations = dict(within(given, "annotations"))
    annotations.pop("kubectl.kubernetes.io/restartedAt", None)
    if annotations.pop("prometheus.io/port", None) not in (None, str(ours.HTTP_PORT)):
        remarks.note("prometheus.io/port", f"it is {ours.HTTP_PORT} now")
    return {key: it for key, it in (("labels", labels), ("annotations", annotations)) if it}


def _check_beside(container: Json, port: int, remarks: Remarks) -> None:
    name = container["name"]
    if name in _OUR_NAMES:
        remarks.lose(f"the container {name}", "a release's pod has one of that name: rename it")
    _check_ports(name, container.get("ports", ()), remarks)
    settings = json.dumps([container.get(key) for key in ("command", "args", "env")])
    if port != ours.HTTP_PORT and str(port) in settings:
        why = f"it names port {port}, and the engine is reached at {ours.HTTP_PORT} now"
        remarks.lose(f"the container {name}", why)


def _check_ports(container: str, ports: list[Json], remarks: Remarks) -> None:
    for it in ports:
        if it["containerPort"] in _OUR_PORTS or it.get("name") in ("http", "control", "kubelet"):
            what = f"port {it['containerPort']} of {container}"
            remarks.lose(what, "the agent or the engine has its number or name: change it")


def _probe(name: str, probe: Json, remarks: Remarks) -> Json:
    """With no action it asks /health, wherever that is now."""
    if within(probe, "httpGet").get("path") != "/health":
        remarks.note(name, "it asks /health now")
    return {key: it for key, it in probe.items() if key not in _ACTIONS}


def _keep_rights(spec: Json, own: Json, remarks: Remarks) -> None:
    """A release's defaults are stricter than a Deployment's, and would lock it out of its cache."""
    rights = own["securityContext"] = dict(within(own, "securityContext"))
    rights.setdefault("readOnlyRootFilesystem", False)
    added = within(rights, "capabilities").get("add", ())
    if rights.get("privileged") or {"SYS_ADMIN", "CAP_SYS_ADMIN"} & {*added}:
        rights.setdefault("allowPrivilegeEscalation", True)
    who = within(spec, "securityContext") | rights
    if who.get("runAsNonRoot") and "runAsUser" not in who:
        remarks.note("runAsUser", "it is 65532 now, unless you set the image's own")
    if who.get("runAsNonRoot") or who.get("runAsUser"):
        return
    root = {"runAsUser": 0, "runAsNonRoot": False}
    spec["securityContext"] = within(spec, "securityContext") | root
    if not any(it["name"] == "HOME" for it in own["env"]):
        own["env"].insert(0, {"name": "HOME", "value": "/root"})
    remarks.note(
        "the user",
        "root, as in the engines' own images, but with no capability that you do not add. Pod "
        "Security's level restricted and OpenShift refuse root: there, or if your image has "
        "another user, set runAsUser, or remove it with runAsNonRoot and HOME",
    )
