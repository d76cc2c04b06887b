"""From a workload and what is around it to a release."""

import re
from typing import Any, NamedTuple

from specrelease_api.names import API_VERSION, EXCLUSIVE_TOPOLOGY, MAX_RELEASE_NAME, RELEASE_LABEL
from specrelease_api.pod import CONTROL_PORT, HTTP_PORT
from specrelease_api.pod_fields import empty_items, shape_findings
from specrelease_api.release import Rollout
from specrelease_api.validation import Problem
from specrelease_api.wire import Json, within, without_nulls
from specrelease_cli.errors import CliError
from specrelease_cli.importing.bundle import read_served
from specrelease_cli.importing.group import read_workers, size_of, with_leaders_marks
from specrelease_cli.importing.launch import engine_in_image, engine_run_by
from specrelease_cli.importing.placement import placed_by_release
from specrelease_cli.importing.remarks import Remarks
from specrelease_cli.importing.template import template_of
from specrelease_cli.selectors import listed, selector_of, selects
from specrelease_operator.cluster import Kind

_WORKLOADS = ("Deployment", "LeaderWorkerSet")
_OF_OWNERS = ("app.kubernetes.io/instance", "app.kubernetes.io/managed-by", "helm.sh/chart")
_OF_TOOLS = re.compile(
    r"(kubectl|deployment)\.kubernetes\.io/|meta\.helm\.sh/|argocd\.argoproj\.io/"
)
_DEFAULTS = Rollout()


class Choices(NamedTuple):
    name: str | None = None
    workload: str | None = None
    engine: str | None = None
    model_version: str | None = None


def release_of(documents: list[Any], choices: Choices, remarks: Remarks) -> Json:
    objects = [without_nulls(it) for it in documents if isinstance(it, dict)]
    workload, pod, container, engine = _find(objects, choices)
    metadata, spec = within(workload, "metadata"), workload["spec"]
    name = choices.name or _release_name(str(metadata.get("name", "")))
    namespace = metadata.get("namespace")
    near = [it for it in objects if _may_share(namespace, within(it, "metadata").get("namespace"))]
    size, version = size_of(workload), choices.model_version
    served = read_served(container, engine, version, remarks, size)
    if size > 1:
        pods = pod, _pod_of(workload, "workerTemplate")
        served.bundle["runtime"] |= read_workers(
            workload, pods, container, served, version, remarks
        )
    pod = with_leaders_marks(workload, pod)
    labels = within(within(pod, "metadata"), "labels")
    service, selected, left = _take_over(
        near, workload, labels, container, served.port, name, remarks
    )
    _check_annotations(workload, remarks)
    pod = pod | {"spec": placed_by_release(pod["spec"], labels, left, name, remarks)}
    parts = {
        "replicas": spec.get("replicas"),
        "bundle": served.bundle,
        "service": service | {"servedModelNames": served.names},
        "rollout": _rollout(spec, pod["spec"], remarks) or None,
        "disruptionBudget": _budget(near, left),
        "template": template_of(pod, container, served, selected, remarks),
    }
    head = {"name": name, "namespace": namespace, "labels": _kept_labels(metadata, remarks) or None}
    release = {"apiVersion": API_VERSION, "kind": "SpeculativeRelease", "metadata": head}
    return dict(without_nulls(release | {"spec": parts}))


def _find(objects: list[Json], choices: Choices) -> tuple[Json, Json, Json, str]:
    """A router's image may have an engine's name too, so a command counts first."""
    pods = [
        (it, _pod_of(it))
        for it in objects
        if it.get("kind") in _WORKLOADS
        if choices.workload in (None, within(it, "metadata").get("name"))
    ]
    if not pods:
        named = f" {choices.workload}" if choices.workload else ""
        kinds = ", ".join(sorted({repr(it.get("kind")) for it in objects})) or "nothing"
        raise CliError(f"there is no Deployment or LeaderWorkerSet{named}; it holds {kinds:.200}")
    every = [(it, pod, one) for it, pod in pods for one in pod["spec"]["containers"]]
    found = [(*it, engine) for it in every if (engine := engine_run_by(it[2]))]
    if not found and any("trtllm-serve" in str(one) for *_, one in every):
        raise CliError("cannot read TensorRT-LLM's flags: start from `init --engine tensorrt-llm`")
    if not found and choices.engine:
        found = [(it, pod, pod["spec"]["containers"][0], choices.engine) for it, pod in pods]
    found = found or [(*it, engine) for it in every if (engine := engine_in_image(it[2]))]
    if not found:
        raise CliError("no container runs a known engine: if the first does, give --engine")
    if len(found) > 1:
        names = ", ".join(f"{_title(it)} ({one['name']})" for it, _, one, _ in found)
        raise CliError(f"a release has one engine, and there are {names}: choose with --workload")
    return found[0]


