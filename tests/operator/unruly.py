"""A stand-in cluster in which anything may be late, cut off or killed.

Its pods follow the protocol with the runtime's own classes, and keep the truth about what they
did, so that tests need not take the operator's word for it.
"""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from enum import IntEnum

from specrelease_api.control import Meter, Mode, Report
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import LADDER, Rung, lowest
from specrelease_operator.decide import decide
from specrelease_operator.manifests import Manifests
from specrelease_runtime.safety.holds import Holds
from specrelease_runtime.safety.orders import Orders
from specrelease_runtime.server.disables import Disables
from specrelease_runtime.server.state import PodState
from tests.api.samples import pace, receipt
from tests.operator.stand_in import Cluster

SILENCE_SECONDS = 10
_PACES = (pace(3, 50),)
RELEASE = {"metadata": {"name": "chat", "uid": "uid"}}


class Write(IntEnum):
    """What carrying out a plan does, in order. An operator may stop before any of them."""

    LOWER_PODS, RECORDS, EVENTS, STATUS, DIRECTIVES, ANNOTATIONS, WORKLOADS, NOTHING = range(8)


class Runtime:
    """A pod's container, and the connection to it."""

    def __init__(self, release_id):
        self.release_id, self.disk = release_id, Disables(None)
        self.raised = []
        self.boot()

    def boot(self):
        self.state = PodState(self.release_id, self.disk)
        self.orders = Orders(self.state.boot_id, self.disk.failure_epoch)
        self.holds = Holds(
            self.state.boot_id, self.disk.last_of_each_reason, self.disk.unseen_latch
        )
        self.rung, self.counts = Rung.UNLOADED, Counter()
        self.directives = deque()
        self.hears = self.is_heard = True
        self.heard_at = None

    def run(self, now):
        while self.hears and self.directives:
            directive = self.directives.popleft()
            if self.state.admit(directive):
                trial, self.orders = self.orders.grant.trial, self.orders.directed(directive, now)
                self.holds.hand_over(directive)
                self.counts = self.counts if trial == self.orders.grant.trial else Counter()
                self._follow_orders(now)
                if not self.is_heard:
                    break  # Nothing says that the next one arrives in the same instant.
        self.holds.lift(now, ())
        self._follow_orders(now)

    def serve(self, tokens):
        """Speculates as much as it may, and returns how many of the tokens that was."""
        grant = self.orders.grant
        unspent = grant.allowance - self.counts["speculated_tokens"]
        allowed = {Mode.ON: tokens, Mode.BLOCKS: max(min(tokens, unspent), 0)}.get(grant.mode, 0)
        speculated = allowed if self.rung is Rung.ENABLED else 0
        self.counts.update(requests=1, tokens=tokens, speculated_tokens=speculated)
        return speculated

    def trip(self, cause, now):
        epoch = self.orders.failure_epoch + 1
        if it := self.holds.take(cause, self.orders.triggers, epoch=epoch, rung=self.rung, now=now):
            self.orders = self.orders.disabled()
            self.raised.append(it)
            self.disk.add([it])
            self._follow_orders(now)

    def _follow_orders(self, now):
        goal = lowest(self.orders.goal(now), self.holds.ceiling)
        # Going up takes time, since the proposer must load.
        self.rung = LADDER[max(LADDER.index(goal), LADDER.index(self.rung) - 2)]
        paces = _PACES if self.orders.grant.timed else None
        report = Report(
            release_id=self.release_id,
            boot_id=self.state.boot_id,
            hardware="cpu",
            rung=self.rung,
            stamp=self.orders.stamp,
            suspended_for=self.holds.suspended_for,
            meter=Meter(trial=self.orders.grant.trial, paces=paces, **self.counts),
            receipt=receipt() if self.orders.certify else None,
        )
        self.state.confirm(report)


@dataclass
class UnrulyCluster(Cluster):
    runtimes: dict = field(default_factory=dict)
    """Also of pods that have gone."""
    stored_events: dict = field(default_factory=dict)
    refuses_events: bool = False
    term: int = 1

    @property
    def running(self):
        return {name: self.runtimes[name] for name, pod in self.pods.items() if pod.running}

    def replace_operator(self):
        """What the old one had sent is still on its way."""
        self.term += 1
        self.pairs = {}
        for name in self.running:
            self.pods[name] = replace(self.pods[name], report=None)

    def restart(self, name):
        self.runtimes[name].boot()
        self.pods[name] = replace(self.pods[name], report=None)

    def run_pods(self):
        self._run_deployments(())
        now = self.now.timestamp()
        for name, pod in self.pods.items():
            if pod.running and name not in self.runtimes:
                revision = next(it for it in self.status.revisions if it.name == pod.revision)
                self.runtimes[name] = Runtime(revision.release_id)
        for name, runtime in self.running.items():
            runtime.run(now)
            if runtime.is_heard:
                runtime.heard_at = now
                self.pods[name] = replace(self.pods[name], report=runtime.state.report)
            elif now - (runtime.heard_at or 0) > SILENCE_SECONDS:
                self.pods[name] = replace(self.pods[name], report=None)

    def reconcile(self, stop_before=Write.NOTHING):
        plan = decide(self.world(), self.now)
        self.plans = [plan]
        writes = (
            self._lower_pods,
            self._store_records,
            self._store_events,
            self._store_status,
            self._direct_pods,
            self._remove_annotations,
            self._converge,
        )
        for write in writes[:stop_before]:
            write(plan)

    def _lower_pods(self, plan):
        for name, full in plan.directives.items():
            if full.rung.is_below(self.pods[name].report.rung):
                self._send(name, full.only_lowering())

    def _store_records(self, plan):
        self.seals, self.receipts = self.seals | plan.seals, tuple(plan.receipts)

    def _store_events(self, plan):
        manifests = Manifests(RELEASE, plan.spec, "", None)
        for stored in self.status.unwritten_events if not self.refuses_events else ():
            event = DisableEventSpec.model_validate(stored)
            self.stored_events.setdefault(manifests.disable_event(event)["metadata"]["name"], event)

    def _store_status(self, plan):
        refused = self.status.unwritten_events if self.refuses_events else ()
        self.status = plan.status.replace(unwritten_events=refused + plan.status.unwritten_events)

    def _direct_pods(self, plan):
        for name, directive in plan.directives.items():
            self._send(name, directive)

    def _remove_annotations(self, plan):
        patched = self.annotations | plan.annotation_patch
        self.annotations = {key: value for key, value in patched.items() if value is not None}

    def _converge(self, plan):
        self.seals, self.replicas, self.selected = plan.seals, plan.replicas, plan.selected
        self._run_job(plan.wants_seal_job)
        for name in plan.evictions:
            self.pods[name] = replace(self.pods[name], stopping=True)

    def _send(self, name, directive):
        numbered = directive.replace(term=self.term, sequence=next(self._numbers))
        self.runtimes[name].directives.append(numbered)
