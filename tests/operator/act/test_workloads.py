from unittest import mock

from specrelease_operator.act.workloads import Workloads
from specrelease_operator.cluster import ClusterError
from specrelease_operator.manifests.owned import Manifests
from specrelease_operator.observe.objects import Objects
from tests.links import OURS
from tests.operator.stand_in import Cluster, bundle

RELEASE = {"metadata": {"namespace": "a", "name": "chat", "uid": "1"}, "spec": {}}


async def written(plan, live, refused):
    """The Deployments' sizes, while the API server answers 500 for one kind."""
    sizes = {}

    async def apply(manifest):
        if manifest["kind"] == refused:
            raise ClusterError(500, "failed calling webhook")
        sizes[manifest["metadata"]["name"]] = manifest["spec"].get("replicas")

    manifests = Manifests(RELEASE, plan.state.spec, OURS, None)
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
