"""A stock engine with a shim, on a stand-in cluster whose Deployment rolls when its shim goes."""

from dataclasses import dataclass, field, replace

import pytest

from specrelease_api.agent import AdapterDrafts, Probe
from specrelease_api.blocks import Day, PodDemand
from specrelease_api.control import Mode
from specrelease_api.ladder import LADDER, Rung, highest
from specrelease_api.receipts import ControlName, DrillReport, probed_receipt, refusal_receipt
from specrelease_api.status import Phase
from specrelease_operator.cluster.conditions import problem_of
from specrelease_operator.decide.control import control_of
from tests.operator.decide.test_stock import CANARY, StockCluster
from tests.operator.stand_in import Cluster, bundle

PROBE = Probe(answers=tuple("abcdefgh"), tokens_per_second=1, proposed=9, accepted=5)


def shimmed(depth=5, control="auto"):
    return bundle(depth, runtime={"engine": "vllm", "control": control})


@dataclass
class ShimCluster(StockCluster):
    floor: Rung = Rung.UNLOADED
    refusal: str | None = None
    last_words: str | None = None
    """Of an engine that does not start with a shim."""
    frees: bool = False
    with_shim: dict = field(default_factory=dict)
    """By pod."""
    measure = Cluster.measure

    def _obey(self, pod, directive):
        if not self.with_shim[pod.name]:
            return super()._obey(pod, directive)
        if self.frees and (directive.rung is Rung.UNLOADED or pod.report.proposer_is_gone):
            return self.report(
                pod, rung=Rung.UNLOADED, stamp=directive.stamp, proposer_is_gone=True
            )
        Cluster._obey(self, pod, directive.replace(rung=highest(directive.rung, self.floor)))
        sealed, rungs = self.seals[pod.revision], LADDER[: LADDER.index(self.floor) + 1]
        drill = DrillReport(rungs=rungs, requests=1, failures=0, freed_bytes=0)
        receipt = probed_receipt(sealed, PROBE, PROBE).replace(control="Live", drill=drill)
        receipt = refusal_receipt(sealed, self.refusal) if self.refusal else receipt
        self.pods[pod.name] = replace(self.pods[pod.name], ready=not self.refusal)
        return self.report(
            pod, obstacle=self.refusal, receipt=receipt if directive.certify else None
        )

    def _run_deployments(self, evictions):
        super()._run_deployments(evictions)
        state, mark = self.plan.state, None
        for pod in list(self.pods.values()):
            control = control_of(state, state.seals[pod.revision])
            wanted = control.has_shim(state, state.revisions[pod.revision])
            restarted_at = state.revisions[pod.revision].restarted_at
            mark = restarted_at and restarted_at.isoformat()
            if pod.name not in self.with_shim:
                pod = self.pods[pod.name] = replace(pod, restart_mark=mark)
            if self.with_shim.setdefault(pod.name, wanted) != wanted:
                self.pods[pod.name] = replace(pod, stopping=True)
            elif self.last_words and wanted:
                problem = problem_of(crashing(self.last_words))
                self.pods[pod.name] = replace(pod, running=False, report=None, problem=problem)
        outdated = [it for it in self.pods.values() if it.restart_mark != mark and self.frees]
        if outdated and all(it.ready for it in self.pods.values()):  # One at a time.
            self.pods[outdated[0].name] = replace(outdated[0], stopping=True)


def crashing(last_words):
    container = {
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"message": "INFO a line of its log\n" * 80 + last_words}},
    }
    return {"status": {"containerStatuses": [container]}}


def promoted(**faults):
    cluster = ShimCluster(**faults)
    cluster.promote(shimmed(), replicas=2, canary=CANARY)
    assert cluster.status.phase is Phase.PROMOTED
    return cluster


