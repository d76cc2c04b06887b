"""What a cluster would refuse of a release, by a server-side dry run of all that it would make."""

import re
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import NamedTuple

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.drafter import DRAFTER
from specrelease_api.names import (
    COMPONENT_LABEL,
    RELEASE_LABEL,
    RUNTIME_CONTAINER,
    SPECULATIVE_LABEL,
)
from specrelease_api.pod import IMAGE_GENERATION
from specrelease_api.release import ReleaseSpec
from specrelease_api.revisions import revision_in
from specrelease_api.status import Revision
from specrelease_api.wire import Json, without_nulls
from specrelease_cli.quotas import Needs, excesses, needs_of_objects, needs_of_pod
from specrelease_cli.selectors import selects
from specrelease_operator.cluster import ClusterError, Kind, Namespace, about, key_of, label
from specrelease_operator.credentials import ControlKey
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.manifests.sealing_job import given_bundle
from specrelease_operator.manifests.workloads import WORKLOADS
from specrelease_operator.observe.objects import belongs_to
from specrelease_operator.remedies import drafters_template, with_remedy
from specrelease_operator.settings import ChartValues
from specrelease_operator.traffic import http_route, inference_pool, service
from specrelease_operator.world import SealRecord

_NO_RIGHT = re.compile(r'User ".*" cannot \w+ resource')
_OPERATOR = "app.kubernetes.io/name=specrelease"


class Remark(NamedTuple):
    text: str
    only_warns: bool = False


class _Pod(NamedTuple):
    """As the API server would store it, with the workload that makes it."""

    admitted: Json
    workload: Json
    in_a_replica: int


async def dry_run(cluster: Namespace, written: Json) -> list[Remark]:
    """It runs under the user's own rights, and stores nothing."""
    if not await cluster.serves(Kind.SpeculativeRelease):
        return [Remark("the cluster has no SpeculativeRelease: install the chart")]
    written = without_nulls(written)
    try:
        release = await cluster.rehearse(written)
    except ClusterError as error:
        return [Remark(about(written, error))]
    settings, remarks = await _chart_values(cluster)
    credentials = ControlKey(secrets.token_bytes(32)).grant(release, [])
    spec = ReleaseSpec.model_validate(release["spec"])
    manifests = Manifests(release, spec, credentials, settings)
    refusals: dict[str, Remark] = {}
    objects, pods = list(_objects(manifests, revision_in(release["spec"], ()))), list[_Pod]()
    for item in objects:
        async for remark in _try(cluster, item, manifests, pods):
            refusals.setdefault(re.sub(r'^[^:]*: |pods "[^"]*"', "", remark.text), remark)
    _, route = await http_route.read(cluster, release)
    if route and (why := route.problem or route.warning):
        remarks.append(Remark(f"HTTPRoute {route.name}: {why}", only_warns=True))
    remarks += [*refusals.values(), *await _try_pool(cluster, manifests)]
    with suppress(ClusterError):  # These two need rights that a dry run does not.
        remarks += await _under_quotas(cluster, objects, pods)
    with suppress(ClusterError):
        remarks += await _under_budgets(cluster, pods) if spec.disruption_budget.enabled else ()
    return remarks


async def _chart_values(cluster: Namespace) -> tuple[ChartValues, list[Remark]]:
    """A policy may look at images, so they are those of the operator that runs."""
    env: Json = {}
    with suppress(ClusterError):
        for it in (await cluster.beside(Namespace.EVERY).find(Kind.Deployment, _OPERATOR)).items:
            given = it["spec"]["template"]["spec"]["containers"][0].get("env", ())
            env |= {one["name"].removeprefix("SPECRELEASE_"): one.get("value") for one in given}
    settings = ChartValues(
        "specrelease",
        "specrelease-system",
        env.get("RUNTIME_IMAGE") or "specrelease-runtime",
        agent_image=env.get("AGENT_IMAGE") or "",
        assigns_users=await cluster.assigns_users(),
    )
    unseen = "you can see no operator, so its default images are not checked"
    return settings, [] if env else [Remark(unseen, only_warns=True)]


def _objects(manifests: Manifests, revision: Revision) -> Iterator[Json]:
    """The bundle stands in for its seal, from which it differs only in its pins."""
    spec, name = manifests.spec, revision.name
    yield (job := manifests.seal_job(name))
    given = given_bundle(job)
    sealed: Bundle = given.replace(runtime=given.runtime.replace(image_generation=IMAGE_GENERATION))
    record = SealRecord(standing=revision.replace(release_id=release_id(sealed)))
    for kind in (Kind.ConfigMap, Kind.ControllerRevision):
        yield manifests.seal_copy(kind, sealed, manifests.release["spec"]["bundle"], record)
    yield from (manifests.pod_secret(), manifests.service(name), *manifests.guards([sealed]))
    if spec.service.http_route:
        yield manifests.candidate_service(name)
    yield manifests.deployment(name, sealed, spec.replicas)
    if sealed.runtime.is_stock and sealed.speculates:
        yield manifests.deployment(name, sealed, 1, speculative=True)
    if sealed.drafts_remotely:
        yield manifests.drafter(name, sealed, spec.drafter.replicas if spec.drafter else 1)
        yield from manifests.drafter_policy()


