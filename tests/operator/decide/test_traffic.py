from dataclasses import replace

import pytest

from specrelease_api.status import Phase
from specrelease_operator.world import Route, Split
from tests.operator.stand_in import Cluster, bundle


class Routed(Cluster):
    route = Route("public", has_candidate=True)

    def world(self):
        split = self.plan.desired.placement.split if self.plans else None
        route = replace(self.route, percent=split.percent if split else 0)
        return replace(super().world(), route=route, split=split)


def start(replicas, broken=False, **stage):
    cluster = Routed()
    cluster.promote(bundle(1), replicas=replicas, service={"httpRoute": "public"})
    cluster.first = cluster.revision
    cluster.spec["bundle"] = bundle(2)
    cluster.broken_revisions |= {cluster.revision} if broken else set()
    cluster.apply(canary={"stages": [{"name": "full", "exposure": 5} | stage]})
    return cluster


@pytest.mark.parametrize(
    ("replicas", "stage", "percent", "pods"),
    [(2, {"weight": 3}, 3, (2, 1)), (8, {"weight": 30}, 30, (6, 3)), (20, {}, 10, (18, 2))],
)
def test_the_weight_is_exact_and_the_candidate_has_pods_for_it(replicas, stage, percent, pods):
    cluster = start(replicas, **stage)
    assert (cluster.selected, cluster.plan.desired.placement.split) == (
        cluster.first,
        Split(cluster.revision, percent),
    )
    assert (cluster.replicas[cluster.first], cluster.replicas[cluster.revision]) == pods
    assert cluster.status.route.weight == percent


def test_an_unset_weight_is_at_least_one_pods_share():
    assert start(3).plan.desired.placement.split.percent == 25


def test_no_weight_goes_to_pods_that_are_not_ready():
    assert start(2, broken=True, weight=50).plan.desired.placement.split is None
    for plan in start(8, weight=75).plans:
        assert (
            not plan.desired.placement.split
            or plan.desired.placement.split.percent
            <= 100 * plan.state.world.serving(plan.desired.placement.split.revision) / 8
        )


@pytest.mark.parametrize("command", ["rollback", "promote"])
def test_traffic_always_reaches_enough_pods_as_the_split_ends(command):
    cluster = start(8, weight=75)
    since = len(cluster.plans)
    cluster.annotate(**{command: "true" if command == "rollback" else cluster.status.attempt})
    cluster.settle()
    for plan in cluster.plans[since:]:
        reached = (
            {
                plan.desired.placement.selected,
                plan.desired.placement.split and plan.desired.placement.split.revision,
            }
            if plan.desired.placement.selected
            else plan.desired.placement.replicas
        )
        assert sum(plan.state.world.serving(name) for name in reached) >= 6
    assert cluster.status.phase is (Phase.ROLLED_BACK if command == "rollback" else Phase.PROMOTED)
    assert (cluster.plan.desired.placement.split, cluster.selected) == (
        None,
        cluster.status.stable.revision,
    )


@pytest.mark.parametrize(
    ("route", "words"),
    [
        (Route("public", "it is gone"), "it is gone"),
        (Route("public", least_percent=50), "too small"),
    ],
)
def test_a_route_that_cannot_be_used_stalls_and_blocks_no_rollback(route, words):
    cluster = start(2, weight=10)
    cluster.route = route
    assert words in cluster.settle().message
    assert cluster.condition("Stalled").reason == "RouteUnusable"
    assert cluster.annotate(rollback="true").phase is Phase.ROLLED_BACK


def test_a_route_is_remembered_until_our_backend_is_out_of_it():
    cluster = start(2, weight=10)
    assert cluster.apply(service={}).route.name == "public"
    assert (cluster.plan.desired.placement.split, cluster.selected) == (None, None)
    cluster.route = Route("public")
    assert cluster.settle().route is None


class Unwritten(Cluster):
    """A route that never takes our weights."""

    route = Route("public")

    def world(self):
        return replace(super().world(), route=self.route)


@pytest.mark.parametrize(
    "route", [Route("public"), Route("public", "it is gone"), Route("public", least_percent=100)]
)
def test_the_serving_revision_keeps_its_pods_until_the_route_has_taken_its_traffic(route):
    cluster = Unwritten()
    cluster.route = route
    first = cluster.promote(bundle(1), replicas=8, service={"httpRoute": "public"})
    cluster.apply(bundle(2), canary={"stages": [{"name": "full", "exposure": 5, "weight": 75}]})
    assert (cluster.selected, cluster.replicas[first]) == (first, 6)