def _written_pod(workload: Json, role: str = "leaderTemplate") -> Json:
    spec = within(workload, "spec")
    group = within(spec, "leaderWorkerTemplate")
    pod = within(group, role) or within(group, "workerTemplate")
    return pod or within(spec, "template")


def _pod_of(workload: Json, role: str = "leaderTemplate") -> Json:
    pod = _written_pod(workload, role)
    written = within(pod, "spec")
    if faults := [Problem(*it) for it in (*shape_findings(written), *empty_items(written))]:
        raise CliError(*(f"{_title(workload)}, in its pod: {it}" for it in faults))
    return pod


def _take_over(
    near: list[Json],
    workload: Json,
    labels: Json,
    engine: Json,
    port: int,
    name: str,
    remarks: Remarks,
) -> tuple[Json, Json, Json]:
    """`spec.service`, the `labels` by which the old pods get their traffic, and those left."""
    services = [it for it in near if it.get("kind") == "Service" and selects(it, labels)]
    services = [it for it in services if not _is_a_sets_own(it)]
    service = _service(services, engine, port, name, remarks)
    pools = [it for it in near if it.get("kind") == "InferencePool" and selects(it, labels)]
    selectors = (within(selector_of(it) or {}, "matchLabels") for it in (*services, *pools))
    selected = {key: it for one in selectors for key, it in one.items()}
    left = {k: it for k, it in labels.items() if k not in selected and "leaderworkerset." not in k}
    known = (it for it in pools if it.get("apiVersion") == Kind.InferencePool.api_version)
    pool: Json = next(known, {})
    service["inferencePool"] = within(pool, "metadata").get("name")
    _check_others([it for it in near if it is not pool], workload, labels, left, remarks)
    for policy in (it for it in near if it.get("kind") == "NetworkPolicy" and selects(it, left)):
        _check_ports(policy, port, remarks)
    taken = [it for it in services if within(it, "metadata").get("name") == service.get("name")]
    _check_shared([*taken, pool], [it for it in near if it is not workload], remarks)
    if others := [it.get("number") for it in listed(within(pool, "spec"), "targetPorts")][1:]:
        remarks.lose(f"ports {others} of {_title(pool)}", "a release's pods serve on one port")
    return service, selected, left


def _service(services: list[Json], engine: Json, port: int, name: str, to: Remarks) -> Json:
    own = (it for it in engine.get("ports", ()) if it["containerPort"] == port)
    targets = (port, *(it["name"] for it in own if "name" in it))
    leading = [
        (service, it)
        for service in sorted(services, key=lambda it: it["spec"].get("clusterIP") == "None")
        for it in listed(service["spec"], "ports")
        if it.get("targetPort", it.get("port")) in targets
    ]
    for service in services:
        if not leading or service is not leading[0][0]:
            to.lose(_title(service), "a release takes over one Service, which leads to the engine")
    if not leading:
        to.note("the Service", f"none was given, so the release makes its own, {name}")
        return {}
    service, chosen = leading[0]
    for it in (it for other, it in leading[1:] if other is service):
        to.lose(f"port {it.get('port')} of {_title(service)}", "one port leads to the engine")
    theirs = within(service, "metadata").get("name")
    to.note(_title(service), f"hand it over: kubectl label service {theirs} {RELEASE_LABEL}={name}")
    return {"name": theirs, "port": chosen.get("port")}


def _kept_labels(metadata: Json, remarks: Remarks) -> Json:
    kept = {key: it for key, it in within(metadata, "labels").items() if key not in _OF_OWNERS}
    if len(kept) < len(within(metadata, "labels")):
        remarks.note("the labels of Helm and Argo CD", "left off the release, or they may prune it")
    return kept


