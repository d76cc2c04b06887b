"""A stand-in cluster in which anything may be late, cut off or killed.

Its pods follow the protocol with the runtime's own classes, and keep the truth about what they
did, so that tests need not take the operator's word for it.
"""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from enum import IntEnum

from specrelease_api.control import Directive, Meter, Mode, Report
from specrelease_api.ladder import LADDER, Rung, lowest
from specrelease_api.names import ROLLBACK
from specrelease_operator.act.outbox import disable_event_manifest
from specrelease_operator.decide import decide
from specrelease_operator.stop import Stop, stop_of
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.state import PodState
from specrelease_pod.governor.holds import Holds
from specrelease_pod.governor.orders import Orders
from tests.api.samples import pace, receipt
from tests.operator.stand_in import Cluster

SILENCE_SECONDS = 10
PACES = {"usual": (pace(3, 50),), "slow": (pace(3, 10),), "unmeasured": ()}
_RECEIPT = receipt()


class Write(IntEnum):
    """What carrying out a plan does, in order. An operator may stop before any of them."""

    LOWER_PODS, LATCHES, LIFTS, RECORDS, STATUS, DIRECTIVES, EVENTS, OUTBOX = range(8)
    ANNOTATIONS, WORKLOADS, NOTHING = 8, 9, 10


class Runtime:
    """A pod's container, and the connection to it."""

    def __init__(self, release_id, depth):
        """Each bundle has a depth of its own, which names it however it is sealed."""
        self.release_id, self.depth, self.disk = release_id, depth, Disables(None)
        self.pace = "usual"
        self.raised = []
        self.boot()

    def boot(self):
        self.state = PodState(self.release_id, self.disk)
        self.orders = Orders(self.state.boot_id, self.disk.stored.disable_count)
        self.holds = Holds(
            self.state.boot_id, self.disk.stored.last_of_each_reason, self.disk.stored.unseen_latch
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
        number = self.orders.disable_count + 1
        if it := self.holds.impose(
            cause, self.orders.triggers, number=number, rung=self.rung, now=now
        ):
            self.orders = self.orders.disabled()
            self.raised.append(it)
            self.disk.add([it])
            self._follow_orders(now)

    def _follow_orders(self, now):
        goal = lowest(self.orders.goal(now), self.holds.ceiling)
        # Going up takes time, since the proposer must load.
        self.rung = LADDER[max(LADDER.index(goal), LADDER.index(self.rung) - 2)]
        paces = PACES[self.pace] if self.orders.grant.timed else None
        report = Report(
            release_id=self.release_id,
            boot_id=self.state.boot_id,
            hardware="cpu",
            rung=self.rung,
            stamp=self.orders.stamp,
            suspended_for=self.holds.suspended_for,
            meter=Meter(trial=self.orders.grant.trial, paces=paces, **self.counts),
            receipt=_RECEIPT if self.orders.certify else None,
        )
        self.state.confirm(report)


@dataclass
class UnrulyCluster(Cluster):
    runtimes: dict = field(default_factory=dict)
    """Also of pods that have gone."""
    templates: dict = field(default_factory=dict)
    """What each revision's Deployment was last rendered from."""
    stored_events: dict = field(default_factory=dict)
    refuses_events: bool = False
    is_unreadable: bool = False
    """Then no pass gets as far as a plan."""
    stop: Stop = field(default_factory=Stop)
    term: int = 1

    @property
    def running(self):
        return {name: self.runtimes[name] for name, pod in self.pods.items() if pod.running}

    @property
    def behind_the_service(self):
        pods = self.pods.values() if self.replicas else ()
        return [pod for pod in pods if pod.serves and self.selected in (None, pod.revision)]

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
                depth = self.seals[pod.revision].proposer.max_depth
                self.runtimes[name] = Runtime(pod.report.release_id, depth)
        for name, runtime in self.running.items():
            runtime.run(now)
            if runtime.is_heard:
                runtime.heard_at = now
                self.pods[name] = replace(self.pods[name], report=runtime.state.report)
            elif now - (runtime.heard_at or 0) > SILENCE_SECONDS:
                self.pods[name] = replace(self.pods[name], report=None)

    def watch(self):
        """The emergency stop, which needs no pass."""
        fields = {"f:metadata": {"f:annotations": {f"f:{ROLLBACK}": {}}}}
        writes = [{"fieldsV1": fields}] * self.rollback_follows_edit
        metadata = {"annotations": self.annotations, "managedFields": writes}
        self.stop = stop_of(
            {"metadata": metadata, "spec": self.spec, "status": self.status.to_json()}
        ).under(self.holds)
        for name in self.running:
            report, ceiling = self.pods[name].report, self.stop.of(self.pods[name].revision)
            if report and ceiling.is_below(report.rung):
                self._send(
                    name, Directive(release_id=report.release_id, rung=ceiling, stamp=report.stamp)
                )

    def reconcile(self, stop_before=Write.NOTHING):
        plan = decide(self.world(), self.now)
        self.plans = [plan]
        writes = (
            self._lower_pods,
            self._set_latches,
            self._lift_latches,
            self._store_records,
            self._store_status,
            self._direct_pods,
            self._store_events,
            self._empty_outbox,
            self._remove_annotations,
            self._converge,
        )
        for write in writes[:stop_before]:
            write(plan)

    def _lower_pods(self, plan):
        for name, full in plan.desired.directives.items():
            if full.rung.is_below(self.pods[name].report.rung):
                self._send(name, full.only_lowering())

    def _set_latches(self, plan):
        self.latches = self.latches | plan.state.latches

    def _store_records(self, plan):
        self.seals, self.receipts = self.seals | plan.state.seals, tuple(plan.state.receipts)
        self.records = self.records | plan.desired.records

    def _lift_latches(self, plan):
        self.latches = dict(plan.state.latches)

    def _store_status(self, plan):
        self.status = plan.summary.status

    def _store_events(self, plan):
        release = {"metadata": {"name": "chat", "uid": self.uid}}
        for event in self.status.unwritten_events if not self.refuses_events else ():
            name = disable_event_manifest(release, event)["metadata"]["name"]
            self.stored_events.setdefault(name, event)

    def _empty_outbox(self, plan):
        if not self.refuses_events:
            ledger = self.status.ledger.replace(unwritten=())
            self.status = self.status.replace(unwritten_events=(), ledger=ledger)

    def _direct_pods(self, plan):
        for name, directive in plan.desired.directives.items():
            if (ceiling := self.stop.of(self.pods[name].revision)).is_below(directive.rung):
                directive = directive.replace(rung=ceiling).only_lowering()
            self._send(name, directive)

    def _converge(self, plan):
        made = plan.desired.records.keys() | self.replicas.keys()
        self.replicas = {
            name: count for name, count in plan.desired.placement.replicas.items() if name in made
        }
        self.seals, self.records, self.selected = (
            plan.state.seals,
            plan.desired.records,
            plan.desired.placement.selected,
        )
        self.templates = {name: record.template for name, record in plan.desired.records.items()}
        self._run_job(plan.state.awaits_seal_job)
        for name in plan.desired.evictions:
            self.pods[name] = replace(self.pods[name], stopping=True)

    def _send(self, name, directive):
        numbered = directive.replace(term=self.term, sequence=next(self._numbers))
        self.runtimes[name].directives.append(numbered)
