from specrelease_api.blocks import PodDemand
from specrelease_api.ladder import Rung, Trigger
from specrelease_api.status import Phase
from specrelease_evidence import holdback
from tests.api.samples import pairs
from tests.operator.stand_in import ONE_STAGE, bundle


def hold_back(cluster, count, gain, **more):
    """As the links keep them: every pair that the pods have sent, old ones too."""
    release_id, start = cluster.status.stable.release_id, cluster.now.timestamp()
    pod = cluster.pods_of(cluster.status.stable.revision)[0].name
    cluster.pairs[release_id] = cluster.pairs.get(release_id, ()) + tuple(
        pair.replace(ended_at=start + pair.ended_at + 1 / 3, holdback=True, pod=pod, **more)
        for pair in pairs(count, gain)
    )
    return cluster.wait(count)


def report(cluster):
    return next(r.holdback for r in cluster.status.revisions if r.succession)


def test_a_promoted_pod_is_told_to_hold_back_unless_that_is_turned_off(serving):
    assert [d.grant.holdback_percent for d in serving.plan.desired.directives.values()] == [1]
    attempt = serving.status.attempt
    serving.apply(canary=ONE_STAGE | {"holdbackPercent": 0})
    assert [d.grant.holdback_percent for d in serving.plan.desired.directives.values()] == [0]
    assert serving.status.attempt == attempt


def test_wealth_that_was_stored_with_fewer_bets_is_kept():
    assert holdback.wealth_of((1.0, 2.0, 3.0)).tolist() == [1, 2, 3, 0]


def test_a_pair_counts_once_and_status_changes_only_when_one_comes(serving):
    status = hold_back(serving, 5, gain=0.3)
    assert (report(serving).pairs, round(report(serving).recent_gain)) == (5, 30)
    assert serving.wait(3600) == status
    assert serving.plan.summary.is_settled


def test_a_pair_counts_once_however_late_its_pod_reconnects(cluster):
    cluster.promote(bundle(1), replicas=2)
    release_id, start = cluster.status.release_id, cluster.now.timestamp()
    late, prompt = (
        tuple(it.replace(ended_at=start + it.ended_at + lead, pod=pod) for it in pairs(4, 0.3))
        for pod, lead in zip(cluster.pods, (0.1, 10), strict=True)
    )
    # With no pairs, the operator has just restarted.
    for held, counted in ((prompt, 4), ((), 4), (late[:1], 5), ((), 5), (late + prompt, 8)):
        cluster.pairs[release_id] = held
        cluster.wait(20)
        assert report(cluster).pairs == counted


def test_pods_that_have_gone_leave_nothing_in_status(serving):
    hold_back(serving, 3, gain=0.3)
    serving.pods.clear()
    serving.settle()
    serving.pairs.clear()
    serving.settle()
    assert (report(serving).pairs, serving.status.ledger.of(serving.revision).counted) == (3, ())


def test_harm_after_a_long_good_run_suspends_speculation_and_starts_afresh(serving):
    hold_back(serving, 600, gain=0.3)
    assert hold_back(serving, 15, gain=-0.3).state is Rung.ENABLED
    assert [d.grant.holdback_percent for d in serving.plan.desired.directives.values()] == [25]
    status = hold_back(serving, 6, gain=-0.3)
    assert (status.phase, status.state) == (Phase.PROMOTED, Rung.TARGET_ONLY)
    event = serving.events[-1]
    assert (event.trigger, event.reason_code) == (Trigger.PERFORMANCE, "HoldbackBelowBaseline")
    assert event.observed_value < event.threshold == -5
    assert serving.wait(3600).state is Rung.ENABLED
    assert (report(serving).pairs, report(serving).evidence_of_harm) == (0, 0)


def test_a_loss_within_the_allowance_is_no_harm(serving):
    assert hold_back(serving, 300, gain=-0.03).state is Rung.ENABLED
    assert not serving.events


def test_the_serving_revision_is_watched_during_the_next_canary(serving):
    serving.apply(bundle(2))
    status = hold_back(serving, 21, gain=-0.3)
    assert (status.stable.state, status.state) == (Rung.TARGET_ONLY, Rung.ENABLED)


def test_a_pod_whose_clock_is_far_ahead_does_not_silence_the_others(serving):
    (pair,) = pairs(1, gain=0)
    serving.pairs[serving.status.release_id] = (
        pair.replace(ended_at=1e12, pod=next(iter(serving.pods))),
    )
    hold_back(serving, 3, gain=0.3)
    assert report(serving).pairs == 3


def test_a_suspension_that_has_lifted_does_not_come_back_with_a_later_descent(serving):
    hold_back(serving, 21, gain=-0.3)
    assert serving.wait(3600).state is Rung.ENABLED
    serving.deaf_pods |= set(serving.pods)
    assert "suspended" not in serving.apply(maxState="TARGET_ONLY").message
    serving.apply(maxState="ENABLED")
    assert {directive.rung for directive in serving.plan.desired.directives.values()} == {
        Rung.ENABLED
    }


def test_what_it_saved_counts_each_accelerator_and_outlasts_the_revision(cluster):
    gpus = {"name": "runtime", "resources": {"limits": {"nvidia.com/gpu": 2}}}
    cluster.promote(bundle(1), template={"spec": {"containers": [gpus]}})
    decoded = 1000 + pairs(1, 0)[0].baseline.seconds
    demand = PodDemand(request_seconds=1, seconds=decoded, weights={0: 3})
    assert hold_back(cluster, 9, gain=0.5, demand=demand).saved is None
    saved = hold_back(cluster, 11, gain=0.5, demand=demand).saved
    assert (saved.spent, saved.pairs) == (40_000, 20)
    assert 19_000 < saved.lower < 20_000 < saved.upper < 21_000
    cluster.promote(bundle(2))
    assert cluster.status.saved == saved and str(saved).startswith("5.6 h (5.")
