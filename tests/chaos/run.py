"""One run: clients, an engineer who keeps rolling out and back, and faults at random.

Run it as below, or as `make chaos`.

    python -m tests.chaos --seed 7 --faults 50 --out runs

Each seed starts a sandbox with the chart, and two pods of the built-in engine on a tiny checkpoint.
Two clients stream through Traefik while a script keeps editing the bundle and the template,
reverting, promoting, rolling back and retrying. Faults overlap, but each kind rests between uses,
so that rollouts advance. The seed fixes the dice, not the timing.
"""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from hack.support.kubectl import StepFailed, wait_for
from hack.support.traffic import Ask, Stream
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.drill import TOKEN_VARIABLE
from specrelease_api.ladder import Rung
from specrelease_api.names import API_VERSION, COMMANDS, PROMOTE, RETRY, ROLLBACK
from specrelease_api.pod import CONTROL_PORT
from specrelease_api.reasons import Reason
from specrelease_api.status import Phase, ReleaseStatus
from tests.chaos import objects
from tests.chaos.checks import the_release_converges
from tests.chaos.probes import DRILL_TOKEN, OURS, SYSTEM, UNREACHABLE, Probes, is_serving
from tests.chaos.record import Fault, Record, Reply

NAME = "chaos"
EXPOSURE = 25
_CLIENTS, _PROMPTS, _TOKENS = 2, 3, 96
_LOOK_SECONDS = 1
_CANARY_SECONDS = 90
_CONVERGE_SECONDS = 180


def _template(**variables):
    variables[TOKEN_VARIABLE] = DRILL_TOKEN
    env = [{"name": name, "value": value} for name, value in variables.items()]
    return {"spec": {"containers": [{"name": "runtime", "env": env}]}}


def spec(model):
    """The draft is the target, so nearly every token made while speculating shows in `usage`."""
    up = {"name": "up", "query": 'sum(up{pod=~"$candidatePods"})', "min": 0}
    return {
        "bundle": {
            "target": {"model": model},
            "proposer": {"method": "draft", "model": model, "maxDepth": 3},
            "controller": {"policy": "fixed_k"},
            "runtime": {"maxBatch": 2},
        },
        "replicas": 2,
        "rollout": {"maxSurge": 1, "maxUnavailable": 0, "rungDeadlineSeconds": 15},
        # No model this small gains from speculation, so only the engineer ends a stage.
        "canary": {
            "stages": [{"name": "full", "exposure": EXPOSURE, "durationSeconds": 3600}],
            "gate": {"blockSeconds": 0.5, "blockDecodeTimes": 0, "looks": [640]},
            "prometheus": {"intervalSeconds": 1, "checks": [up]},
            "holdbackPercent": 0,
        },
        "triggers": {
            "performance": {"dwellSeconds": 86400, "minStabilityMargin": 0},
            "recovery": {"backoffSeconds": 2, "maxBackoffSeconds": 2, "latchAfter": 100},
            "maxPodEventsPerHour": 200,
        },
        "template": _template(),
    }


