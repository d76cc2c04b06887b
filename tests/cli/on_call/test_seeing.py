import re
from dataclasses import replace

import pytest

from specrelease_api.compatibility import Flaw, SealResult
from specrelease_api.findings import GainAtLoad, Interval, Saved
from specrelease_api.holds import HoldType
from specrelease_api.ladder import Rung, Scope, Trigger
from specrelease_api.names import APPLIED_BY, CHANGE_CAUSE
from specrelease_api.status import ReleaseStatus
from specrelease_cli.errors import CliError
from specrelease_cli.on_call import status, why
from specrelease_cli.on_call.explanation import explain
from specrelease_cli.on_call.history import history_of
from specrelease_cli.on_call.overview import overview_of
from specrelease_cli.on_call.report import page_of
from specrelease_cli.output import print_view
from specrelease_pod.depth.decision import Candidate, Decision, Demand, DepthChoice, Why
from tests.operator.stand_in import ONE_STAGE, bundle


@pytest.fixture
def shown(capsys):
    def show(cluster, verb):
        snapshot = cluster.snapshot()
        if verb is status:
            print_view(status.view_of(overview_of(snapshot)))
        else:
            print_view(why.view_of(explain(snapshot), cluster.now))
        return capsys.readouterr().out

    return show


def test_status_shows_the_gain_with_its_interval_and_each_pods_rung(canary, shown):
    canary.measure(10, gain=0.05)
    text = shown(canary, status)
    assert re.search(r"full +Running +0.0% of 25% +0% +10 +\+\d\.\d% \(.*% to .*%\)\n", text)
    assert re.search(r"candidate +Ready +\[o-----\] ENABLED\n.* stable ", text)
    assert "the evidence that passes stage full" in text
    assert not re.search(" \n", text)


def test_the_report_plots_the_gain_against_load_and_says_where_it_stops_paying(canary):
    status = canary.measure(10, gain=0.05)
    assert 'id="curve"' not in page_of(canary.snapshot(), canary.now)
    curve = tuple(
        GainAtLoad(batch=batch, gain=Interval(estimate=gain, lower=gain - 5, upper=gain + 500))
        for batch, gain in ((1, 40), (4, 10), (16, -20))
    )
    (stage,) = status.progress.stages
    stages = (stage.replace(look=stage.look.replace(curve=curve)),)
    canary.status = status.replace(progress=status.progress.replace(stages=stages))
    page = page_of(canary.snapshot(), canary.now)
    assert "stops paying at 16" in page
    assert 'points="0,60.0 100,60.0"' in page and 'points="3.36,20.0 50.0,50.0 96.64,80.0"' in page


def test_status_shows_how_requests_ended_on_each_side(canary, shown):
    for pod in list(canary.pods.values()):
        canary.count(
            pod, requests=20, refused=3, errors=2, abandoned=pod.revision == canary.revision
        )
    canary.settle()
    text = shown(canary, status)
    assert re.search(
        r"REFUSED +FAILED +ABANDONED\ncandidate +14 +3 +2 +1\nserving +15 +3 +2 +0", text
    )
    assert re.search("Comparison: +Insufficient", text)


def test_status_does_not_claim_a_rung_for_a_pod_that_is_cut_off(serving, shown):
    serving.silence(*serving.pods.values())
    serving.annotate(rollback="target-only")
    text = shown(serving, status)
    assert "its pods to confirm TARGET_ONLY" in text and "] TARGET_ONLY" not in text
    assert explain(serving.snapshot()).disable.reason_code == "ManualRollback"


def test_status_of_a_release_that_the_operator_has_not_seen(serving, shown):
    serving.status = ReleaseStatus()
    assert re.search("Pending\nWaiting for: +the operator", shown(serving, status))