def test_it_is_certified_and_promoted_with_no_spare_pod_and_is_called_live_only_then():
    cluster = promoted()
    assert len(cluster.with_shim) == 2 and all(cluster.with_shim.values())
    assert [receipt.control for _, receipt in cluster.receipts] == [ControlName.LIVE]
    for plan in cluster.plans:
        limited = next(it for it in plan.summary.status.conditions if it.type == "Limited")
        assert ("is switched live" in limited.message) == bool(plan.state.receipts)
        modes = {it.grant.mode for it in plan.desired.directives.values()}
        assert plan.state.receipts or modes <= {Mode.OFF}
    assert all(it.grant.holdback_percent for it in cluster.plan.desired.directives.values())


@pytest.mark.parametrize(("has_day", "phase"), [(False, Phase.CANARY), (True, Phase.PROMOTED)])
def test_the_peak_is_the_batch_cap_only_until_a_pod_has_served_for_a_day(has_day, phase):
    cluster = ShimCluster()
    capped = bundle(5, runtime={"engine": "vllm", "control": "auto", "maxBatch": 64})
    cluster.apply(capped, canary={"stages": CANARY["stages"]})
    day = Day(demand=PodDemand(request_seconds=9, weights={0: 9}), peak=1)
    for pod in list(cluster.pods.values()) * has_day:
        cluster.report(pod, meter=pod.report.meter.replace(day=day))
    assert cluster.measure(10, gain=0.5).phase is phase


@pytest.mark.parametrize(
    ("proposer", "seconds"),
    [({"method": "ngram"}, 180), ({"method": "draft", "model": "org/draft"}, 600)],
)
def test_the_forecast_knows_that_a_model_proposer_s_blocks_are_whole(proposer, seconds):
    cluster = ShimCluster()
    stages = [{"name": "full", "exposure": 50}]
    cluster.apply(shimmed() | {"proposer": proposer}, canary={"stages": stages})
    cluster.count(next(iter(cluster.pods.values())), tokens=100)
    assert cluster.settle().progress.stages[-1].remaining_seconds == seconds


def test_a_shadow_stage_passes_and_says_that_it_scored_nothing():
    cluster, stages = ShimCluster(), [{"name": "shadow", "exposure": 0}, *CANARY["stages"]]
    status = cluster.apply(shimmed(), canary=CANARY | {"stages": stages})
    assert status.stage == "full", status.message
    assert "nothing was scored" in status.progress.stages[0].message


@pytest.mark.parametrize("floor", [Rung.TARGET_ONLY, Rung.PROPOSER_QUIESCED, Rung.UNLOADED])
def test_only_a_rung_below_the_certified_one_replaces_pods_and_a_retry_brings_them_back(floor):
    cluster = promoted(floor=floor)
    pods = set(cluster.pods)
    assert ("replaces pods" in cluster.condition("Limited").message) == (floor is not Rung.UNLOADED)
    assert cluster.annotate(rollback=floor).state is floor
    assert cluster.wait(600).state is floor and set(cluster.pods) == pods

    assert cluster.annotate(rollback=Rung.UNLOADED).state is Rung.UNLOADED
    assert (set(cluster.pods) == pods) == (floor is Rung.UNLOADED)
    assert [it.state_after for it in cluster.events] == list(LADDER[1:5])

    cluster.annotate(retry=cluster.status.attempt)
    assert all(cluster.with_shim[name] for name in cluster.pods)


def test_a_harmful_candidate_leaves_without_first_being_replaced_or_waiting_to_unload():
    cluster = promoted(floor=Rung.PROPOSER_QUIESCED)
    cluster.apply(shimmed(2))
    assert cluster.measure(10, gain=-0.5).phase is Phase.ROLLED_BACK
    assert all(cluster.with_shim.values())


