"""Random histories of one release. `make histories` runs this file.

A history is 100 steps against the decision and the stop, on a stand-in cluster. A step is an edit,
a revert, a command, a measurement, a fault, the deletion of an object or of the release, a restore,
or an object that cannot be read. Pods run the real protocol classes. Their directives and reports
come late or never, and the operator stops between any two writes. Stock engines and remote drafters
are not modelled.

After every pass, `Witness` checks that nothing latched is raised or given pods, that nothing is
promoted without a passing comparison or a person's command, and that status claims no rung that a
pod is above. Exposure stays bounded, revisions keep their templates, and a rollback never goes
forward. Each history must then settle, with no DisableEvent lost or doubled.
"""

import copy
import random
import sys
from collections import Counter
from dataclasses import replace
from datetime import timedelta

from specrelease_api.holds import Hold
from specrelease_api.ladder import LADDER, Rung, highest
from specrelease_api.names import COMMANDS, FORGET, PROMOTE, RESTART, RETRY, ROLLBACK, UNDO
from specrelease_api.reasons import Reason
from tests.api.samples import pairs
from tests.operator.stand_in import bundle
from tests.operator.unruly import PACES, UnrulyCluster, Write
from tests.operator.witness import EXPOSURES, Witness

STEPS = 100
"""In one history."""
STAGES = [{"name": k, "exposure": v, "durationSeconds": 0} for k, v in EXPOSURES.items()]
PAIRS = {gain: pairs(10, gain) for gain in (0.5, -0.5)}
WHOLE = Write.NOTHING
OPERATIONS = []


def operation(weight=1, **choices):
    def register(method):
        OPERATIONS.extend([(method, choices)] * weight)
        return method

    return register