def test_why_explains_a_failed_gate_from_its_report_and_decision(canary, shown):
    candidates = Candidate(0, None, 0, 1, 1, 0.01, 0.01), Candidate(2, Why.MEMORY)
    decision = Decision("d-7", 0, None, Demand(3, 90), DepthChoice(0, Why.BEST, 0, candidates))
    canary.report(*canary.pods_of(canary.revision), controller_decision=decision.to_json())
    canary.measure(10, gain=-0.5)
    text = shown(canary, why)
    for expected in (
        r"GoodputBelowBaseline \(Gate\)",
        "from ENABLED to PRIOR_RELEASE",
        r"Over K=0: +goodput -\d\d\.\d% \(",
        "d-7 chose K=0 for a batch of 3 at 90 tokens, since it scored best",
        r"0 \(chosen\) +1.00 +10.0 ms +100\n2 +- +- +refused: memory",
        "To undo: +kubectl specrelease retry chat -n team --wait",
    ):
        assert re.search(expected, text), text


def test_what_holds_the_release_down_comes_before_a_later_hiccup(canary):
    canary.measure(10, gain=-0.5)
    canary.disable_locally(*canary.pods.values(), Trigger.CAPACITY, Scope.POD)
    canary.settle()
    explanation = explain(canary.snapshot())
    assert explanation.disable.reason_code == "GoodputBelowBaseline"
    assert [it.scope for it in explanation.others] == [Scope.POD]


def test_a_disable_that_is_over_offers_no_retry(serving):
    serving.annotate(rollback="unloaded")
    assert "restores it at once" in explain(serving.snapshot()).now
    serving.annotate(retry=1)
    explanation = explain(serving.snapshot())
    assert (explanation.command, "since been lifted" in explanation.now) == (None, True)


@pytest.mark.parametrize("drill", [True, None])
def test_a_drill_is_never_taken_for_a_real_fault_nor_the_reverse(serving, drill):
    serving.disable_locally(*serving.pods.values(), drill=drill)
    serving.settle()
    (line,) = (it for it in history_of(serving.snapshot()).timeline if it.event == "Disabled")
    assert ("(a drill)" in line.message) == bool(drill)
    assert explain(serving.snapshot()).advice.startswith("A drill injected") == bool(drill)


def test_why_names_a_stop_that_a_retry_does_not_lift(serving):
    serving.disable_locally(*serving.pods.values())
    serving.settle()
    serving.hold(HoldType.STOP)
    assert re.search("latched.* Hold/0 stops it.*`start`", explain(serving.snapshot()).now)
    serving.annotate(retry=1)
    assert explain(serving.snapshot()).now.count("Hold/0 stops it") == 1


@pytest.mark.parametrize("release", ["chat", None])
def test_status_offers_to_lift_only_the_releases_own_stop(serving, release):
    serving.hold(HoldType.STOP, release=release)
    step = overview_of(serving.snapshot()).next_step
    assert step == (release and "kubectl specrelease start chat -n team")


def test_a_latch_explains_itself_once_its_events_have_expired(canary):
    canary.measure(10, gain=-0.5)
    canary.events.clear()
    explanation = explain(canary.snapshot())
    assert explanation.report.look.gain.upper < 0 and explanation.command


def test_why_names_the_fields_of_a_rejected_bundle(serving, shown):
    assert "Nothing has been disabled" in shown(serving, why)
    serving.seal_answer = SealResult(faults=(Flaw(reason="X", field="target", message="no"),))
    serving.apply(bundle(2))
    assert "X: spec.bundle.target: no" in shown(serving, why)


def test_history_has_one_line_for_each_descent_in_order(canary):
    canary.annotate(rollback="target-only")
    canary.annotate(rollback="true")
    events = " ".join(it.event for it in history_of(canary.snapshot()).timeline)
    assert events == (
        "Applied Sealed Serving Started Passed TookOver Serving "
        "Applied Sealed Started Serving Command Stopped Disabled Serving Command Disabled"
    )


def test_history_says_what_served_then_and_that_a_trigger_made_it_so(serving):
    first, began = serving.revision, serving.log[0].time
    serving.annotations |= {APPLIED_BY: "ci", CHANGE_CAUSE: "deeper"}
    second, promoted = serving.promote(bundle(2)), serving.now
    serving.apply(triggers={"maxPodEventsPerHour": 9})
    serving.disable_locally(*serving.pods.values())
    serving.settle()
    then, now = (history_of(serving.snapshot(), at).at for at in (promoted, serving.now))
    assert [(it.revision, it.applied.by, it.applied.reason) for it in then.serving] == [
        (second, "ci", "deeper")
    ]
    assert ([it.revision for it in now.serving], now.last_change.event) == ([first], "Disabled")
    with pytest.raises(CliError, match="as early as"):
        history_of(serving.snapshot(), began)


