"""A replica that spans nodes: a leader, which has the agent and serves, and its workers.

The set's controller keeps the leaders in a StatefulSet of the set's name, and each one's workers in
a StatefulSet of the leader's name, which the leader owns. It tells each container its place.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from specrelease_api import pod as contract
from specrelease_api.bundle import Bundle
from specrelease_api.engines import driver_of
from specrelease_api.names import AGENT_CONTAINER, COMPONENT_LABEL, EXCLUSIVE_TOPOLOGY, WORKER
from specrelease_api.release import ReleaseSpec
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, key_of, label
from specrelease_operator.cluster.conditions import condition_of
from specrelease_operator.decide.placement import Bounds
from specrelease_operator.manifests.pod_template import IDENTITY_VOLUME, PROBES
from specrelease_operator.manifests.stock_template import expandable
from specrelease_operator.manifests.workloads.interface import Failure

_SET_LABEL = "leaderworkerset.sigs.k8s.io/name"
_PATIENCE = timedelta(seconds=30)
# When a worker is evicted, the whole group is told to stop at once. Its engine has Python.
_UNTIL_DRAINED = f"""
import contextlib, http.client, os
with contextlib.suppress(OSError):
    host = os.environ["{contract.LEADER_VARIABLE}"]
    leader = http.client.HTTPConnection(host, {contract.KUBELET_PORT}, timeout=5)
    leader.connect()
    leader.sock.settimeout(None)
    leader.request("GET", "{contract.DRAINED_PATH}")
    leader.getresponse()
"""


class LeaderWorkerSets:
    kind = Kind.LeaderWorkerSet
    template_label = "leaderworkerset.sigs.k8s.io/template-revision-hash"

    def suits(self, sealed: Bundle) -> bool:
        return sealed.runtime.topology.nodes is not None

    def spec(
        self, pod: Json, labels: Json, sealed: Bundle, replicas: int, release: ReleaseSpec
    ) -> Json:
        # In whole groups: its webhook refuses percentages that both come to 0.
        size = max(replicas, 1)
        bounds = Bounds.of(release.replace(replicas=size))
        pace = {"maxSurge": bounds.most_pods - size, "maxUnavailable": size - bounds.least_serving}
        return {
            "replicas": replicas,
            "startupPolicy": "LeaderCreated",  # No leader is ready without its workers.
            "rolloutStrategy": {"type": "RollingUpdate", "rollingUpdateConfiguration": pace},
            "leaderWorkerTemplate": {
                "size": sealed.runtime.topology.nodes,
                "restartPolicy": "RecreateGroupOnPodRestart",
                "leaderTemplate": _leader(pod, sealed),
                "workerTemplate": _worker(pod, sealed),
            },
        }

    def annotations(self, pod: Json) -> Json:
        return {
            k: it for k, it in pod["metadata"]["annotations"].items() if k == EXCLUSIVE_TOPOLOGY
        }

    def templates(self, stored: Json) -> list[tuple[Json, int]]:
        group = stored["spec"]["leaderWorkerTemplate"]
        leader = group.get("leaderTemplate", group["workerTemplate"])
        return [(leader, 1), (group["workerTemplate"], group["size"] - 1)]

    def awaited(self, stored: Json, pods: list[Json]) -> list[str]:
        name, spec = key_of(stored)[1], stored["spec"]
        leaders = [it for it in _leaders(stored, pods) if "deletionTimestamp" not in it["metadata"]]
        size = spec["leaderWorkerTemplate"]["size"]
        short = [key_of(it)[1] for it in leaders if len(workers_of(it, pods)) < size - 1]
        return [name] * (len(leaders) < spec["replicas"]) + short

    def failure(self, stored: Json, complaints: Iterable[str]) -> Failure | None:
        name, metadata = key_of(stored)[1], stored["metadata"]
        made = datetime.fromisoformat(metadata["creationTimestamp"])
        if refusal := next((it for it in complaints if it.startswith("FailedCreate:")), None):
            return refusal, incomplete_since(stored) or made
        if not stored.get("status") and datetime.now(UTC) > made + _PATIENCE:
            return f"LeaderWorkerSet {name} has no status: check that its controller runs", made
        return None

    def least_size(self, stored: Json, pods: list[Json], wanted: int) -> int:
        """It takes the last groups, ready or not."""
        ready = sorted(
            int(key_of(it)[1].rpartition("-")[2])
            for it in _leaders(stored, pods)
            if condition_of(it, "Ready").get("status") == "True"
            if "deletionTimestamp" not in it["metadata"]
        )
        kept = [index for index in ready if index < stored["spec"]["replicas"]][:wanted]
        return max([wanted, *(index + 1 for index in kept)])


def set_of(pod: Json) -> str:
    return label(pod, _SET_LABEL)


def workers_of(leader: Json, pods: list[Json]) -> list[Json]:
    name, workers = leader["metadata"]["name"], filter(_is_worker, pods if set_of(leader) else ())
    return [it for it in workers if it["metadata"]["name"].rpartition("-")[0] == name]


def incomplete_since(stored: Json) -> datetime | None:
    """A group that crashes is made anew, so only the set knows how long it has been trying."""
    progress = condition_of(stored, "Progressing")
    is_trying = progress.get("status") == "True"
    return datetime.fromisoformat(progress["lastTransitionTime"]) if is_trying else None


def _is_worker(pod: Json) -> bool:
    return label(pod, COMPONENT_LABEL) == WORKER


def _leaders(stored: Json, pods: list[Json]) -> list[Json]:
    return [it for it in pods if set_of(it) == key_of(stored)[1] and not _is_worker(it)]


def _leader(pod: Json, sealed: Bundle) -> Json:
    engine, *others = pod["spec"]["containers"]
    if sealed.runtime.worker_command is None:
        engine = engine | {"args": engine["args"] + driver_of(sealed).group_arguments(sealed)}
    return pod | {"spec": pod["spec"] | {"containers": [engine, *others]}}


def _worker(pod: Json, sealed: Bundle) -> Json:
    """The leader without its agent, its key and its probes. Its engine answers nobody."""
    spec, metadata = _leader(pod, sealed)["spec"], pod["metadata"]
    engine, *others = spec["containers"]
    engine = {key: it for key, it in engine.items() if key not in PROBES}
    engine["args"] = [*engine["args"], *driver_of(sealed).worker_flags]
    if command := sealed.runtime.worker_command:
        engine |= {"command": expandable(command, sealed), "args": []}
    waiting = {"exec": {"command": ["python3", "-c", _UNTIL_DRAINED]}}
    engine["lifecycle"] = engine["lifecycle"] | {"preStop": waiting}
    *theirs, stage = spec["initContainers"]
    stage = stage | {"volumeMounts": _without_identity(stage["volumeMounts"])}
    notes = {
        k: it for k, it in metadata["annotations"].items() if not k.startswith("prometheus.io/")
    }
    return {
        "metadata": {
            "labels": metadata["labels"] | {COMPONENT_LABEL: WORKER},
            "annotations": notes,
        },
        "spec": spec
        | {
            "initContainers": [*theirs, stage],
            "containers": [engine, *(it for it in others if it["name"] != AGENT_CONTAINER)],
            "volumes": _without_identity(spec["volumes"]),
        },
    }


def _without_identity(named: list[Json]) -> list[Json]:
    return [it for it in named if it["name"] != IDENTITY_VOLUME]
