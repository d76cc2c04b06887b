"""A stand-in cluster for the pure decision: it does what each plan says, one step at a time."""

import functools
import itertools
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.commands import acknowledgement
from specrelease_api.compatibility import SealResult
from specrelease_api.control import LocalDisable, Meter, Report
from specrelease_api.holds import Hold
from specrelease_api.ladder import Cause, Rung, Scope, Trigger, lowest
from specrelease_api.names import GROUP
from specrelease_api.release import ReleaseSpec
from specrelease_api.revisions import revision_in
from specrelease_api.status import ReleaseStatus
from specrelease_operator.decide import decide
from specrelease_operator.world import Deployment, Pod, SealJob, World, known_revisions
from tests.api.samples import pace, pairs, receipt

ONE_STAGE = {"stages": [{"name": "full", "exposure": 25}]}
_release_id = functools.cache(release_id)


def bundle(depth=5, target="org/target", **more):
    return {"target": {"model": target}, "proposer": {"method": "ngram", "maxDepth": depth}} | more


@dataclass
class Cluster:
    spec: dict = field(default_factory=dict)
    status: ReleaseStatus = field(default_factory=ReleaseStatus)
    now: datetime = datetime(2026, 1, 1, tzinfo=UTC)
    annotations: dict = field(default_factory=dict)
    pods: dict = field(default_factory=dict)
    replicas: dict = field(default_factory=dict)
    seals: dict = field(default_factory=dict)
    records: dict = field(default_factory=dict)
    latches: dict = field(default_factory=dict)
    uid: str = "first."
    rollback_follows_edit: bool = True
    other_key: set = field(default_factory=set)
    """Revisions whose Deployments have one."""
    receipts: tuple = ()
    pairs: dict = field(default_factory=dict)
    selected: str | None = None
    job: SealJob | None = None
    events: list = field(default_factory=list)
    log: list = field(default_factory=list)
    holds: tuple = ()
    vouches: bool = True
    notices: list = field(default_factory=list)
    plans: list = field(default_factory=list)

    # Faults to play.
    seal_answer: SealResult | None = None
    receipt_changes: dict = field(default_factory=dict)
    hardware: str = "cpu"
    image: str = "runtime:1"
    removes_annotations: bool = True
    problem: str | None = "CrashLoopBackOff"
    broken_revisions: set = field(default_factory=set)
    deaf_pods: set = field(default_factory=set)
    _numbers: itertools.count = field(default_factory=itertools.count)

    @property
    def revision(self):
        return self.in_spec.name

    @property
    def in_spec(self):
        return revision_in(self.spec, known_revisions(self.status, self.records, self.seals))

    @property
    def plan(self):
        return self.plans[-1]

    def apply(self, bundle_=None, **spec):
        self.spec = {"canary": ONE_STAGE} | self.spec | spec
        self.spec |= {"bundle": bundle_} if bundle_ else {}
        return self.settle()

    def annotate(self, **commands):
        self.annotations |= {f"{GROUP}/{name}": str(value) for name, value in commands.items()}
        return self.settle()

    def hold(self, type_, **more):
        self.holds += (Hold(name=f"Hold/{len(self.holds)}", type=type_, **more),)
        return self.settle()

    def lift_holds(self):
        self.holds = ()
        return self.settle()

    def measure(self, count, gain, **more):
        self.pairs[self.plan.state.trial] = pairs(count, gain, **more)
        self.keep_pace()
        return self.settle()

    def promote(self, bundle_, **spec):
        self.apply(bundle_, **spec)
        self.measure(10, gain=0.5)
        return self.revision

    def keep_pace(self):
        """Every pod that is timed, and was given no pace, runs as fast as the others."""
        for pod in list(self.pods.values()):
            if pod.report and pod.report.meter.paces == ():
                self.report(pod, meter=pod.report.meter.replace(paces=(pace(3, 50),)))

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self.settle()

    def pods_of(self, revision):
        return [pod for pod in self.pods.values() if pod.revision == revision]

    def report(self, pod, **changes):
        live = self.pods[pod.name]
        self.pods[pod.name] = replace(live, report=live.report.replace(**changes))

    def silence(self, pod, **changes):
        self.pods[pod.name] = replace(self.pods[pod.name], report=None, **changes)
        self.deaf_pods.add(pod.name)

    def count(self, pod, **counts):
        meter = self.pods[pod.name].report.meter
        added = {name: getattr(meter, name) + count for name, count in counts.items()}
        self.report(pod, meter=meter.replace(**added))

    def disable_locally(self, pod, trigger=Trigger.CORRECTNESS, scope=Scope.RELEASE, **more):
        epoch = self.pods[pod.name].report.disable_count + 1
        disable = LocalDisable(
            number=epoch,
            time=self.now.timestamp(),
            scope=scope,
            cause=Cause(
                trigger=trigger, reason_code="Injected", message="x", observed_value=3, **more
            ),
            state_before=Rung.ENABLED,
            state_after=Rung.TARGET_ONLY,
        )
        self.report(pod, rung=Rung.TARGET_ONLY, disable_count=epoch, disables=(disable,))

    def recreate(self, *, surviving=True, status=None):
        """The release is deleted and made again. Its Latches always survive."""
        self.uid, self.status = f"{next(self._numbers)}.", status or ReleaseStatus()
        self.annotations, self.job, self.pairs = {}, None, {}
        if not surviving:
            self.seals, self.records, self.receipts = {}, {}, ()
            self.replicas, self.selected = {}, None
            self.pods = {name: replace(pod, stopping=True) for name, pod in self.pods.items()}

    def lose_seal(self, revision):
        self.seals = {name: it for name, it in self.seals.items() if name != revision}
        self.records = {name: it for name, it in self.records.items() if name != revision}

    def condition(self, name):
        return next(c for c in self.status.conditions if c.type == name)

    def world(self):
        return World(
            name="chat",
            generation=1,
            spec=ReleaseSpec.model_validate(self.spec),
            # Through JSON, as if the operator had restarted.
            status=ReleaseStatus.model_validate(self.status.to_json()),
            in_spec=self.in_spec,
            uid=self.uid,
            rollback_follows_edit=self.rollback_follows_edit,
            latches=tuple(self.latches.values()),
            records=self.records,
            holds=self.holds,
            vouches=self.vouches,
            annotations=dict(self.annotations),
            seals=self.seals,
            seal_job=self.job,
            receipts=self.receipts,
            deployments={
                name: Deployment(count, has_other_key=name in self.other_key)
                for name, count in self.replicas.items()
            },
            pods=tuple(self.pods.values()),
            has_service=bool(self.replicas),
            selected=self.selected,
            pairs=self.pairs,
        )

    def settle(self, steps=16):
        for _ in range(steps):
            self.step()
        return self.status

    def step(self):
        self.now += timedelta(seconds=0.5)
        plan = decide(self.world(), self.now)
        self.plans.append(plan)
        ledger = plan.summary.status.ledger
        self.log += ledger.unwritten
        self.status = plan.summary.status.replace(
            unwritten_events=(), ledger=ledger.replace(unwritten=())
        )
        self.seals, self.receipts = plan.state.seals, plan.state.receipts
        self.records, self.latches = plan.desired.records, plan.state.latches
        self.replicas, self.selected = (
            plan.desired.placement.replicas,
            plan.desired.placement.selected,
        )
        self.other_key &= plan.desired.only_scaled
        self.events += plan.state.disable_events
        self.notices += plan.summary.notices
        if self.removes_annotations:
            self._remove_annotations(plan)
        self._run_job(plan.state.awaits_seal_job)
        for name, directive in plan.desired.directives.items():
            if name not in self.deaf_pods:
                self._obey(self.pods[name], directive)
        self._run_deployments(plan.desired.evictions)
        return plan

    def _remove_annotations(self, plan):
        patched = self.annotations | acknowledgement(plan.state.commands, self.annotations)
        self.annotations = {key: value for key, value in patched.items() if value is not None}

    def _run_job(self, wanted):
        if not wanted:
            self.job = None
            return
        written = Bundle.model_validate(self.spec["bundle"])
        sealed = SealResult(
            bundle=written.replace(runtime=written.runtime.replace(image=self.image))
        )
        fresh = SealJob(result=self.seal_answer or sealed, finished_at=self.now)
        self.job = self.job or fresh

    def _obey(self, pod, directive):
        if directive.seen is None:
            rung = lowest(pod.report.rung, directive.rung)
            return self.report(pod, rung=rung, stamp=directive.stamp)
        meter, trial = pod.report.meter, directive.grant.trial
        fresh = Meter(trial=trial, paces=() if directive.grant.timed else None)
        measured = receipt(pod.report.hardware, **self.receipt_changes)
        return self.report(
            pod,
            rung=directive.rung,
            stamp=directive.stamp,
            disables=(),
            meter=meter if meter.trial == trial else fresh,
            receipt=measured if directive.certify else None,
        )

    def release_id_of(self, pod):
        return _release_id(self.seals[pod.revision])

    def _can_start(self, pod):
        return pod.revision in self.seals and pod.revision not in self.broken_revisions

    def _run_deployments(self, evictions):
        for name, pod in list(self.pods.items()):
            if pod.stopping and name not in self.deaf_pods:
                del self.pods[name]
            elif name in evictions or pod.revision not in self.replicas:
                self.pods[name] = replace(pod, stopping=True)
            elif not pod.running and self._can_start(pod):
                report = Report(
                    release_id=self.release_id_of(pod),
                    boot_id=f"boot-{name}",
                    hardware=self.hardware,
                    rung=Rung.UNLOADED,
                )
                self.pods[name] = replace(
                    pod, running=True, ready=True, unready_since=None, problem=None, report=report
                )
        for revision, count in self.replicas.items():
            live = [pod for pod in self.pods_of(revision) if not pod.stopping]
            for pod in sorted(live, key=lambda pod: not pod.ready)[count:]:
                self.pods[pod.name] = replace(pod, stopping=True)
            for _ in range(count - len(live)):
                name = f"pod-{next(self._numbers)}"
                problem = self.problem if revision in self.broken_revisions else None
                self.pods[name] = Pod(
                    name, revision, self.now, False, False, unready_since=self.now, problem=problem
                )