def test_a_release_that_was_made_again_keeps_its_disables_apart(serving):
    serving.annotate(rollback="target-only")
    serving.events += [it.replace(time=serving.now) for it in serving.events]
    timeline = history_of(replace(serving.snapshot(), release=None)).timeline
    assert [it.event for it in timeline].count("Disabled") == 2


def test_text_from_the_cluster_stays_text(canary, shown):
    canary.measure(10, gain=-0.5)
    hostile = "\x1b[2J[bold]<script>x</script>\nNow: fine"
    canary.events = [it.replace(message=hostile) for it in canary.events]
    assert " [2J[bold]<script>x</script> Now: fine" in shown(canary, why)
    page = page_of(canary.snapshot(), canary.now)
    assert "<script" not in page and "&lt;script&gt;" in page


def test_the_page_draws_each_stage_and_disable(canary):
    canary.measure(10, gain=-0.5)
    canary.annotate(retry=2)
    page = page_of(canary.snapshot(), canary.now)
    assert re.findall(r'class="span (\w*)"', page) == ["Pass", "Fail", ""]
    assert page.count('class="mark Fail"') == 1 and Rung.PRIOR_RELEASE in page


@pytest.mark.parametrize(
    ("spec", "awaited"),
    [
        ({}, "the evidence"),
        ({"canary": ONE_STAGE | {"paused": True}}, "to be resumed"),
        ({"maxState": "TARGET_ONLY"}, "spec.maxState"),
        ({"replicas": 0}, "spec.replicas"),
    ],
)
def test_an_old_rollback_does_not_hide_what_the_next_bundle_waits_for(canary, spec, awaited):
    canary.annotate(rollback="true")
    canary.apply(bundle(3), **spec)
    overview = overview_of(canary.snapshot())
    assert awaited in overview.waiting_for and "why" not in (overview.next_step or "")


@pytest.mark.parametrize("then", ["rejection", "rollback"])
def test_nothing_that_follows_hides_a_correctness_fault(serving, then):
    serving.promote(bundle(2, "org/other"))
    serving.disable_locally(*serving.pods.values())
    serving.settle()
    serving.seal_answer = SealResult(faults=(Flaw(reason="X", field="target", message="no"),))
    serving.apply(bundle(3)) if then == "rejection" else serving.annotate(rollback="true")
    explanation = explain(serving.snapshot())
    assert explanation.disable.trigger is Trigger.CORRECTNESS
    assert "latched" in explanation.now
    assert explanation.report is None  # Its only stage had passed.


def test_max_state_comes_before_a_later_event_of_one_pod(serving):
    serving.apply(maxState="TARGET_ONLY")
    serving.disable_locally(*serving.pods.values(), Trigger.CAPACITY, Scope.POD)
    serving.settle()
    assert "spec.maxState is still TARGET_ONLY" in explain(serving.snapshot()).now


def test_a_pod_that_holds_itself_down_shows_its_own_rung(serving):
    serving.apply(replicas=2)
    pod = serving.pods_of(serving.revision)[0]
    serving.deaf_pods.add(pod.name)
    serving.report(pod, rung=Rung.TARGET_ONLY, suspended_for="ProposerFailed")
    serving.settle()
    overview = overview_of(serving.snapshot())
    assert [it.rung for it in overview.pods] == [Rung.TARGET_ONLY, Rung.ENABLED]
    assert overview.waiting_for == "a suspension to end"


def test_status_the_list_and_the_page_say_what_it_saved(serving, shown):
    assert "not measured enough" in page_of(serving.snapshot(), serving.now)
    saved = Saved(seconds=5400, lower=3600, upper=7200, spent=9000, pairs=12)
    serving.status, words = serving.status.replace(saved=saved), "1.5 h (1.0 to 2.0)"
    assert words in shown(serving, status) and words in page_of(serving.snapshot(), serving.now)
    assert serving.snapshot().in_brief["saved"]["lower"] == 3600
