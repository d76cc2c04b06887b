"""From stored objects and pods' reports to the snapshot that a decision reads."""

import time
from datetime import datetime

from pydantic import ValidationError

from specrelease_api.bundle import revision_name
from specrelease_api.compatibility import SealResult
from specrelease_api.drafter import DRAFTER
from specrelease_api.names import (
    COMPONENT_LABEL,
    REVISION_LABEL,
    RUNTIME_CONTAINER,
    SPECULATIVE_LABEL,
)
from specrelease_api.release import ReleaseSpec
from specrelease_api.status import ReleaseStatus
from specrelease_api.wire import Json
from specrelease_operator.adoption import leads_to_release
from specrelease_operator.cluster import Kind
from specrelease_operator.links import Links
from specrelease_operator.objects import Objects, is_owned, label
from specrelease_operator.route import CANDIDATE_SERVICE
from specrelease_operator.tokens import drafter_key
from specrelease_operator.world import Deployment, Pod, Reading, SealJob, Split, World

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_DETAIL_LIMIT = 300


def control_addresses(objects: Objects) -> dict[str, str]:
    return {
        pod["metadata"]["name"]: pod["status"]["podIP"]
        for pod in objects.pods_of(RUNTIME_CONTAINER) + objects.pods_of(DRAFTER)
        if _is_running(pod) and "podIP" in pod["status"]
    }


def observe(
    objects: Objects, links: Links, readings: dict[str, Reading], refusals: tuple[str, ...]
) -> World:
    release, metadata = objects.release, objects.release["metadata"]
    revision = revision_name(release["spec"]["bundle"])
    selections = {
        label(service, COMPONENT_LABEL): service["spec"].get("selector", {}).get(REVISION_LABEL)
        for service in objects.of(Kind.Service)
    }
    if objects.adopted and leads_to_release(objects.adopted):
        selections["service"] = objects.adopted["spec"]["selector"].get(REVISION_LABEL)
    candidate, percent = selections.get(CANDIDATE_SERVICE), objects.route and objects.route.percent
    job = next((j for j in objects.of(Kind.Job) if label(j, REVISION_LABEL) == revision), None)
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
        deployments=_by_revision(objects.deployments_of(RUNTIME_CONTAINER)),
        pods=tuple(_pod(pod, links) for pod in objects.pods_of(RUNTIME_CONTAINER)),
        drafters=tuple(_pod(pod, links) for pod in objects.pods_of(DRAFTER)),
        drafter_deployments=_by_revision(objects.deployments_of(DRAFTER)),
        drafter_key=drafter_key(links.token),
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
        revision=label(pod, REVISION_LABEL),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        running=_is_running(pod),
        ready=ready,
        stopping="deletionTimestamp" in metadata,
        unready_since=None if ready else datetime.fromisoformat(changed),
        problem=None if ready else _problem(pod),
        report=link.report if link else None,
        dialled_seconds=time.monotonic() - link.made_at if link else 0,
        address=pod["status"].get("podIP", ""),
        speculative=label(pod, SPECULATIVE_LABEL) == "true",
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


def _by_revision(stored: list[Json]) -> dict[str, Deployment]:
    deployments: dict[str, Deployment] = {}
    for deployment in stored:
        revision, own = label(deployment, REVISION_LABEL), _deployment(deployment)
        other = deployments.get(revision, Deployment(0))
        speculates = label(deployment, SPECULATIVE_LABEL) == "true"
        deployments[revision] = Deployment(
            replicas=own.replicas + other.replicas,
            rolling=own.rolling or other.rolling,
            problem=own.problem or other.problem,
            problem_since=own.problem_since or other.problem_since,
            speculating=own.replicas if speculates else other.speculating,
        )
    return deployments


def _deployment(deployment: Json) -> Deployment:
    status, failure = deployment.get("status", {}), _condition(deployment, "ReplicaFailure")
    return Deployment(
        replicas=deployment["spec"]["replicas"],
        rolling=status.get("observedGeneration") != deployment["metadata"]["generation"]
        or status.get("updatedReplicas", 0) != status.get("replicas", 0),
        problem=_explain(failure["reason"], failure.get("message")) if failure else None,
        problem_since=datetime.fromisoformat(failure["lastTransitionTime"]) if failure else None,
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


def _explain(reason: str, detail: str | None) -> str:
    return f"{reason}: {detail.strip()[:_DETAIL_LIMIT]}" if detail else reason