def _rollout(spec: Json, pod: Json, remarks: Remarks) -> Json:
    strategy = within(spec, "strategy")
    pace = within(strategy, "rollingUpdate") or within(
        within(spec, "rolloutStrategy"), "rollingUpdateConfiguration"
    )
    if strategy.get("type") == "Recreate":
        pace = {"maxSurge": 0, "maxUnavailable": "100%"}
    for key in ("minReadySeconds", "paused"):
        if spec.get(key):
            remarks.note(key, "left out, since spec.canary sets the pace")
    grace = pod.get("terminationGracePeriodSeconds", 0)
    given = {key: pace.get(key) for key in ("maxSurge", "maxUnavailable")} | {
        "progressDeadlineSeconds": spec.get("progressDeadlineSeconds"),
        "drainDeadlineSeconds": max(grace, _DEFAULTS.drain_deadline_seconds),
    }
    return {key: it for key, it in given.items() if it not in (None, _DEFAULTS.to_json()[key])}


def _budget(near: list[Json], left: Json) -> Json | None:
    """A pod under two budgets cannot be evicted."""
    theirs = (it for it in near if it.get("kind") == "PodDisruptionBudget")
    return {"enabled": False} if any(selects(it, left) for it in theirs) else None


def _check_annotations(workload: Json, remarks: Remarks) -> None:
    metadata = within(workload, "metadata")
    notes = (it for it in within(metadata, "annotations") if it != EXCLUSIVE_TOPOLOGY)
    if unkept := [str(it) for it in notes if not _OF_TOOLS.match(str(it))]:
        remarks.note(f"the annotations {', '.join(unkept)}", f"left on {_title(workload)}")


def _check_others(
    near: list[Json], workload: Json, labels: Json, left: Json, remarks: Remarks
) -> None:
    """`left` has those of the `labels` that the release's pods keep."""
    for it in near:
        scaled = within(within(it, "spec"), "scaleTargetRef").get("name")
        is_left = selects(it, labels) and not selects(it, left)
        if scaled and scaled == within(workload, "metadata").get("name"):
            remarks.note(_title(it), "point its scaleTargetRef at the release")
        elif is_left and it.get("kind") not in (*_WORKLOADS, "Service", "ServiceMonitor"):
            matters = it.get("kind") in ("InferencePool", "NetworkPolicy")
            why = f"it will not select the release's pods: select {RELEASE_LABEL} instead"
            (remarks.lose if matters else remarks.note)(_title(it), why)


def _check_ports(policy: Json, old_port: int, remarks: Remarks) -> None:
    """Of a policy that goes on selecting the pods."""
    rules = listed(within(policy, "spec"), "ingress")
    ports = {it.get("port") for rule in rules for it in listed(rule, "ports")}
    advice = "admit clients and the operator with spec.networkPolicy"
    if old_port in ports and HTTP_PORT not in ports:
        why = f"it admits port {old_port}, and the release's pods serve on {HTTP_PORT}: {advice}"
        remarks.lose(_title(policy), why)
    elif ports:
        remarks.note(_title(policy), f"the operator needs port {CONTROL_PORT} too: {advice}")


def _check_shared(taken: list[Json], near: list[Json], remarks: Remarks) -> None:
    """What a release takes over leads to its pods alone, and llm-d's pool has prefill pods too."""
    for other in (it for it in near if it.get("kind") in (*_WORKLOADS, "StatefulSet")):
        labels = within(within(_written_pod(other), "metadata"), "labels")
        for it in (it for it in taken if selects(it, labels)):
            why = f"{_title(it)} selects them too, and will lead only to the release's"
            remarks.lose(f"the pods of {_title(other)}", why)


def _is_a_sets_own(service: Json) -> bool:
    owners = listed(within(service, "metadata"), "ownerReferences")
    return any(it.get("kind") in ("LeaderWorkerSet", "Pod") for it in owners)


def _may_share(ours: object, theirs: object) -> bool:
    return ours is None or theirs is None or ours == theirs


def _title(item: Json) -> str:
    return f"{item.get('kind')} {within(item, 'metadata').get('name')}"


def _release_name(workload: str) -> str:
    if not re.fullmatch("[a-z0-9][a-z0-9.-]*", workload):
        raise CliError(f"metadata.name: {workload!r:.80} is no workload's name; give --name")
    name = workload.replace(".", "-")
    return (name if name[:1].isalpha() else f"model-{name}")[:MAX_RELEASE_NAME].rstrip("-")
