"""Reads a release and what it owns from the API server, never from a cache."""

import asyncio
import time
from dataclasses import dataclass
from datetime import datetime

from pydantic import ValidationError

from specrelease_api.bundle import Bundle, revision_name
from specrelease_api.compatibility import SealResult
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL, REVISION_LABEL, RUNTIME_CONTAINER
from specrelease_api.receipts import Receipt
from specrelease_api.release import ReleaseSpec
from specrelease_api.status import ReleaseStatus
from specrelease_api.wire import Json
from specrelease_operator.cluster import ApiError, Kind, Namespace
from specrelease_operator.links import Links
from specrelease_operator.receipts import kept_receipts, offered_evidence
from specrelease_operator.route import CANDIDATE_SERVICE, Backends
from specrelease_operator.world import Pod, Reading, Route, SealJob, Split, Workload, World

OWNED_KINDS = (Kind.ConfigMap, Kind.ControllerRevision, Kind.Deployment, Kind.Job, Kind.Service)
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_DETAIL_LIMIT = 300


@dataclass(frozen=True)
class Objects:
    """A release as it is stored, with what it owns and the pods that carry its label."""

    release: Json
    owned: list[Json]
    pods: list[Json]
    evidence: dict[str, Receipt | None]
    http_route: Json | None = None
    route: Route | None = None

    def of(self, kind: Kind) -> list[Json]:
        return [item for item in self.owned if item["kind"] == kind.name]

    def seals(self) -> dict[str, Bundle]:
        return {
            _label(item, REVISION_LABEL): Bundle.model_validate(item["data"]["sealed"])
            for item in self.of(Kind.ControllerRevision)
        }

    def receipts(self) -> tuple[tuple[str, Receipt], ...]:
        return kept_receipts(self.release["metadata"]["name"], self.of(Kind.ConfigMap))

    def runtime_pods(self) -> list[Json]:
        return [pod for pod in self.pods if _label(pod, COMPONENT_LABEL) == RUNTIME_CONTAINER]


async def read_objects(namespace: Namespace, name: str) -> Objects | None:
    """None once the release is gone or going: the garbage collector then drains its pods."""
    async with asyncio.TaskGroup() as group:
        reading = group.create_task(namespace.get(Kind.SpeculativeRelease, name))
        listings = [
            group.create_task(namespace.find(kind, f"{RELEASE_LABEL}={name}"))
            for kind in (Kind.Pod, *OWNED_KINDS)
        ]
    release = reading.result()
    if release is None or "deletionTimestamp" in release["metadata"]:
        return None
    pods, *others = (listing.result() for listing in listings)
    evidence = offered_evidence(others[OWNED_KINDS.index(Kind.ConfigMap)])
    owned = [item for items in others for item in items if is_owned(item, release)]
    return Objects(release, owned, pods, evidence, *await _read_route(namespace, release))


async def _read_route(namespace: Namespace, release: Json) -> tuple[Json | None, Route | None]:
    """The route in status comes first: one that `spec` has left is handed back before another."""
    remembered = release.get("status", {}).get("route", {}).get("name")
    if not (name := remembered or release["spec"].get("service", {}).get("httpRoute")):
        return None, None
    try:
        stored = await namespace.get(Kind.HTTPRoute, name)
    except ApiError as error:  # No trouble with a route may keep a rollback from the pods.
        problem = _explain("it cannot be read", str(error))
        return None, Route(name, problem, has_candidate=bool(remembered))
    if stored is None:
        return None, Route(name, "it does not exist in this namespace")
    return stored, Backends.of(release).read(stored)


def is_owned(item: Json, owner: Json) -> bool:
    references = item["metadata"].get("ownerReferences", [])
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def control_addresses(objects: Objects) -> dict[str, str]:
    return {
        pod["metadata"]["name"]: pod["status"]["podIP"]
        for pod in objects.runtime_pods()
        if _is_running(pod) and "podIP" in pod["status"]
    }


