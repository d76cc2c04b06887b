import pytest

from specrelease_api.blocks import Day, PodDemand
from specrelease_api.control import Mode
from specrelease_api.status import Phase
from tests.api.samples import pairs, replay
from tests.operator.stand_in import ONE_STAGE, bundle


def start(cluster, gain_at_the_cap, **gate):
    cluster.receipt_changes = {"replay": replay(gain_at_the_cap)}
    cluster.apply(bundle(2), canary=ONE_STAGE | {"gate": gate})


def measure_more(cluster, count, gain, load):
    cluster.pairs[cluster.plan.state.trial] += pairs(count, gain, load=load)
    return cluster.settle()


@pytest.mark.parametrize(
    ("gain_at_the_cap", "words"),
    [(-0.3, "batch cap, goodput -30.0%"), (-0.05, "not surely above -5%"), (None, "no replay")],
)
def test_a_gain_in_a_quiet_hour_is_not_enough(serving, gain_at_the_cap, words):
    start(serving, gain_at_the_cap)
    status = serving.measure(10, gain=0.5)
    assert status.phase is Phase.CANARY
    assert words in status.message and "gate.peakConcurrency" in status.message
    assert status.progress.stages[-1].remaining_seconds is None


def test_a_harmless_replay_clears_the_peak_and_the_report_gives_the_load_seen(serving):
    start(serving, 0.0)
    status = serving.measure(10, gain=0.5, load=3)
    assert status.phase is Phase.PROMOTED
    message = status.reports[-1].stage.message
    assert "at a concurrency of 3 to 3; replayed at the batch cap, goodput" in message


@pytest.mark.parametrize(
    ("gain_at_the_cap", "load", "gate", "phase"),
    [
        (0, 1, {}, Phase.CANARY),
        (0, 11, {}, Phase.PROMOTED),
        (0.1, 1, {}, Phase.PROMOTED),
        (0, 1, {"peakConcurrency": 1}, Phase.PROMOTED),
    ],
)
def test_with_no_day_a_small_gain_needs_a_busy_pod_or_a_gain_at_the_cap(
    serving, gain_at_the_cap, load, gate, phase
):
    start(serving, gain_at_the_cap, **gate)
    assert serving.measure(10, gain=0.2, load=load).phase is phase


def test_a_canary_that_waits_for_load_goes_on_once_a_pod_has_served_for_a_day(serving):
    start(serving, 0.0)
    seconds = PodDemand(request_seconds=9, weights={0: 9})
    serving.pairs[serving.plan.state.trial] = tuple(
        it.replace(demand=seconds) for it in pairs(10, 0.2)
    )
    serving.keep_pace()
    status = serving.settle()
    assert "until a pod has served for a day" in status.message
    assert status.progress.stages[-1].look.awaited == 2
    pod = serving.pods_of(serving.revision)[0]
    serving.report(pod, meter=pod.report.meter.replace(day=Day(demand=seconds, peak=1)))
    assert serving.settle().phase is Phase.PROMOTED


@pytest.mark.parametrize(("gain", "phase"), [(0.0, Phase.PROMOTED), (-0.3, Phase.ROLLED_BACK)])
def test_after_its_last_look_a_canary_waits_for_the_declared_peak(serving, gain, phase):
    start(serving, -0.3, peakConcurrency=10)
    serving.measure(160, gain=0.5, load=2)
    grant = serving.plan.desired.directives[serving.pods_of(serving.revision)[0].name].grant
    assert (grant.mode, grant.least_concurrency) == (Mode.BLOCKS, 8)
    assert serving.condition("Stalled").status == "False"
    assert "9 of 10 pairs ran at a concurrency of 8" in measure_more(serving, 9, gain, 9).message
    assert measure_more(serving, 1, gain, 9).phase is phase
    if phase is Phase.ROLLED_BACK:
        assert serving.events[-1].reason_code == "GoodputBelowBaselineAtPeak"


def test_with_no_replay_and_no_declared_peak_the_last_look_ends_the_stage(serving):
    start(serving, None)
    serving.measure(160, gain=0.5)
    assert serving.condition("Stalled").reason == "Inconclusive"


def schedule(up_to_batch):
    return {"policy": "batch_schedule", "schedule": [{"upToBatch": up_to_batch, "depth": 2}]}


@pytest.mark.parametrize(
    ("controller", "gain_at_the_cap", "phase"),
    [
        ({"policy": "fixed_k"}, 0, Phase.CANARY),
        ({"policy": "fixed_k"}, 0.1, Phase.PROMOTED),
        (schedule(32), 0, Phase.CANARY),
        (schedule(31), 0, Phase.PROMOTED),
    ],
)
def test_a_depth_that_is_fixed_at_the_cap_must_keep_its_gain_in_the_replay(
    serving, controller, gain_at_the_cap, phase
):
    serving.receipt_changes = {"replay": replay(gain_at_the_cap)}
    serving.apply(bundle(2, controller=controller))
    assert serving.measure(10, gain=0.5, load=3).phase is phase


def test_only_the_last_stage_waits_for_the_least_concurrency(serving):
    stages = [{"name": "a", "exposure": 5, "durationSeconds": 0}, {"name": "b", "exposure": 25}]
    serving.apply(bundle(2), canary={"stages": stages, "gate": {"minConcurrency": 6}})
    assert {d.grant.least_concurrency for d in serving.plan.desired.directives.values()} == {0}
    serving.measure(1, gain=0)
    assert {d.grant.least_concurrency for d in serving.plan.desired.directives.values()} == {0, 6}


@pytest.mark.parametrize(("replayed", "stalled"), [(1, "True"), (12, "True"), (16, "False")])
def test_a_replay_that_can_never_reach_the_least_load_is_said_at_once(serving, replayed, stalled):
    rules = {"gate": {"minConcurrency": 12}, "replay": {"concurrency": replayed}}
    status = serving.apply(bundle(2), canary=ONE_STAGE | rules)
    assert serving.condition("Stalled").status == stalled
    assert ("gate.minConcurrency" in status.message) == (stalled == "True")
