"""From stored objects and pods' reports to the snapshot that a decision reads."""

import time
from datetime import datetime

from specrelease_api.drafter import DRAFTER
from specrelease_api.names import (
    COMPONENT_LABEL,
    RESTARTED_AT,
    REVISION_LABEL,
    RUNTIME_CONTAINER,
    SPECULATIVE_LABEL,
)
from specrelease_api.release import ReleaseSpec
from specrelease_api.revisions import revision_in
from specrelease_api.status import Latch, ReleaseStatus
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, key_of, label
from specrelease_operator.cluster.conditions import (
    condition_of,
    is_running,
    listens_since,
    loading_seconds,
    problem_of,
)
from specrelease_operator.credentials import Credentials, takes_a_token
from specrelease_operator.links import Links, Peer
from specrelease_operator.manifests.owned import CANDIDATE_SERVICE
from specrelease_operator.manifests.sealing_job import read_job
from specrelease_operator.manifests.workloads import WORKLOADS
from specrelease_operator.manifests.workloads import leader_worker_set as groups
from specrelease_operator.observe.objects import Objects
from specrelease_operator.stop import rollback_follows_edit
from specrelease_operator.traffic.service import leads_to_release
from specrelease_operator.world import Deployment, Pod, QueryResult, Split, World, known_revisions


def control_peers(objects: Objects) -> dict[str, Peer]:
    return {
        pod["metadata"]["name"]: Peer(
            pod["status"]["podIP"],
            revision=None if component == DRAFTER else label(pod, REVISION_LABEL),
            is_first_generation=takes_a_token(pod.get("spec", {})),
        )
        for component in (RUNTIME_CONTAINER, DRAFTER)
        for pod in objects.pods_of(component)
        if is_running(pod) and "podIP" in pod["status"]
    }


def observe(
    objects: Objects,
    links: Links,
    readings: dict[str, QueryResult],
    refusals: tuple[str, ...],
    operator: str | None = None,
) -> World:
    release, metadata = objects.release, objects.release["metadata"]
    spec = ReleaseSpec.model_validate(release["spec"])
    status = ReleaseStatus.model_validate(release.get("status", {}))
    records = {name: it.record for name, it in objects.revisions.items() if it.record}
    pods = tuple(_pod(pod, objects, links) for pod in objects.pods_of(RUNTIME_CONTAINER))
    known = known_revisions(status, records, objects.seals())
    in_spec = revision_in(release["spec"], known)
    revision = in_spec.name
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
        uid=metadata.get("uid"),
        operator=operator,
        rollback_follows_edit=rollback_follows_edit(release),
        spec=spec,
        status=status,
        in_spec=in_spec,
        latches=tuple(Latch.model_validate(item.get("spec")) for item in objects.latches),
        records=records,
        seals=objects.seals(),
        seal_job=read_job(job, objects.pods, objects.complaints) if job else None,
        receipts=objects.receipts(),
        evidence=objects.evidence,
        deployments=_by_revision(objects, RUNTIME_CONTAINER, links.credentials),
        pods=pods,
        drafters=tuple(_pod(pod, objects, links) for pod in objects.pods_of(DRAFTER)),
        drafter_deployments=_by_revision(objects, DRAFTER, links.credentials),
        has_service="service" in selections,
        selected=selections.get("service"),
        route=objects.route,
        split=Split(candidate, percent) if candidate and percent else None,
        readings=dict(readings),
        pairs=links.pairs(),
        refusals=refusals,
    )


def _pod(pod: Json, objects: Objects, links: Links) -> Pod:
    metadata = pod["metadata"]
    link = links.by_pod.get(metadata["name"])
    failure = link.failure if link else None
    readiness = condition_of(pod, "Ready")
    ready = readiness.get("status") == "True"
    changed = readiness.get("lastTransitionTime") or metadata["creationTimestamp"]
    return Pod(
        name=metadata["name"],
        revision=label(pod, REVISION_LABEL),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        running=is_running(pod),
        ready=ready,
        stopping="deletionTimestamp" in metadata,
        unready_since=None
        if ready
        else _unready_since(pod, datetime.fromisoformat(changed), objects),
        problem=None if ready else _problem(pod, objects),
        loading_seconds=0 if ready else loading_seconds(pod),
        listens_since=listens_since(pod) if failure else None,
        unreachable=failure[0] if failure else None,
        unreachable_seconds=time.monotonic() - failure[1] if failure else 0,
        report=link.report if link else None,
        dialled_seconds=time.monotonic() - link.made_at if link else 0,
        address=pod["status"].get("podIP", ""),
        speculative=label(pod, SPECULATIVE_LABEL) == "true",
        restart_mark=metadata.get("annotations", {}).get(RESTARTED_AT),
    )


def _problem(pod: Json, objects: Objects) -> str | None:
    """Its own, or that of a worker in its group."""
    for it in (pod, *groups.workers_of(pod, objects.pods)):
        name = it["metadata"]["name"]
        said = objects.complaints.get(name, "")
        # A leader shares its name with the StatefulSet of its workers.
        if problem := problem_of(it) or (None if said.startswith("FailedCreate:") else said):
            return problem if it is pod else f"{problem}, in its worker {name}"
    return None


def _unready_since(pod: Json, changed: datetime, objects: Objects) -> datetime:
    sets = (it for it in objects.of(Kind.LeaderWorkerSet) if key_of(it)[1] == groups.set_of(pod))
    return min([changed, *filter(None, map(groups.incomplete_since, sets))])


def _by_revision(
    objects: Objects, component: str, credentials: Credentials
) -> dict[str, Deployment]:
    deployments: dict[str, Deployment] = {}
    for deployment in objects.workloads_of(component):
        revision, own = label(deployment, REVISION_LABEL), _deployment(deployment, objects)
        other = deployments.get(revision, Deployment(0))
        speculates = label(deployment, SPECULATIVE_LABEL) == "true"
        (template, _), *_ = WORKLOADS[deployment["kind"]].templates(deployment)
        is_ours = credentials.can_direct(template["spec"])
        deployments[revision] = Deployment(
            replicas=own.replicas + other.replicas,
            rolling=own.rolling or other.rolling,
            problem=own.problem or other.problem,
            problem_since=own.problem_since or other.problem_since,
            speculating=own.replicas if speculates else other.speculating,
            has_other_key=other.has_other_key or not is_ours,
        )
    return deployments


def _deployment(deployment: Json, objects: Objects) -> Deployment:
    status = deployment.get("status", {})
    workload = WORKLOADS[deployment["kind"]]
    awaited = workload.awaited(deployment, objects.pods)
    failure = workload.failure(deployment, (objects.complaints.get(it, "") for it in awaited))
    generation = deployment["metadata"]["generation"]
    return Deployment(
        replicas=deployment["spec"]["replicas"],
        rolling=not status
        or status.get("observedGeneration", generation) != generation
        or status.get("updatedReplicas", 0) != status.get("replicas", 0),
        problem=failure[0] if failure else None,
        problem_since=failure[1] if failure else None,
    )