def observe(
    objects: Objects, links: Links, readings: dict[str, Reading], refusals: tuple[str, ...]
) -> World:
    release, metadata = objects.release, objects.release["metadata"]
    revision = revision_name(release["spec"]["bundle"])
    selections = {
        _label(service, COMPONENT_LABEL): service["spec"].get("selector", {}).get(REVISION_LABEL)
        for service in objects.of(Kind.Service)
    }
    candidate, percent = selections.get(CANDIDATE_SERVICE), objects.route and objects.route.percent
    job = next((j for j in objects.of(Kind.Job) if _label(j, REVISION_LABEL) == revision), None)
    return World(
        name=metadata["name"],
        namespace=metadata["namespace"],
        generation=metadata["generation"],
        annotations=metadata.get("annotations", {}),
        spec=ReleaseSpec.model_validate(release["spec"]),
        status=ReleaseStatus.model_validate(release.get("status", {})),
        revision=revision,
        seals=objects.seals(),
        seal_job=_seal_job(job, objects.pods) if job else None,
        receipts=objects.receipts(),
        evidence=objects.evidence,
        workloads={_label(d, REVISION_LABEL): _workload(d) for d in objects.of(Kind.Deployment)},
        pods=tuple(
            _pod(pod, links)
            for pod in objects.runtime_pods()
            if pod["status"].get("phase") not in ("Failed", "Succeeded")
        ),
        has_service="service" in selections,
        selected=selections.get("service"),
        route=objects.route,
        split=Split(candidate, percent) if candidate and percent else None,
        readings=dict(readings),
        pairs=links.pairs(),
        refusals=refusals,
    )


def _pod(pod: Json, links: Links) -> Pod:
    metadata = pod["metadata"]
    link = links.by_pod.get(metadata["name"])
    readiness = _condition(pod, "Ready")
    ready = readiness.get("status") == "True"
    changed = readiness.get("lastTransitionTime") or metadata["creationTimestamp"]
    return Pod(
        name=metadata["name"],
        revision=_label(pod, REVISION_LABEL),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        running=_is_running(pod),
        ready=ready,
        stopping="deletionTimestamp" in metadata,
        unready_since=None if ready else datetime.fromisoformat(changed),
        problem=None if ready else _problem(pod),
        report=link.report if link else None,
        dialled_seconds=time.monotonic() - link.made_at if link else 0,
    )


def _problem(pod: Json) -> str | None:
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return _explain(scheduled.get("reason", "Unschedulable"), scheduled.get("message"))
    status = pod["status"]
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason", _ORDINARY_WAITS[0]) not in _ORDINARY_WAITS:
            last_words = container.get("lastState", {}).get("terminated", {}).get("message")
            return _explain(waiting["reason"], last_words or waiting.get("message"))
    return None


def _workload(deployment: Json) -> Workload:
    status, failure = deployment.get("status", {}), _condition(deployment, "ReplicaFailure")
    return Workload(
        replicas=deployment["spec"]["replicas"],
        rolling=status.get("observedGeneration") != deployment["metadata"]["generation"]
        or status.get("updatedReplicas", 0) != status.get("replicas", 0),
        problem=_explain(failure["reason"], failure.get("message")) if failure else None,
    )


def _seal_job(job: Json, pods: list[Json]) -> SealJob:
    pod = next((pod for pod in pods if is_owned(pod, job)), None)
    ended = _runtime_state(pod).get("terminated") if pod else None
    if ended is not None:
        return SealJob(result=_seal_result(ended), finished_at=_finished_at(job, ended))
    if over := _condition(job, "Failed") or _condition(job, "Complete"):
        why = _explain("the sealing Job ended with no answer", over.get("message"))
        ended_at = datetime.fromisoformat(over["lastTransitionTime"])
        return SealJob(result=SealResult(unavailable=why), finished_at=ended_at)
    if pod is not None and pod["status"].get("phase") != "Pending":
        return SealJob()
    waiting_since = datetime.fromisoformat(job["metadata"]["creationTimestamp"])
    return SealJob(waiting_since=waiting_since, problem=_problem(pod) if pod else None)


def _finished_at(job: Json, ended: Json) -> datetime:
    return datetime.fromisoformat(ended.get("finishedAt") or job["metadata"]["creationTimestamp"])


def _seal_result(ended: Json) -> SealResult:
    message = ended.get("message", "")
    try:
        result = SealResult.model_validate_json(message)
    except ValidationError:
        result = SealResult()
    if result != SealResult():
        return result
    last_line = message.strip().rpartition("\n")[2]
    why = f"the sealing Job exited with {ended.get('exitCode')} ({ended.get('reason')})"
    return SealResult(unavailable=_explain(why, last_line))


def _is_running(pod: Json) -> bool:
    return "running" in _runtime_state(pod)


def _runtime_state(pod: Json) -> Json:
    containers = pod["status"].get("containerStatuses", [])
    return next((c.get("state", {}) for c in containers if c["name"] == RUNTIME_CONTAINER), {})


def _condition(item: Json, type_: str) -> Json:
    conditions = item.get("status", {}).get("conditions") or []
    return next((condition for condition in conditions if condition["type"] == type_), {})


def _label(item: Json, key: str) -> str:
    return str(item["metadata"].get("labels", {}).get(key, ""))


def _explain(reason: str, detail: str | None) -> str:
    return f"{reason}: {detail.strip()[:_DETAIL_LIMIT]}" if detail else reason