async def _try(
    cluster: Namespace, item: Json, manifests: Manifests, pods: list[_Pod]
) -> AsyncIterator[Remark]:
    """Adds to `pods` those that would be admitted."""
    kind, name = key_of(item)
    is_sealing, is_drafter = kind == Kind.Job.name, label(item, COMPONENT_LABEL) == DRAFTER
    field = drafters_template(manifests.spec) if is_drafter else "spec.template"
    try:
        # What is there is not made again, and much of it cannot be edited.
        if (live := await cluster.get(Kind[kind], name)) is None:
            await cluster.rehearse(item)
        elif kind == Kind.Service.name and label(live, RELEASE_LABEL) != manifests.name:
            advice = f"label it {RELEASE_LABEL}={manifests.name}"
            yield Remark(about(item, f"it exists: {advice}, or set spec.service.name"))
        elif kind == Kind.Service.name and not belongs_to(live, manifests.release):
            if service.redirected(live, item) is None:
                yield Remark(about(item, service.lacks_port(manifests.spec.service.port)))
        elif not belongs_to(live, manifests.release):
            yield Remark(about(item, "it exists, and belongs to something else"))
    except ClusterError as error:
        yield _refusal(about(item, error), is_sealing=is_sealing, template=field)
    templates = WORKLOADS[kind].templates(item) if kind in WORKLOADS else []
    for template, count in [(item["spec"]["template"], 1)] if is_sealing else templates:
        metadata = template["metadata"] | {"generateName": f"{name}-"}
        try:
            pod = await cluster.rehearse(Kind.Pod.manifest(metadata, spec=template["spec"]))
            pods.append(_Pod(pod, item, count))
        except ClusterError as error:
            yield _refusal(f"a pod of {about(item, error)}", is_sealing=is_sealing, template=field)


async def _try_pool(cluster: Namespace, manifests: Manifests) -> list[Remark]:
    """One that is missing only warns, as a route does: it may come in the same apply."""
    if not (name := manifests.spec.service.inference_pool):
        return []
    named = Kind.InferencePool.manifest({"name": name})
    try:
        if not await cluster.serves(Kind.InferencePool):
            why = f"the cluster has no {Kind.InferencePool.api_version}"
            return [
                Remark(about(named, f"{why} (install it, or unset spec.service.inferencePool)"))
            ]
        if (pool := await cluster.get(Kind.InferencePool, name)) is None:
            why = f"{inference_pool.MISSING} (check spec.service.inferencePool)"
            return [Remark(about(named, why), only_warns=True)]
        led = inference_pool.redirected(pool, manifests.service(None)["spec"]["selector"])
        await cluster.rehearse(named | {"spec": led["spec"]})
    except ClusterError as error:
        return [_refusal(about(named, error))]
    return []


def _refusal(words: str, *, is_sealing: bool = False, template: str = "spec.template") -> Remark:
    if _NO_RIGHT.search(words):
        return Remark(f"not checked, for want of a right: {words}", only_warns=True)
    # A quota that is only in use, perhaps by this very release, may have room later.
    is_busy = re.search(r"exceeded quota.* used: \S*=[1-9]", words)
    advised = with_remedy(words, is_sealing=is_sealing, template=template)
    return Remark(advised, only_warns=bool(is_busy))


async def _under_quotas(cluster: Namespace, objects: list[Json], pods: list[_Pod]) -> list[Remark]:
    """The sealing pod has ended before any other starts, and its own dry run has met the quota."""
    standing, canary = needs_of_objects(objects), Needs()
    for pod, workload, count in pods:
        # Pods that always speculate take the place of as many others.
        if workload["kind"] in WORKLOADS and label(workload, SPECULATIVE_LABEL) != "true":
            standing += needs_of_pod(pod, count * workload["spec"]["replicas"])
            canary += needs_of_pod(pod, count)
    remarks = []
    for quota in (await cluster.find(Kind.ResourceQuota, "")).items:
        is_scoped = bool(quota["spec"].keys() & {"scopes", "scopeSelector"})
        for words, only_in_canary in excesses(quota, standing, canary):
            remarks.append(Remark(about(quota, words), is_scoped or only_in_canary))
    return remarks


async def _under_budgets(cluster: Namespace, pods: list[_Pod]) -> list[Remark]:
    serving = (
        it.admitted for it in pods if label(it.workload, COMPONENT_LABEL) == RUNTIME_CONTAINER
    )
    labels = [pod["metadata"]["labels"] for pod in serving]
    why = "it selects the pods too, and under more than one PodDisruptionBudget none can be evicted"
    return [
        Remark(with_remedy(about(budget, why)))
        for budget in (await cluster.find(Kind.PodDisruptionBudget, f"!{RELEASE_LABEL}")).items
        if any(selects(budget, it) for it in labels)
    ]
