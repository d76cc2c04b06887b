import random

import pytest

from specrelease_api.control import Meter, Mode
from specrelease_api.ladder import Rung
from specrelease_api.status import Phase
from tests.api.samples import pairs
from tests.operator.stand_in import ONE_STAGE, bundle

THREE_STAGES = {}
PLAIN = {"target": {"model": "org/other"}, "proposer": {"method": "none"}}


def candidate_pod(cluster):
    return cluster.pods_of(cluster.revision)[0]


def grant(cluster):
    return cluster.plan.desired.directives[candidate_pod(cluster).name].grant


@pytest.mark.parametrize(
    ("count", "gain", "more", "phase", "words"),
    [
        (0, 0.5, {}, Phase.CANARY, "0 of 10 pairs"),
        (9, 0.5, {}, Phase.CANARY, "9 of 10 pairs"),
        (10, 0.5, {}, Phase.PROMOTED, "through its stages"),
        (10, 0.05, {}, Phase.CANARY, "not surely above +5%"),
        (10, 0.0, {}, Phase.CANARY, "10 of 15 pairs"),
        (160, 0.0, {}, Phase.CANARY, "inconclusive"),
        (10, -0.3, {}, Phase.ROLLED_BACK, "lowers goodput"),
        (10, 0.5, {"tpot": 0.2}, Phase.ROLLED_BACK, "raises the tail"),
        (10, 0.5, {"ttft": 1.0}, Phase.ROLLED_BACK, "first token"),
        (10, 0.5, {"errors": 5}, Phase.ROLLED_BACK, "error rate"),
    ],
)
def test_the_last_stage_promotes_on_proof_and_fails_on_harm(
    canary, count, gain, more, phase, words
):
    status = canary.measure(count, gain, **more)
    assert status.phase is phase
    assert words in status.message


def test_the_default_stages_run_in_order_and_each_keeps_its_report(serving):
    assert serving.apply(bundle(2), canary=THREE_STAGES).stage == "shadow"
    assert (grant(serving).mode, grant(serving).allowance) == (Mode.SHADOW, 0)
    serving.count(candidate_pod(serving), shadow_proposals=200, shadow_matches=150)
    assert serving.settle().stage == "small"
    assert serving.wait(600).stage == "small", "time alone is no evidence"
    assert serving.measure(1, gain=0).stage == "full"
    assert serving.status.progress.stages[-1].pairs == 0, "evidence is not inherited"
    status = serving.measure(10, gain=0.5)
    assert status.phase is Phase.PROMOTED
    assert [stage.verdict for stage in status.progress.stages] == ["Pass"] * 3


def test_an_early_stage_lasts_its_time_and_fails_on_harm(serving):
    stages = [{"name": "small", "exposure": 5}, {"name": "full", "exposure": 25}]
    serving.apply(bundle(2), canary={"stages": stages})
    assert serving.measure(5, gain=0.5).stage == "small"
    assert serving.measure(10, gain=-0.3).phase is Phase.ROLLED_BACK


def test_a_duration_of_zero_is_honoured(serving):
    stages = [{"name": "a", "exposure": 5, "durationSeconds": 0}, {"name": "b", "exposure": 25}]
    serving.apply(bundle(2), canary={"stages": stages})
    assert serving.measure(1, gain=0).stage == "b"


def test_a_look_is_spent_once_even_if_its_pairs_are_lost(canary):
    canary.measure(10, gain=0.0)
    assert canary.measure(10, gain=0.5).phase is Phase.CANARY
    assert canary.measure(20, gain=0.5).phase is Phase.PROMOTED


@pytest.mark.parametrize(
    ("choice", "phase", "state"),
    [
        ("Hold", Phase.CANARY, Rung.UNLOADED),
        ("TargetOnly", Phase.DISABLED, Rung.TARGET_ONLY),
        ("Rollback", Phase.ROLLED_BACK, Rung.PRIOR_RELEASE),
    ],
)
def test_an_idle_stage_does_what_on_inconclusive_asks_at_its_deadline(
    serving, choice, phase, state
):
    serving.apply(bundle(2), canary=ONE_STAGE | {"onInconclusive": choice})
    assert serving.wait(5 * 3600).phase is Phase.CANARY
    assert serving.condition("Stalled").status == "False"
    status = serving.wait(3600)
    assert (status.phase, status.state) == (phase, state)
    assert serving.condition("Stalled").reason == "Inconclusive"


