from dataclasses import replace

import pytest

from specrelease_api.ladder import Cause, Rung, Trigger
from specrelease_api.status import Latch, Phase
from tests.operator.stand_in import Cluster, bundle

UNSCHEDULABLE = "Unschedulable: 0/1 nodes are available: 1 Insufficient nvidia.com/gpu."
OVER_QUOTA = 'FailedCreate: pods "chat-1" is forbidden: exceeded quota: gpus, requested: ...'


class Full(Cluster):
    """Pods past its GPUs stay pending."""

    gpus = 4

    def step(self):
        before = dict(self.pods)
        plan = super().step()
        started = [it for it in before.values() if not it.running and it.name in self.pods]
        free = self.gpus - sum(it.running and it.name in self.pods for it in before.values())
        for pod in started[max(free, 0) :]:
            stopping = self.pods[pod.name].stopping
            self.pods[pod.name] = replace(pod, problem=UNSCHEDULABLE, stopping=stopping)
        return plan


class Quota(Cluster):
    """Pods past its GPUs are never made."""

    gpus = 4

    def step(self):
        before = set(self.pods)
        plan = super().step()
        for name in [name for name in self.pods if name not in before]:
            if len(self.pods) > self.gpus:
                del self.pods[name]
        return plan

    def world(self):
        world = super().world()
        deployments = {
            name: replace(it, problem=OVER_QUOTA, problem_since=Cluster.now)
            if len(self.pods_of(name)) < it.replicas and len(self.pods) >= self.gpus
            else it
            for name, it in world.deployments.items()
        }
        return replace(world, deployments=deployments)


def least_serving(plans):
    return min(
        sum(
            pod.serves and plan.desired.placement.selected in (None, pod.revision)
            for pod in plan.state.world.pods
        )
        for plan in plans
    )


@pytest.mark.parametrize("kind", [Full, Quota])
def test_on_a_full_cluster_a_rollout_and_its_rollback_stay_within_max_unavailable(kind):
    cluster = kind()
    first = cluster.promote(bundle(1), replicas=4)
    since = len(cluster.plans)
    second = cluster.promote(bundle(2))
    assert (cluster.settle().phase, cluster.replicas[second]) == (Phase.PROMOTED, 4)
    cluster.annotate(rollback="true")
    assert (cluster.settle().phase, cluster.replicas[first]) == (Phase.ROLLED_BACK, 4)
    assert least_serving(cluster.plans[since:]) == 3


@pytest.mark.parametrize("kind", [Full, Quota])
def test_where_no_pod_may_make_way_status_names_the_setting(kind):
    cluster = kind()
    first = cluster.promote(bundle(1), replicas=4, rollout={"maxUnavailable": 0})
    assert "spec.rollout.maxUnavailable" in cluster.apply(bundle(2)).message
    assert cluster.replicas[first] == 4


@pytest.mark.parametrize("kind", [Full, Quota])
def test_a_want_of_room_stalls_only_at_the_deadline(kind):
    cluster = kind()
    cluster.promote(bundle(1), replicas=4, rollout={"maxUnavailable": 0})
    cluster.apply(bundle(2))
    assert cluster.condition("Stalled").status == "False"
    cluster.wait(600)
    assert cluster.condition("Stalled").status == "True"


def test_scaling_in_mid_canary_keeps_the_attempt_and_the_shares(canary):
    attempt = canary.measure(5, gain=0.5).attempt
    status = canary.apply(replicas=8)
    assert (status.attempt, status.progress.stages[-1].pairs) == (attempt, 5)
    assert (status.replicas, sorted(canary.replicas.values())) == (8, [4, 4])
    assert canary.apply(replicas=0).replicas == 0
    assert canary.apply(replicas=2).attempt == attempt


def warm(cluster):
    first = cluster.promote(bundle(1), replicas=2, rollout={"keepPriorSeconds": 100})
    cluster.apply(bundle(2), canary={"stages": [{"name": "full", "exposure": 10}]})
    cluster.measure(10, gain=0.5)
    return first


def test_a_warm_prior_release_takes_no_traffic_and_then_goes(cluster):
    first = warm(cluster)
    assert (cluster.replicas, cluster.selected) == (
        {first: 2, cluster.revision: 2},
        cluster.revision,
    )
    assert (cluster.status.replicas, first in cluster.status.selector) == (2, False)
    assert (cluster.condition("Promoted").status, cluster.condition("Reconciling").status) == (
        "True",
        "False",
    )
    assert not cluster.plan.summary.is_settled
    cluster.wait(100)
    assert (cluster.replicas[first], cluster.plan.summary.is_settled) == (0, True)


def test_a_rollback_goes_to_the_warm_pods_themselves(cluster):
    first = warm(cluster)
    pods = {pod.name for pod in cluster.pods_of(first)}
    assert cluster.annotate(rollback="true").phase is Phase.ROLLED_BACK
    assert (set(cluster.pods), cluster.selected) == (pods, first)


def test_warm_pods_give_way_to_the_next_candidate(cluster):
    first = warm(cluster)
    assert cluster.apply(bundle(3)).phase is Phase.CANARY
    shared = [plan for plan in cluster.plans[-16:] if plan.desired.placement.selected is None]
    assert shared and not any(plan.state.world.serving(first) for plan in shared)


@pytest.mark.parametrize("kind", [Full, Quota])
def test_warm_pods_give_way_on_a_full_cluster(kind):
    cluster = kind()
    cluster.gpus = 3
    first = warm(cluster)
    cluster.settle()
    assert cluster.replicas == {first: 1, cluster.revision: 2}


def test_latches_of_revisions_long_gone_are_bounded(serving):
    cause = Cause(trigger=Trigger.MANUAL, reason_code="ManualRollback", message="")
    held = serving.annotate(rollback="target-only").latches
    later = tuple(
        Latch(release_id=str(it), revision="", rung=Rung.UNLOADED, cause=cause, time=serving.now)
        for it in range(150)
    )
    serving.status = serving.status.replace(latches=held + later)
    assert serving.settle().latches == held + later[50:]