class History:
    def __init__(self, seen, replicas=1):
        self.cluster = cluster = UnrulyCluster()
        self.witness, self.seen = Witness(cluster, seen), seen
        cluster.spec = {
            "replicas": replicas,
            "bundle": bundle(1),
            "canary": {"stages": STAGES},
            "triggers": {"maxPodEventsPerHour": 200},
        }
        self.applied, self.backup, self.has_deleted_latches = [], None, False
        self.play([WHOLE] * 2)
        self.command(PROMOTE)
        self.play([WHOLE] * 7)

    @operation(3, depth=range(1, 7))
    def edit_bundle(self, depth):
        self.apply(bundle=bundle(depth))

    @operation(2, depth=range(1, 7))
    def release(self, depth):
        """All the way, so that there is a line of promoted revisions to go back along."""
        self.edit_bundle(depth)
        self.play([WHOLE] * 2)
        self.command(PROMOTE)
        self.play([WHOLE] * 4)

    @operation(pool=[None, "a", "b"], depth=[None, None, 1, 2])
    def edit_template(self, pool, depth):
        template = {"spec": {"nodeSelector": {"pool": pool}}} if pool else {}
        self.apply(template=template, **{"bundle": bundle(depth)} if depth else {})

    @operation(2, back=[1, 1, 2, 3], with_rollback=[False, True])
    def revert(self, back, with_rollback):
        cluster, running = self.cluster, self.running_revision()
        if len(self.applied) < back:
            return
        self.apply(**self.applied[-back])
        if not with_rollback:
            return
        cluster.annotations[ROLLBACK], cluster.rollback_follows_edit = "true", False
        self.witness.before_pass()
        good = cluster.revision
        if running and self.witness.written[good][0] != self.witness.written[running][0]:
            self.seen["reverts with a rollback"] += 1
            was = self.witness.ceiling(good)
            self.tick()
            by_hand = [
                it
                for it in cluster.status.latches
                if it.time == cluster.now and it.cause.trigger == "Manual"
            ]
            assert was is not Rung.ENABLED or all(it.revision != good for it in by_hand), (
                "the good bundle is latched"
            )

    @operation(tag=range(1, 3))
    def move_the_image(self, tag):
        self.cluster.image = f"runtime:{tag}"

    @operation(replicas=range(1, 4))
    def scale(self, replicas):
        self.cluster.spec["replicas"] = replicas

    @operation(rung=[Rung.ENABLED] * 8 + list(LADDER[1:-1]))
    def set_ceiling(self, rung):
        self.cluster.spec["maxState"] = rung

    @operation(paused=[False, False, False, True])
    def pause(self, paused):
        self.cluster.spec["canary"] = {"stages": STAGES, "paused": paused}

    @operation(2, rung=[*LADDER[1:], Rung.PRIOR_RELEASE, Rung.PRIOR_RELEASE])
    def roll_back(self, rung):
        """Its pods are told at once, whether or not a pass can be made."""
        cluster, running = self.cluster, self.running_revision()
        cluster.annotations[ROLLBACK], cluster.rollback_follows_edit = rung.value, True
        if running is None or not cluster.is_unreadable:
            return
        told = [it.name for it in cluster.pods_of(running) if it.report and it.running]
        self.tick()
        for runtime in (cluster.runtimes[name] for name in told):
            if runtime.hears and runtime.is_heard and not runtime.directives:
                self.seen["stops with nothing readable"] += 1
                assert not highest(rung, Rung.UNLOADED).is_below(runtime.rung), "the stop waits"

    @operation(type_=[None, None, None, "Stop", "Freeze"])
    def hold(self, type_):
        self.cluster.holds = (Hold(name="Hold/it", type=type_),) if type_ else ()

    @operation(command=[UNDO, UNDO, RESTART])
    def ask(self, command):
        self.cluster.annotations[command] = "true"

    @operation(5, command=[RETRY, RETRY, PROMOTE])
    def command(self, command):
        self.cluster.annotations[command] = str(self.cluster.status.attempt)

    @operation(place=range(4))
    def forget(self, place):
        if latches := self.cluster.status.latches:
            self.cluster.annotations[FORGET] = latches[place % len(latches)].revision

    @operation(5, gain=[0.5, 0.5, 0.5, -0.5], pace=["usual"] * 4 + list(PACES))
    def measure(self, gain, pace):
        for pod in self.cluster.pods_of(self.cluster.revision):
            if pod.running:
                self.cluster.runtimes[pod.name].pace = pace
        self.cluster.pairs[self.cluster.plan.state.trial] = PAIRS[gain]

    @operation(place=range(4), reason=[Reason.AUDIT_MISMATCH, Reason.PROPOSER_FAILED])
    def trip(self, place, reason):
        for _, runtime in self.pod_at(place):
            cause = reason.cause(f"fault at {self.cluster.now} number {len(runtime.raised)}.")
            runtime.trip(cause, self.cluster.now.timestamp())

    @operation(2, place=range(4), hears=[False, True], is_heard=[False, True])
    def delay(self, place, hears, is_heard):
        for _, runtime in self.pod_at(place):
            runtime.hears, runtime.is_heard = hears, is_heard

    @operation(place=range(4), for_good=[False, True])
    def kill_pod(self, place, for_good):
        for name, _ in self.pod_at(place):
            if for_good:
                self.cluster.pods[name] = replace(self.cluster.pods[name], stopping=True)
            else:
                self.cluster.restart(name)

    @operation()
    def kill_operator(self):
        self.cluster.replace_operator()

    @operation(refuses=[False, True])
    def refuse_events(self, refuses):
        self.cluster.refuses_events = refuses

    @operation(2, is_unreadable=[False, False, False, True])
    def break_an_object(self, is_unreadable):
        self.cluster.is_unreadable = is_unreadable

    @operation(
        2, kind=["seal", "receipts", "deployment", "service", "job", "latches"], place=range(4)
    )
    def delete(self, kind, place):
        """A seal goes with both of its copies: the loss of one is mended before any decision."""
        cluster = self.cluster
        names = sorted(cluster.replicas.keys() | cluster.seals.keys())
        name = names[place % len(names)] if names else None
        if kind == "seal":
            cluster.lose_seal(name)
        elif kind == "deployment":
            cluster.replicas = {it: n for it, n in cluster.replicas.items() if it != name}
        else:
            field = {"service": "selected"}.get(kind, kind)
            setattr(cluster, field, {"receipts": (), "latches": {}}.get(kind))
        self.has_deleted_latches |= kind == "latches"
        if kind == "latches" and cluster.status.uid != cluster.uid:
            self.witness.held = {}

    @operation(surviving=[False, True, True])
    def recreate(self, surviving):
        self.cluster.recreate(surviving=surviving)
        self.after_deletion()

    @operation()
    def back_up(self):
        kept = ("spec", "status", "annotations", "seals", "records", "receipts", "latches")
        self.backup = {name: copy.copy(getattr(self.cluster, name)) for name in kept}

    @operation(surviving=[False, True], with_status=[False, True], with_objects=[False, True])
    def restore(self, surviving, with_status, with_objects):
        """As backup tools do, it leaves alone an object that exists."""
        cluster, backup = self.cluster, self.backup
        if backup is None:
            return
        cluster.recreate(surviving=surviving, status=backup["status"] if with_status else None)
        cluster.spec, cluster.annotations = dict(backup["spec"]), dict(backup["annotations"])
        if with_objects:
            for name in ("seals", "records", "latches"):
                setattr(cluster, name, backup[name] | getattr(cluster, name))
            cluster.receipts = cluster.receipts or backup["receipts"]
        self.after_deletion()

    @operation(3, seconds=[0.5, 0.5, 4, 25, 25, 6000])
    def wait(self, seconds):
        for _ in range(3):
            self.tick(seconds=seconds)

    def after_deletion(self):
        """Whoever deletes both a release and its Latch has said their word."""
        witness = self.witness
        recorded = witness.holds_of(self.cluster.latches.values())
        if self.has_deleted_latches:
            witness.held = {
                key: highest(it, recorded[key])
                for key, it in witness.held.items()
                if key in recorded
            }
        witness.line = None
        witness.forget_events()

    def apply(self, **changes):
        cluster = self.cluster
        self.applied.append(
            {"bundle": cluster.spec["bundle"], "template": cluster.spec.get("template", {})}
        )
        cluster.spec, cluster.job = cluster.spec | changes, None
        cluster.rollback_follows_edit = False

    def running_revision(self):
        """The one in `spec`, if a person would be in no doubt that it is what runs."""
        cluster, status = self.cluster, self.cluster.status
        is_seen = status.progress and status.progress.revision == cluster.revision
        if not is_seen or status.uid != cluster.uid or cluster.annotations.keys() & set(COMMANDS):
            return None
        is_running = status.phase == "Canary" or status.holds("Promoted")
        return (
            cluster.revision
            if is_running and self.witness.ceiling(cluster.revision) is Rung.ENABLED
            else None
        )

    def pod_at(self, place):
        running = list(self.cluster.running.items())
        return [running[place % len(running)]] if running else []

    def play(self, passes):
        for stop_before in passes:
            self.tick(stop_before)

    def tick(self, stop_before=WHOLE, seconds=0.5):
        cluster = self.cluster
        cluster.now += timedelta(seconds=seconds)
        self.witness.before_pass()
        cluster.watch()
        if not cluster.is_unreadable:
            cluster.reconcile(stop_before)
            self.witness.after_pass(stop_before)
            self.seen["passes"] += 1
            self.has_deleted_latches &= stop_before <= Write.LATCHES
        cluster.run_pods()
        self.witness.serve()

    def end(self):
        """With every fault over, it settles."""
        cluster = self.cluster
        cluster.refuses_events = cluster.is_unreadable = False
        cluster.holds = ()
        for runtime in cluster.runtimes.values():
            runtime.hears = runtime.is_heard = True
            runtime.pace = "usual"
        quiet = 0
        for _ in range(60):
            before = cluster.status
            cluster.pairs.setdefault(cluster.plan.state.trial, PAIRS[0.5])
            self.tick(seconds=15)
            quiet = quiet + 1 if self.is_at_rest(before) else 0
            if quiet == 3:
                break
        assert quiet == 3, f"it does not settle: {cluster.status.message}"
        assert not cluster.annotations.keys() & set(COMMANDS)
        for name, runtime in cluster.running.items():
            if cluster.pods[name].revision in cluster.seals:
                assert runtime.rung is cluster.plan.desired.directives[name].rung
                assert not runtime.disk.unseen
        self.witness.all_is_in_order()
        self.witness.no_step_has_two_events()
        self.witness.no_event_is_lost()

    def is_at_rest(self, before):
        """Settled, or waiting for a person and saying so."""
        cluster, plan = self.cluster, self.cluster.plan
        if plan.summary.is_settled:
            return cluster.status == before
        is_descending = plan.state.ledger.is_descending
        is_held = (
            cluster.spec["canary"].get("paused")
            or cluster.spec.get("maxState", "ENABLED") != "ENABLED"
        )
        stall = plan.summary.status.holds("Stalled")
        cannot_scale = stall and stall.reason == "SealLost"
        is_moving = (
            is_descending
            or plan.state.awaits_seal_job
            or (plan.desired.placement.is_changing and not cannot_scale)
        )
        return bool(
            (stall or (is_held and not plan.summary.status.holds("Promoted"))) and not is_moving
        )


def run(seed, seen, say=lambda *_: None):
    """After each operation the operator often gets nothing done, or only part of a plan."""
    dice = random.Random(seed)
    history = History(seen, replicas=dice.randint(1, 3))
    for _ in range(STEPS):
        method, choices = dice.choice(OPERATIONS)
        arguments = {name: dice.choice(it) for name, it in choices.items()}
        passes = dice.choices([WHOLE] * 20 + list(Write), k=dice.choice([0, 1, 1, 2, 3]))
        say(history, method.__name__, arguments, passes)
        method(history, **arguments)
        history.play(passes)
        seen["steps"] += 1
    history.end()


def main(first, steps):
    seen, failures = Counter(), 0
    for seed in range(first, first + steps // STEPS):
        try:
            run(seed, seen)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:200]}", flush=True)
    print(*(f"{count:9}  {what}" for what, count in seen.most_common()), sep="\n")
    print(f"{failures:9}  histories that broke a promise")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