def test_a_paused_canary_neither_promotes_nor_times_out(canary):
    rules = ONE_STAGE | {"onInconclusive": "Rollback"}
    canary.apply(canary=rules | {"paused": True})
    assert canary.wait(24 * 3600).phase is Phase.CANARY
    assert canary.apply(canary=rules).phase is Phase.CANARY
    canary.apply(canary=rules | {"paused": True})
    assert canary.measure(10, gain=0.5).phase is Phase.CANARY
    assert canary.apply(canary=rules).phase is Phase.PROMOTED


def test_a_paused_canary_still_fails_on_harm(canary):
    canary.apply(canary=ONE_STAGE | {"paused": True})
    assert canary.measure(10, gain=-0.3).phase is Phase.ROLLED_BACK


def test_only_a_canary_grant_expires(canary):
    grants = {
        pod.revision: canary.plan.desired.directives[pod.name].grant for pod in canary.pods.values()
    }
    assert grants.pop(canary.revision).expires_in is not None
    assert [(g.mode, g.expires_in) for g in grants.values()] == [(Mode.ON, None)]


def test_a_first_release_without_speculation_has_nothing_to_prove(cluster):
    status = cluster.apply(PLAIN)
    assert (status.phase, status.state) == (Phase.PROMOTED, Rung.TARGET_ONLY)


@pytest.mark.parametrize(("errors", "phase"), [(0, Phase.PROMOTED), (40, Phase.ROLLED_BACK)])
def test_a_later_one_must_serve_without_more_errors(serving, errors, phase):
    (stable_pod,) = serving.pods.values()
    assert serving.apply(PLAIN).phase is Phase.CANARY
    serving.count(stable_pod, requests=400)
    serving.count(candidate_pod(serving), requests=100, errors=errors)
    serving.keep_pace()
    assert serving.settle().phase is phase


@pytest.mark.parametrize("errors", [100, 500])
def test_errors_with_no_baseline_to_compare_with_are_no_pass(serving, errors):
    serving.apply(PLAIN)
    serving.count(candidate_pod(serving), requests=500, errors=errors)
    assert serving.settle().phase is Phase.CANARY


def test_speculation_stops_when_no_look_is_left_to_see_harm(cluster):
    cluster.apply(bundle())
    assert cluster.measure(160, gain=0).state is Rung.TARGET_ONLY
    assert cluster.annotate(promote=cluster.status.attempt).state is Rung.ENABLED


def test_the_deadline_counts_from_the_end_of_a_stages_least_time(serving):
    day = 24 * 3600
    stages = [{"name": "soak", "exposure": 25, "durationSeconds": day}]
    serving.apply(bundle(2), canary={"stages": stages, "onInconclusive": "Rollback"})
    serving.measure(10, gain=0.5)
    assert serving.wait(day - 60).phase is Phase.CANARY
    assert serving.wait(60).phase is Phase.PROMOTED


@pytest.mark.parametrize("seed", range(10))
def test_exposure_stays_within_its_bound_whatever_happens_to_the_pods(cluster, seed):
    dice = random.Random(seed)
    cluster.promote(bundle(1), replicas=4)
    cluster.apply(bundle(2))
    tokens = speculated = 0
    for _ in range(150):
        for pod in list(cluster.pods.values()):
            directive = cluster.plan.desired.directives.get(pod.name)
            if (
                pod.report is None
                or directive is None
                or directive.seen.boot_id != pod.report.boot_id
            ):
                continue
            made = dice.randrange(200)
            greedy = min(made, directive.grant.allowance - pod.report.meter.speculated_tokens)
            cluster.count(pod, tokens=made, speculated_tokens=greedy)
            tokens, speculated = tokens + made, speculated + greedy
            if (fate := dice.random()) < 0.02:
                del cluster.pods[pod.name]
            elif fate < 0.04:
                cluster.report(pod, boot_id=str(dice.random()), meter=Meter(), rung=Rung.UNLOADED)
        if dice.random() < 0.05:
            cluster.spec["replicas"] = dice.randint(1, 6)
        cluster.step()
        assert speculated <= 0.25 * tokens
    assert speculated > 0.15 * tokens, "the budget is there to be used"
    assert 15 < cluster.status.progress.stages[-1].exposure <= 25
    assert len(cluster.status.ledger.tallies) <= len(cluster.pods) + 4


def test_an_idle_stage_has_no_verdict_and_says_what_is_missing(canary):
    status = canary.wait(3600)
    assert (status.phase, status.progress.stages[-1].verdict) == (Phase.CANARY, "Insufficient")
    assert "0 of 10 pairs of blocks" in status.message


def test_a_latch_outlasts_the_harm_that_caused_it(canary):
    trial = canary.plan.state.trial
    canary.measure(10, gain=-0.5)
    canary.pairs[trial] = pairs(80, gain=0.5)
    assert canary.wait(24 * 3600).phase is Phase.ROLLED_BACK