class Run:
    def __init__(self, sandbox, seed, say):
        self.record = Record(EXPOSURE)
        self._sandbox, self._seed, self._say = sandbox, seed, say
        self._probes, self._faults = Probes(sandbox, NAME), sandbox.faults
        self._calm, self._over = threading.Event(), threading.Event()
        self._status, self._pods = ReleaseStatus(), []
        self._led_seconds = 0
        self._bundles, self._earlier = itertools.count(1), []

    def play(self, model, faults, gap):
        with ThreadPoolExecutor(64) as pool:
            try:
                self._begin(model)
                tasks = [pool.submit(self._keep_looking)]
                tasks += [pool.submit(self._keep_asking, it) for it in range(_CLIENTS)]
                engineer = pool.submit(self._keep_rolling)
                injections = [pool.submit(it) for it in self._schedule(faults, gap)]
                self._calm.set()
                for task in (engineer, *injections):
                    task.result()
                self._say("the faults are over")
                with suppress(StepFailed):  # The check says what is missing.
                    wait_for("the release", self._has_converged, _CONVERGE_SECONDS)
            finally:
                self._calm.set()
                self._over.set()
                with suppress(*UNREACHABLE):  # Then the check finds them all lost.
                    specs = (event["spec"] for event in self._probes.events())
                    self.record.events = list(map(DisableEventSpec.model_validate, specs))
            for task in tasks:
                task.result()

    def _begin(self, model):
        """One release, promoted, whose answers were first taken with speculation ruled out."""
        release = {
            "apiVersion": API_VERSION,
            "kind": "SpeculativeRelease",
            "metadata": {"name": NAME},
            "spec": spec(str(model)) | {"maxState": Rung.TARGET_ONLY},
        }
        self._probes.call("POST", f"{OURS}/speculativereleases", release)
        wait_for("a pod", lambda: self._look() and self._status.holds("Ready"))
        self._url = self._sandbox.url(NAME)
        for prompt in range(_PROMPTS):
            reply = wait_for("an answer", partial(self._answer, prompt))
            assert not reply.speculated
            self.record.at_depth_zero[prompt] = reply.text
        self._command(PROMOTE)
        self._probes.patch({"spec": {"maxState": Rung.ENABLED}})
        wait_for("promotion", lambda: self._look() and self._status.state is Rung.ENABLED)

    def _answer(self, prompt):
        began = time.time()
        it = Stream(Ask(prompt, _TOKENS)).run(self._url, NAME)
        tokens, speculated = _TOKENS if it.served_by else 0, it.accepted + it.rejected
        reply = Reply(
            began, it.ended_at, prompt, it.served_by, it.text, tokens, speculated, it.error
        )
        self.record.replies += [reply] if prompt in self.record.at_depth_zero else []
        return None if reply.error else reply

    def _keep_asking(self, client):
        dice = random.Random(f"{self._seed} client {client}")
        while not self._over.wait(dice.uniform(0, 0.3)):
            self._answer(dice.randrange(_PROMPTS))

    def _look(self):
        with suppress(*UNREACHABLE):
            stored = self._probes.stored()
            status = ReleaseStatus.model_validate(stored["status"])
            if status.uid != stored["metadata"]["uid"]:
                return False
            if (status.phase, status.state) != (self._status.phase, self._status.state):
                self._say(f"{status.phase} at {status.state}")
            self._status = status
            self.record.statuses.append((time.time(), status))
            self._pods = self._probes.pods()
            return True

    def _keep_looking(self):
        while not self._over.wait(_LOOK_SECONDS):
            with suppress(*UNREACHABLE):
                self._led_seconds += _LOOK_SECONDS * bool(self._look() and self._probes.is_led())
            self.record.scrapes += self._scrape(self._pods)

    def _scrape(self, pods):
        scrapes = []
        for pod in pods:
            with suppress(*UNREACHABLE):
                scrapes.append(self._probes.scrape(pod["metadata"]["name"]))
        return scrapes

    def _keep_rolling(self):
        dice = random.Random(f"{self._seed} engineer")
        while not self._calm.is_set():
            with suppress(*UNREACHABLE):
                self._take_a_step(dice)
            self._calm.wait(dice.uniform(3, 9))

    def _take_a_step(self, dice):
        status, roll = self._status, dice.random()
        if not self._is_answered() or status.phase in (Phase.PENDING, Phase.CERTIFYING):
            return
        if status.phase is Phase.CANARY and not self._has_been_exposed(status):
            return
        if dice.random() < 0.35:
            dice.choice([self._revert, self._revert, self._edit_the_template])(dice)
        elif status.phase in (Phase.DISABLED, Phase.ROLLED_BACK) and roll < 0.85:
            self._command(RETRY)
        elif status.phase is Phase.CANARY and roll < 0.3:
            self._command(PROMOTE)
        elif status.phase is Phase.CANARY or (status.prior and roll < 0.6):
            self._command(ROLLBACK, dice.choice(["target-only", "target-only", "unloaded", "true"]))
        else:
            verifier = {"auditPercent": 1 + next(self._bundles) / 100}
            self._edit("a new bundle", {"spec": {"bundle": {"verifier": verifier}}})

    def _edit(self, what, patch):
        self._say(what)
        self.record.edits.append(what)
        spec = self._probes.stored()["spec"]
        bundle = {"verifier": spec["bundle"].get("verifier")}
        self._earlier.append({"bundle": bundle, "template": spec["template"]})
        self._probes.patch(patch)

    def _revert(self, dice):
        if not self._earlier:
            self._edit_the_template(dice)
            return
        patch = {"spec": dice.choice(self._earlier[-3:])}
        if dice.random() < 0.5:
            self._edit("a revert", patch)
        else:
            self._edit(
                "a revert with a rollback",
                patch | {"metadata": {"annotations": {ROLLBACK: "true"}}},
            )

    def _edit_the_template(self, _):
        template = _template(SETTING=str(next(self._bundles)))
        self._edit("a template edit", {"spec": {"template": template}})

    def _has_been_exposed(self, status):
        """A canary takes a while to earn its first block, and until then proves nothing."""
        start = status.progress.stages[0].started_at.timestamp()
        replies = (it for it in self.record.replies if it.release_id == status.release_id)
        drafted = sum(it.began > start and it.speculated > 0 for it in replies)
        return drafted >= 3 or time.time() > start + _CANARY_SECONDS

    def _is_answered(self):
        stored = self._probes.stored()
        self._status = status = ReleaseStatus.model_validate(stored["status"])
        waiting = stored["metadata"].get("annotations", {}).keys() & set(COMMANDS)
        return not waiting and status.observed_generation == stored["metadata"]["generation"]

    def _command(self, annotation, value=None):
        value = value or str(self._status.attempt)
        self._say(f"{annotation}={value}")
        self.record.commands.append((time.time(), annotation, self._status.release_id))
        self._probes.patch({"metadata": {"annotations": {annotation: value}}})

    def _has_converged(self):
        with suppress(*UNREACHABLE):
            if not (self._is_answered() and self._look()):
                return False
            if self._status.phase is Phase.CANARY and not self._status.progress.skip_stages:
                self._command(ROLLBACK, "true")
                return False
            self.record.serving_at_end = self._scrape(filter(is_serving, self._pods))
            return not any(the_release_converges(self.record, Counter())) and self._answer(0)

    def _schedule(self, count, gap):
        """Faults overlap, but each kind rests for some seconds in which the operator can work.

        Otherwise it would never be up for long enough to roll anything out.
        """
        kinds = {
            self._kill_operator: ("leader", 18),
            self._pause_operator: ("leader", 12),
            self._kill_api_server: ("api", 45),
            self._kill_prometheus: ("prometheus", 8),
            self._kill_pod: ("pod", 18),
            self._cut_pod_off: ("cut", 1),
            self._break_speculation: ("drill", 3),
            self._delete_an_object: ("objects", 4),
            self._make_the_release_again: ("objects", 12),
            self._break_an_object: ("objects", 8),
        }
        dice = random.Random(f"{self._seed} faults")
        rests_until = {group: dice.uniform(0, seconds) for group, seconds in kinds.values()}
        injected_at = time.time()
        while len(self.record.faults) < count and time.time() < injected_at + _CONVERGE_SECONDS:
            time.sleep(dice.uniform(0, 2 * gap))
            if rested := [k for k, v in kinds.items() if rests_until[v[0]] <= self._led_seconds]:
                inject, injected_at = dice.choice(rested), time.time()
                group, seconds = kinds[inject]
                rests_until[group] = self._led_seconds + seconds
                yield partial(self._try, inject, random.Random(dice.random()))

    def _try(self, inject, dice):
        """A fault whose target is not there does not count."""
        with suppress(*UNREACHABLE, IndexError):
            inject(dice)

    def _note(self, kind, killed=None):
        status = self._status
        during = "rollout"
        if status.phase in (Phase.DISABLED, Phase.ROLLED_BACK) or status.ledger.is_descending:
            during = "rollback"
        elif status.phase is Phase.PROMOTED and not status.holds("Reconciling"):
            during = "steady service"
        self.record.faults.append(Fault(kind, time.time(), during, killed))
        self._say(f"  fault {len(self.record.faults)}: {kind}")

    def _some_pod(self, dice):
        return dice.choice(self._scrape(self._pods))

    def _kill_operator(self, _):
        self._faults.kill(f"{SYSTEM}/{self._probes.leader()}")
        self._note("leader killed")

    def _pause_operator(self, dice):
        with self._faults.paused(f"{SYSTEM}/{self._probes.leader()}"):
            self._note("leader paused")
            time.sleep(dice.uniform(2, 14))

    def _kill_api_server(self, _):
        self._faults.kill("kube-apiserver")
        self._note("API server killed")

    def _kill_prometheus(self, _):
        self._faults.kill("prometheus")
        self._note("Prometheus killed")

    def _kill_pod(self, dice):
        pod = self._some_pod(dice)
        self._faults.kill(f"default/{pod.pod}")
        self._note("pod killed", pod.release_id)

    def _cut_pod_off(self, dice):
        pod, one_way = self._some_pod(dice).pod, dice.random() < 0.5
        # A second cut of the same pod is refused. Some outlast the deadline for a rung.
        with self._faults.cut(f"default/{pod}", CONTROL_PORT, one_way=one_way):
            self._note("pod cut off")
            self._calm.wait(dice.choice([1, 2, 3, 5, 20]))

    def _break_speculation(self, dice):
        pod = dice.choice([it for it in self._scrape(self._pods) if it.rung is Rung.ENABLED]).pod
        reason = Reason.INVALID_VERDICT if dice.random() < 0.15 else Reason.PROPOSER_FAILED
        if disable := self._probes.drill(pod, reason):
            self.record.disables.append((pod, disable))
            self._note("speculation broken in a pod")

    def _delete_an_object(self, dice):
        objects.delete_one(self._probes, dice)
        self._note("object deleted")

    def _make_the_release_again(self, dice):
        with_status = dice.random() < 0.5
        self.record.deleted.append(
            objects.orphan_and_make_again(self._probes, with_status=with_status)
        )
        self._note("release restored" if with_status else "release made again")

    def _break_an_object(self, dice):
        objects.make_unreadable(self._probes, dice.uniform(2, 8))
        self._note("object unreadable")
