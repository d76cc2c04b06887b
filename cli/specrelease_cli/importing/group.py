"""A LeaderWorkerSet whose replicas span nodes: what its workers run, and what else it sets."""

from specrelease_api.engines import DRIVERS
from specrelease_api.names import EXCLUSIVE_TOPOLOGY
from specrelease_api.wire import Json, within
from specrelease_cli.errors import CliError
from specrelease_cli.importing.bundle import Served, read_served
from specrelease_cli.importing.launch import engine_run_by
from specrelease_cli.importing.remarks import Remarks
from specrelease_cli.importing.variables import Variables, referred_to, spelt
from specrelease_operator.manifests.pod_template import PROBES

_OF_ONE_ROLE = ("name", "command", "args", "ports", "containers", *PROBES)
_AS_WE_SET_THEM = {
    "startupPolicy": "LeaderCreated",
    "restartPolicy": "RecreateGroupOnPodRestart",
    "subdomainPolicy": "Shared",
}


def size_of(workload: Json) -> int:
    size = within(within(workload, "spec"), "leaderWorkerTemplate").get("size", 1)
    if not isinstance(size, int) or size < 1:
        raise CliError(f"leaderWorkerTemplate.size: {size!r:.40} is no number of pods")
    return size


def with_leaders_marks(workload: Json, pod: Json) -> Json:
    """The leader, with what the set's controller gives it."""
    if workload["kind"] != "LeaderWorkerSet":
        return pod
    own, metadata = within(workload, "metadata"), within(pod, "metadata")
    labels = {"name": own.get("name"), "worker-index": "0"}
    labels = {f"leaderworkerset.sigs.k8s.io/{key}": it for key, it in labels.items()}
    notes = {key: it for key, it in within(own, "annotations").items() if key == EXCLUSIVE_TOPOLOGY}
    marks = {"labels": labels, "annotations": notes}
    return pod | {"metadata": {key: within(metadata, key) | it for key, it in marks.items()}}


def read_workers(
    workload: Json,
    pods: tuple[Json, Json],
    engine: Json,
    served: Served,
    version: str | None,
    remarks: Remarks,
) -> Json:
    """What the bundle's `runtime` gains. `pods` are the leader and a worker."""
    size, runtime = size_of(workload), served.bundle["runtime"]
    leader, worker = (it["spec"] for it in pods)
    at = leader["containers"].index(engine) if len(worker["containers"]) > 1 else 0
    runs = (it for it in worker["containers"] if engine_run_by(it))
    if (own := next(runs, None) or next(iter(worker["containers"][at:]), None)) is None:
        raise CliError("the workers have no container for the engine")
    _check_settings(workload["spec"], remarks)
    sidecars = [
        {"sidecars": [it for it in pod["containers"] if it not in (own, engine)]}
        for pod in (worker, leader)
    ]
    for theirs, leaders in ((worker, leader), (own, engine), sidecars):
        for key, it in theirs.items():
            if key not in _OF_ONE_ROLE and not _is_within(it, leaders.get(key)):
                remarks.lose(f"the workers' {key}", "a release's workers have their leader's")
    for key, say in (("annotations", remarks.lose), ("labels", remarks.note)):
        leaders, theirs = (within(within(it, "metadata"), key) for it in pods)
        if names := [str(name) for name, it in theirs.items() if leaders.get(name) != it]:
            say(f"the workers' {key} {', '.join(names)}", "a release's workers have their leader's")
    gained: Json = {"topology": runtime.get("topology", {}) | {"nodes": size}}
    if served.joins_itself:
        theirs = read_served(own, runtime["engine"], version, Remarks(), size).bundle
        if _as_run(theirs) != _as_run(served.bundle):
            remarks.lose("the workers' arguments", "a release's workers have their leader's")
        return gained
    words = [
        Variables(own, size).expanded(it) for it in (*own.get("command", ()), *own.get("args", ()))
    ]
    if engine_run_by(own) or own == engine or not own.get("command"):
        flags = ", ".join(it.split()[0] for it in DRIVERS[runtime["engine"]].group)
        raise CliError(
            "a release's workers either join by the engine's own flags "
            f"({flags or 'it has none'}), or have a command of their own that starts no server"
        )
    expand = list(dict.fromkeys([*runtime.get("expand", ()), *referred_to(words)]))
    return gained | {"workerCommand": [spelt(it) for it in words], "expand": expand or None}


def _check_settings(spec: Json, remarks: Remarks) -> None:
    given = spec | spec["leaderWorkerTemplate"] | within(spec, "networkConfig")
    for key, ours in _AS_WE_SET_THEM.items():
        if given.get(key, ours) != ours:
            remarks.note(key, f"it is {ours} now")
    for key in ("subGroupPolicy", "volumeClaimTemplates"):
        if given.get(key):
            remarks.lose(key, "a release's groups have none")


def _is_within(part: object, whole: object) -> bool:
    if isinstance(part, list):
        return all(isinstance(whole, list) and it in whole for it in part)
    return part == whole


def _as_run(bundle: Json) -> Json:
    """A worker answers nobody, so how it is reached does not matter."""
    return bundle | {"runtime": bundle["runtime"] | {"expand": None}}
