"""Whatever happens to a release, the decision keeps the rules that `make chaos` measures."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import timedelta

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from specrelease_api.control import Mode
from specrelease_api.ladder import LADDER, Rung, Scope, steps_down
from specrelease_api.names import PROMOTE, RETRY, ROLLBACK
from specrelease_api.reasons import Reason
from tests.api.samples import pairs
from tests.operator.stand_in import bundle
from tests.operator.unruly import UnrulyCluster, Write

HISTORIES = int(os.environ.get("SPECRELEASE_HISTORIES", 30))
EXPOSURES = {"small": 5, "full": 25}
STAGES = [{"name": k, "exposure": v, "durationSeconds": 0} for k, v in EXPOSURES.items()]
TOKENS = 1000

PLACES = st.integers(0, 3)
# What the operator gets done after each event: often nothing, or only part of a plan.
PASSES = st.lists(st.sampled_from([Write.NOTHING] * 4 + list(Write)), max_size=3)


class History(RuleBasedStateMachine):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen
        self.cluster = UnrulyCluster()
        self.tokens, self.speculated = Counter(), Counter()
        self.promoted = set()
        self.descents = {}
        self.steps = defaultdict(set)

    @initialize(replicas=st.integers(1, 3), mid_canary=st.booleans())
    def begin(self, replicas, mid_canary):
        cluster = self.cluster
        cluster.spec = {
            "replicas": replicas,
            "bundle": bundle(1),
            "canary": {"stages": STAGES},
            "triggers": {"maxPodEventsPerHour": 200},
        }
        self.tick()
        cluster.annotations[PROMOTE] = "1"
        self.play([Write.NOTHING] * 7)
        if mid_canary:
            self.edit_bundle(2, [Write.NOTHING] * 7)

    @rule(depth=st.integers(1, 3), passes=PASSES)
    def edit_bundle(self, depth, passes):
        self.cluster.spec["bundle"], self.cluster.job = bundle(depth), None
        self.play(passes)

    @rule(replicas=st.integers(1, 3), passes=PASSES)
    def scale(self, replicas, passes):
        self.cluster.spec["replicas"] = replicas
        self.play(passes)

    @rule(rung=st.sampled_from([Rung.ENABLED, *LADDER[:-1]]), passes=PASSES)
    def set_ceiling(self, rung, passes):
        self.cluster.spec["maxState"] = rung
        self.play(passes)

    @rule(rung=st.sampled_from(LADDER[1:]), passes=PASSES)
    def roll_back(self, rung, passes):
        self.cluster.annotations[ROLLBACK] = rung.value
        self.play(passes)

    @rule(command=st.sampled_from([RETRY, RETRY, PROMOTE]), passes=PASSES)
    def command(self, command, passes):
        self.cluster.annotations[command] = str(self.cluster.status.attempt)
        self.play(passes)

    @rule(gain=st.sampled_from([0.5, 0.5, -0.5]), passes=PASSES)
    def measure(self, gain, passes):
        self.cluster.pairs[self.cluster.plan.trial] = pairs(10, gain)
        self.play(passes)

    @rule(
        place=PLACES,
        reason=st.sampled_from([Reason.AUDIT_MISMATCH, Reason.PROPOSER_FAILED]),
        passes=PASSES,
    )
    def trip(self, place, reason, passes):
        for _, runtime in self.pod_at(place):
            cause = reason.cause(f"fault {len(runtime.raised)}.")
            runtime.trip(cause, self.cluster.now.timestamp())
        self.play(passes)

    @rule(place=PLACES, hears=st.booleans(), is_heard=st.booleans(), passes=PASSES)
    def delay(self, place, hears, is_heard, passes):
        for _, runtime in self.pod_at(place):
            runtime.hears, runtime.is_heard = hears, is_heard
        self.play(passes)

    @rule(place=PLACES, for_good=st.booleans(), passes=PASSES)
    def kill_pod(self, place, for_good, passes):
        for name, _ in self.pod_at(place):
            if for_good:
                self.cluster.pods[name] = replace(self.cluster.pods[name], stopping=True)
            else:
                self.cluster.restart(name)
        self.play(passes)

    @rule(passes=PASSES)
    def kill_operator(self, passes):
        self.cluster.replace_operator()
        self.play(passes)

    @rule(refuses=st.booleans(), passes=PASSES)
    def refuse_events(self, refuses, passes):
        self.cluster.refuses_events = refuses
        self.play(passes)

    @rule(seconds=st.sampled_from([0.5, 4, 25]))
    def wait(self, seconds):
        for _ in range(4):
            self.tick(seconds=seconds)

    def pod_at(self, place):
        running = list(self.cluster.running.items())
        return [running[place % len(running)]] if running else []

    def play(self, passes):
        for stop_before in passes:
            self.tick(stop_before)

    def tick(self, stop_before=Write.NOTHING, seconds=0.5):
        cluster, before = self.cluster, self.cluster.status
        cluster.now += timedelta(seconds=seconds)
        cluster.reconcile(stop_before)
        self.note_status(before)
        cluster.run_pods()
        for name, runtime in cluster.running.items():
            self.serve(cluster.pods[name], runtime)

    def note_status(self, before):
        status = self.cluster.status
        self.seen[status.phase] += 1
        retried = any(it.annotation == RETRY and it.accepted for it in status.commands[-3:])
        held = {it.release_id: it.rung for it in status.latches}
        for latch in before.latches if not (retried and status.attempt > before.attempt) else ():
            assert not latch.rung.is_below(held[latch.release_id]), "only a retry lifts a latch"
        for revision in status.revisions:
            if revision.promoted_by:
                self.promoted.add(revision.name)
            if descent := revision.descent:
                key = revision.name, descent.failure_epoch
                reached = self.descents.get(key, descent.reached)
                self.steps[key] |= set(steps_down(reached, descent.reached))
                self.descents[key] = descent.reached

    def serve(self, pod, runtime):
        grant, speculated = runtime.orders.grant, runtime.serve(TOKENS)
        self.tokens[grant.trial] += TOKENS
        if not speculated:
            return
        self.seen[grant.mode] += 1
        if grant.mode is Mode.ON:
            assert pod.revision in self.promoted, "only a promoted revision has no bound"
        else:
            self.speculated[grant.trial] += speculated
            percent = EXPOSURES[grant.trial.partition("-")[2]]
            assert 100 * self.speculated[grant.trial] <= percent * self.tokens[grant.trial]
        status = self.cluster.status
        if any(latch.release_id == runtime.release_id for latch in status.latches):
            (revision,) = (it for it in status.revisions if it.name == pod.revision)
            assert revision.state is Rung.ENABLED, "it speculates, and status says it has stopped"

    @invariant()
    def no_step_has_two_events(self):
        steps = Counter(
            (event.revision, event.failure_epoch, event.state_after)
            for event in self.cluster.stored_events.values()
            if event.scope is Scope.RELEASE and event.state_before is not event.state_after
        )
        assert all(count == 1 for count in steps.values()), steps
        # One of a descent that was never stored will be written again under another epoch.
        assert {step[:2] for step in steps} <= self.descents.keys()

    def teardown(self):
        if self.cluster.plans:
            self.converge()
            self.no_step_has_two_events()
            self.check_that_no_event_is_lost()

    def converge(self):
        cluster = self.cluster
        cluster.refuses_events = False
        for runtime in cluster.runtimes.values():
            runtime.hears = runtime.is_heard = True
        quiet = 0
        for _ in range(60):
            before = cluster.status
            cluster.pairs.setdefault(cluster.plan.trial, pairs(10, 0.5))
            self.tick(seconds=15)
            is_held = cluster.plan.on_trial and cluster.spec.get("maxState", "ENABLED") != "ENABLED"
            settled = cluster.plan.settled and cluster.status == before
            quiet = quiet + 1 if settled or (is_held and not cluster.plan.pods_changing) else 0
            if quiet == 3:
                break
        assert quiet == 3, cluster.status.message
        assert not cluster.annotations.keys() & {ROLLBACK, RETRY, PROMOTE}
        serving = [it for it in cluster.pods.values() if cluster.selected in (None, it.revision)]
        assert len(serving) >= cluster.spec["replicas"]
        for name, runtime in cluster.running.items():
            assert runtime.rung is cluster.plan.directives[name].rung or is_held
            assert not runtime.disk.unseen

    def check_that_no_event_is_lost(self):
        events = list(self.cluster.stored_events.values())
        for (revision, epoch), steps in self.steps.items():
            assert steps <= {
                (it.state_before, it.state_after)
                for it in events
                if (it.revision, it.failure_epoch, it.scope) == (revision, epoch, Scope.RELEASE)
            }
        for name, runtime in self.cluster.runtimes.items():
            for disable in (it for it in runtime.raised if it not in runtime.disk.unseen):
                self.seen[disable.scope] += 1
                code = disable.cause.reason_code
                told = [it for it in events if (it.pod, it.reason_code) == (name, code)]
                own = [it for it in told if it.message.startswith(disable.cause.message)]
                assert told if disable.latches else len(own) == 1, (name, disable)


def test_no_history_passes_a_bound_lifts_a_latch_or_loses_an_event():
    seen = Counter()
    run_state_machine_as_test(
        lambda: History(seen),
        settings=settings(
            derandomize=True,
            max_examples=HISTORIES,
            stateful_step_count=30,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate],
        ),
    )
    phases = ["Canary", "Promoted", "Disabled", "RolledBack"]
    assert all(seen[it] for it in (*phases, Mode.BLOCKS, Mode.ON, Scope.POD, Scope.RELEASE)), seen


def test_a_report_that_crossed_a_raising_directive_confirms_no_rollback():
    history = History(Counter())
    history.begin(replicas=1, mid_canary=False)
    history.roll_back(Rung.TARGET_ONLY, [Write.NOTHING] * 3)
    history.delay(0, hears=False, is_heard=False, passes=[])
    history.command(RETRY, [Write.NOTHING])
    history.roll_back(Rung.TARGET_ONLY, [Write.NOTHING])
    history.delay(0, hears=True, is_heard=False, passes=[Write.NOTHING])
    assert history.cluster.status.state is Rung.ENABLED
    history.teardown()


def test_a_step_is_written_once_though_the_goal_changed_before_status_was_stored():
    history = History(Counter())
    history.begin(replicas=1, mid_canary=False)
    history.roll_back(Rung.TARGET_ONLY, [Write.NOTHING, Write.STATUS])
    history.roll_back(Rung.UNLOADED, [])
    history.teardown()
    steps = [it.state_after for it in history.cluster.stored_events.values()]
    assert steps == list(LADDER[1:5])


def test_a_disable_is_on_record_though_its_latch_was_lifted_before_any_step():
    history = History(Counter())
    history.begin(replicas=2, mid_canary=False)
    history.delay(1, hears=False, is_heard=False, passes=[])
    history.trip(0, Reason.AUDIT_MISMATCH, [Write.NOTHING] * 3)
    history.command(RETRY, [Write.NOTHING])
    history.teardown()
    assert [it.reason_code for it in history.cluster.stored_events.values()] == ["AuditMismatch"]


def test_an_event_that_is_refused_outlasts_the_operator():
    history = History(Counter())
    history.begin(replicas=1, mid_canary=False)
    history.refuse_events(True, [])
    history.trip(0, Reason.PROPOSER_FAILED, [Write.NOTHING] * 3)
    history.kill_operator([])
    history.teardown()
    assert [it.reason_code for it in history.cluster.stored_events.values()] == ["ProposerFailed"]
