"""What a cluster would refuse of a release, by a server-side dry run of all that it would make."""

import re
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import product
from typing import Any, NamedTuple

from kubernetes.utils import parse_quantity

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL, RUNTIME_CONTAINER
from specrelease_api.pod import IMAGE_GENERATION
from specrelease_api.release import ReleaseSpec
from specrelease_api.revisions import revision_in
from specrelease_api.status import Revision
from specrelease_api.wire import Json, without_nulls
from specrelease_cli.selectors import selects
from specrelease_operator.cluster import ClusterError, Kind, Namespace, about, key_of, label
from specrelease_operator.credentials import ControlKey
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.manifests.sealing_job import given_bundle
from specrelease_operator.manifests.workloads import WORKLOADS
from specrelease_operator.observe.objects import belongs_to
from specrelease_operator.remedies import with_remedy
from specrelease_operator.settings import ChartValues
from specrelease_operator.traffic import http_route
from specrelease_operator.world import SealRecord

_NO_RIGHT = re.compile(r'User ".*" cannot \w+ resource')
_OPERATOR = "app.kubernetes.io/name=specrelease"
_amount: Any = parse_quantity


class Remark(NamedTuple):
    text: str
    only_warns: bool = False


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
    for item in _objects(manifests, revision_in(release["spec"], ())):
        async for remark in _try(cluster, item, manifests):
            refusals.setdefault(re.sub(r'^[^:]*: |pods "[^"]*"', "", remark.text), remark)
    _, route = await http_route.read(cluster, release)
    if route and (why := route.problem or route.warning):
        remarks.append(Remark(f"HTTPRoute {route.name}: {why}", only_warns=True))
    return remarks + list(refusals.values())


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


async def _try(cluster: Namespace, item: Json, manifests: Manifests) -> AsyncIterator[Remark]:
    kind, name = key_of(item)
    is_sealing = kind == Kind.Job.name
    try:
        # What is there is not made again, and much of it cannot be edited.
        if (live := await cluster.get(Kind[kind], name)) is None:
            await cluster.rehearse(item)
        elif kind == Kind.Service.name and label(live, RELEASE_LABEL) != manifests.name:
            advice = f"label it {RELEASE_LABEL}={manifests.name}"
            yield Remark(
                about(
                    item,
                    f"it exists: {advice}, or set spec.service.name",
                )
            )
        elif kind != Kind.Service.name and not belongs_to(live, manifests.release):
            yield Remark(about(item, "it exists, and belongs to something else"))
    except ClusterError as error:
        yield _refusal(about(item, error), is_sealing=is_sealing)
    templates = WORKLOADS[kind].templates(item) if kind in WORKLOADS else []
    pods = []
    for template, count in [(item["spec"]["template"], 1)] if is_sealing else templates:
        metadata = template["metadata"] | {"generateName": f"{name}-"}
        try:
            pod = await cluster.rehearse(Kind.Pod.manifest(metadata, spec=template["spec"]))
            pods.append((pod, count * item["spec"].get("replicas", 1)))
        except ClusterError as error:
            yield _refusal(f"a pod of {about(item, error)}", is_sealing=is_sealing)
    with suppress(ClusterError):  # These need rights that a dry run does not.
        for remark in await _beside_others(cluster, pods, manifests.spec) if pods else ():
            yield remark


def _refusal(words: str, *, is_sealing: bool) -> Remark:
    if _NO_RIGHT.search(words):
        return Remark(f"not checked, for want of a right: {words}", only_warns=True)
    # A quota that is only in use, perhaps by this very release, may have room later.
    is_busy = re.search(r"exceeded quota.* used: \S*=[1-9]", words)
    return Remark(with_remedy(words, is_sealing=is_sealing), only_warns=bool(is_busy))


async def _beside_others(
    cluster: Namespace, pods: list[tuple[Json, int]], spec: ReleaseSpec
) -> list[Remark]:
    """What the dry run of one pod does not show. Each comes with how many there will be."""
    remarks, needs = [], Counter[str](pods=(total := sum(count for _, count in pods)))
    for pod, count in pods:
        for container, bound in product(pod["spec"]["containers"], ("requests", "limits")):
            for name, amount in container["resources"].get(bound, {}).items():
                needs[f"{bound}.{name}"] += count * _amount(amount)
    for quota in (await cluster.find(Kind.ResourceQuota, "")).items:
        is_scoped = quota["spec"].keys() & {"scopes", "scopeSelector"}
        for name, most in quota["spec"].get("hard", {}).items():
            if (need := Decimal(needs[name] or needs[f"requests.{name}"])) > _amount(most):
                why = f"{total} pods take {need.normalize():f} of {name}, and it allows {most}"
                advice = "raise it, or lower spec.replicas or the resources in spec.template"
                remarks.append(Remark(about(quota, f"{why} ({advice})"), bool(is_scoped)))
    labels = pods[0][0]["metadata"]["labels"]
    if spec.disruption_budget.enabled and labels[COMPONENT_LABEL] == RUNTIME_CONTAINER:
        for budget in (await cluster.find(Kind.PodDisruptionBudget, f"!{RELEASE_LABEL}")).items:
            if selects(budget, labels):
                why = "it selects the pods too, and under more than one PodDisruptionBudget"
                remarks.append(Remark(with_remedy(about(budget, f"{why} none can be evicted"))))
    return remarks
