import pytest

from specrelease_api.ladder import Rung
from tests.operator.stand_in import Cluster, bundle

POOL = {"spec": {"nodeSelector": {"pool": "b"}}}


@pytest.fixture
def line():
    cluster = Cluster()
    return cluster, [cluster.promote(bundle(depth)) for depth in (1, 2, 3)]


def latched(status):
    return {it.revision for it in status.latches if it.rung is Rung.PRIOR_RELEASE}


def test_it_latches_all_that_it_skips_and_gives_them_no_pod(line):
    cluster, (first, second, third) = line
    fourth, passes = cluster.apply(bundle(4)).progress.revision, len(cluster.plans)
    cluster.annotate(undo=first)
    status = cluster.settle()
    assert (status.serving, latched(status)) == (f"{first} 1/1", {second, third, fourth})
    assert not any(it.desired.placement.replicas.get(second) for it in cluster.plans[passes:])
    served = [it.serving for it in cluster.log if it.serving]
    last = [(it.revision, it.held_at) for it in served[-2] if it.revision != first]
    assert last == [(third, Rung.UNLOADED)], "what was proven carries the traffic meanwhile"
    assert status.holds("Stalled").reason == "ManualRollback"
    status = cluster.apply(bundle(1))
    assert not (status.holds("Stalled") or status.holds("Reconciling"))


def test_with_no_revision_named_it_goes_one_back_and_only_once(line):
    cluster, (_, second, _) = line
    assert cluster.annotate(undo="true").serving == f"{second} 1/1"
    for again in ("true", second):
        status = cluster.annotate(undo=again)
        assert (status.commands[-1].accepted, status.serving) == (False, f"{second} 1/1")


def test_it_reaches_a_revision_that_spec_went_back_from_but_none_that_was_rolled_back(line):
    cluster, (first, _, third) = line
    cluster.apply(bundle(1))
    status = cluster.annotate(undo=third)
    assert (status.serving, latched(status)) == (f"{third} 1/1", {first})
    assert not cluster.annotate(undo=first).commands[-1].accepted


def test_undoing_an_edit_of_the_template_leaves_the_bundle_free(line):
    cluster, (_, _, third) = line
    cluster.promote(None, template=POOL)
    status = cluster.annotate(undo="true")
    assert (status.serving, status.stable.state) == (f"{third} 1/1", Rung.ENABLED)
