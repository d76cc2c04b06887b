from dataclasses import replace
from unittest import mock

from specrelease_operator.act.pod_secret import PodSecret
from specrelease_operator.cluster import ClusterError
from specrelease_operator.manifests.owned import Manifests
from tests.links import OURS
from tests.operator.act.test_workloads import RELEASE
from tests.operator.stand_in import Cluster, bundle


def plans(generation):
    """While all pods run, and while one is about to start."""
    cluster = Cluster()
    cluster.promote(bundle())
    plan = cluster.step()
    seals = {
        name: it.replace(runtime=it.runtime.replace(image_generation=generation))
        for name, it in plan.state.seals.items()
    }
    running = plan.state.world
    first, *rest = running.pods
    starting = replace(running, pods=(replace(first, running=False), *rest))
    states = (replace(plan.state, world=world, seals=seals) for world in (running, starting))
    return [replace(plan, state=state) for state in states]


async def offer(secret, plan):
    return await secret.ensure(plan, Manifests(RELEASE, plan.state.spec, OURS, None))


async def test_the_secret_is_offered_once_for_a_pod_that_is_starting_and_never_at_rest():
    create, (running, starting) = mock.AsyncMock(), plans(2)
    secret = PodSecret(mock.Mock(create=create))
    for plan in (running, *plans(None)):
        await offer(secret, plan)
    assert not create.called
    assert [await offer(secret, starting) for _ in range(2)] == [(), ()]
    create.assert_called_once()
    assert set(create.call_args.args[0]["stringData"].values()) == {
        OURS.pod.certificate,
        OURS.pod.key,
    }


async def test_an_outage_is_waited_out_and_a_refusal_is_reported():
    answers = [TimeoutError(), ClusterError(403, "exceeded quota"), True]
    secret = PodSecret(mock.Mock(create=mock.AsyncMock(side_effect=answers)))
    outage, (refusal,), made = [await offer(secret, plans(2)[1]) for _ in answers]
    assert outage == made == () and "exceeded quota" in refusal