def test_a_refusal_leads_to_restart_with_its_reason_and_latches_nothing():
    cluster = ShimCluster(refusal="its shim did not answer")
    cluster.apply(shimmed(), replicas=1, canary=CANARY)
    status = cluster.settle()
    assert status.phase is Phase.CANARY and not status.latches
    assert cluster.kinds() == (1, 1) and not any(cluster.with_shim[it] for it in cluster.pods)
    assert cluster.condition("Limited").message.endswith("because its shim did not answer")
    sizes = [it.desired.placement.replicas.get(cluster.revision) for it in cluster.plans]
    assert 0 in sizes[sizes.index(1) :]  # The pod that failed gave up its device first.
    decided = {(it.control, it.why_not_live) for _, it in cluster.receipts}
    assert decided == {(ControlName.RESTART, "its shim did not answer")}


def test_pods_that_freed_their_proposer_in_place_are_replaced_once_for_each_retry():
    cluster = promoted(frees=True)
    for retries in (1, 2):
        pods = set(cluster.pods)
        assert cluster.annotate(rollback=Rung.UNLOADED).state is Rung.UNLOADED
        assert cluster.wait(600).state is Rung.UNLOADED and set(cluster.pods) == pods
        cluster.annotate(retry=cluster.status.attempt)
        assert cluster.settle().state is Rung.ENABLED and not pods & set(cluster.pods)
        assert sum(it.reason == "Reloading" for it in cluster.notices) == retries


BLAMING = [
    "its shim failed with ImportError: cannot import name 'AsyncScheduler'",
    "unrecognized arguments: --worker-extension-cls specrelease_pod.shim.vllm.Worker",
]


@pytest.mark.parametrize("last_words", BLAMING)
def test_an_engine_that_does_not_start_with_the_shim_falls_back_to_restart(last_words):
    cluster = ShimCluster(last_words=last_words)
    cluster.apply(shimmed(), replicas=1, canary=CANARY)
    assert cluster.settle().phase is Phase.CANARY and cluster.kinds() == (1, 1)
    assert cluster.condition("Limited").message.endswith(last_words)
    sizes = [it.desired.placement.replicas.get(cluster.revision) for it in cluster.plans]
    assert 0 in sizes[sizes.index(1) :]


@pytest.mark.parametrize("last_words", BLAMING)
def test_under_live_it_stalls_at_once_and_says_why(last_words):
    cluster = ShimCluster(last_words=last_words)
    cluster.apply(shimmed(control="live"), replicas=1, canary=CANARY)
    stalled = cluster.condition("Stalled")
    assert stalled.status == "True" and last_words in stalled.message
    assert "runtime.control is live" in stalled.message and not cluster.receipts


@pytest.mark.parametrize(
    "last_words",
    [
        "Using custom scheduler class specrelease_pod.shim.vllm.scheduler\nValueError: no memory",
        "usage: vllm [--scheduler-cls CLS]\nvllm: error: unrecognized arguments: --typo",
    ],
)
def test_an_engine_that_fails_for_its_own_reason_gives_its_last_words(last_words):
    cluster = ShimCluster(last_words=last_words)
    status = cluster.apply(shimmed(), replicas=1, canary=CANARY)
    assert last_words.splitlines()[-1] in status.message and not cluster.receipts


def test_a_seal_that_names_no_control_has_no_shim():
    cluster = ShimCluster()
    cluster.apply(bundle(runtime={"engine": "vllm"}), replicas=1, canary=CANARY)
    assert cluster.kinds() == (1, 1) and not any(cluster.with_shim.values())


def test_status_gives_each_adapter_s_acceptance_over_all_pods():
    cluster, adapters = ShimCluster(), {"lora": [{"name": it, "model": "/a"} for it in "ab"]}
    cluster.promote(shimmed() | {"adapters": adapters}, replicas=2, canary=CANARY)
    assert cluster.status.adapters is None
    for pod, drafted in zip(list(cluster.pods.values()), (10, 30), strict=True):
        counts = [AdapterDrafts(name=it, drafted=drafted, accepted=10) for it in ("a", "unsealed")]
        cluster.report(pod, adapters=tuple(counts))
    status = cluster.apply(shimmed() | {"adapters": adapters}, replicas=2, canary=CANARY)
    assert [(it.name, it.acceptance_percent) for it in status.adapters] == [("a", 50)]
