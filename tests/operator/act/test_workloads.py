from unittest import mock

from specrelease_operator.act.workloads import Workloads
from specrelease_operator.cluster import ClusterError, Kind
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.observe.objects import Objects
from tests.links import CHART, OURS
from tests.operator.stand_in import Cluster, bundle

RELEASE = {"metadata": {"namespace": "a", "name": "chat", "uid": "1"}, "spec": {}}


async def written(plan, live, refused):
    """The Deployments' sizes, while the API server answers 500 for one kind."""
    sizes = {}

    async def apply(manifest):
        if manifest["kind"] == refused:
            raise ClusterError(500, "failed calling webhook")
        sizes[manifest["metadata"]["name"]] = manifest["spec"].get("replicas")

    manifests = Manifests(RELEASE, plan.state.spec, OURS, CHART)
    owned = [
        manifests.deployment(name, plan.state.seals[name], count) for name, count in live.items()
    ]
    for item in owned:
        item["metadata"]["resourceVersion"] = "1"
    namespace = mock.Mock(apply=apply, get=mock.AsyncMock(return_value=None))
    refusals = await Workloads(
        plan, Objects(RELEASE, owned, [], {}), manifests, namespace
    ).converge()
    assert len(refusals) == 1 and "failed calling webhook" in refusals[0]
    return sizes


async def test_a_refused_write_blocks_no_other_but_no_pod_goes_before_its_traffic_has_moved():
    cluster = Cluster()
    cluster.promote(bundle(1))
    cluster.apply(bundle(2))
    cluster.annotations["specrelease.io/rollback"] = "target-only"
    live, plan, candidate = cluster.replicas, cluster.step(), f"chat-{cluster.revision}"
    assert (await written(plan, live, "PodDisruptionBudget"))[candidate] == 0
    assert (await written(plan, live, "Service"))[candidate] == 1


POOL = {
    "kind": "InferencePool",
    "metadata": {"name": "pool"},
    "spec": {
        "selector": {"matchLabels": {"app": "old"}},
        "targetPorts": [{"number": 8080}],
        "endpointPickerRef": {"name": "picker", "port": {"number": 9002}},
    },
}


async def with_pool(plan, live, pool, error=None):
    """The pool afterwards, the Deployments' sizes and the refusals."""
    spec = plan.state.spec
    manifests = Manifests(RELEASE, spec, OURS, CHART)
    owned = [manifests.deployment(it, plan.state.seals[it], count) for it, count in live.items()]
    for item in owned:
        item["metadata"]["resourceVersion"] = "1"
    namespace = mock.AsyncMock()
    namespace.get.side_effect = lambda kind, _: pool if kind is Kind.InferencePool else None
    namespace.replace.side_effect = error
    objects = Objects(RELEASE, owned, [], {})
    refusals = await Workloads(plan, objects, manifests, namespace).converge()
    applied = [*owned, *(call.args[0] for call in namespace.apply.call_args_list)]
    sizes = {it["metadata"]["name"]: it["spec"].get("replicas") for it in applied}
    replaced = namespace.replace.call_args
    return replaced.args[0] if replaced else pool, sizes, refusals


async def test_a_pool_moves_once_the_pods_can_take_it_and_then_follows_the_service():
    cluster, named = Cluster(), {"service": {"inferencePool": "pool"}}
    cluster.promote(bundle(1), **named)
    first = cluster.revision
    starting = next(it for it in cluster.plans if it.desired.placement.replicas)
    assert (await with_pool(starting, {}, POOL))[0] == POOL
    pool, _, refusals = await with_pool(cluster.step(), {}, POOL)
    labels = pool["spec"]["selector"]["matchLabels"]
    assert labels["specrelease.io/revision"] == first and "app" not in labels and not refusals
    assert pool["spec"]["targetPorts"] == [{"number": 8000}]
    assert pool["spec"]["endpointPickerRef"] == POOL["spec"]["endpointPickerRef"]

    cluster.apply(bundle(2), **named)
    pool, _, _ = await with_pool(cluster.step(), {}, pool)
    assert "specrelease.io/revision" not in pool["spec"]["selector"]["matchLabels"]

    cluster.annotations["specrelease.io/rollback"] = "target-only"
    live, plan, candidate = cluster.replicas, cluster.step(), f"chat-{cluster.revision}"
    back, sizes, _ = await with_pool(plan, live, pool)
    assert back["spec"]["selector"]["matchLabels"] == labels and sizes[candidate] == 0
    _, sizes, (refusal,) = await with_pool(plan, live, pool, ClusterError(403, "forbidden"))
    assert sizes[candidate] == 1 and "forbidden" in refusal
    _, sizes, (refusal,) = await with_pool(plan, live, None)
    assert sizes[candidate] == 0 and "does not exist" in refusal
