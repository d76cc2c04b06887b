"""Stock engines, on a stand-in cluster with two kinds of pod that moves traffic by readiness."""

from dataclasses import dataclass, field, replace

import pytest

from specrelease_api.agent import AgentReport, Probe
from specrelease_api.blocks import Block, Pair
from specrelease_api.control import Meter, Mode, Report
from specrelease_api.findings import Verdict
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.status import Phase
from specrelease_operator.decide.placement import Bounds
from specrelease_operator.world import Deployment, Pod
from specrelease_pod.governor.turns import rung_of
from tests.api.samples import block
from tests.operator.stand_in import Cluster, bundle

CANARY = {"stages": [{"name": "full", "exposure": 25}], "gate": {"peakConcurrency": 1}}


def stock(depth=5, **more):
    return bundle(depth, runtime={"engine": "vllm"}, **more)


@dataclass
class StockCluster(Cluster):
    speculating: dict = field(default_factory=dict)
    answers: dict = field(default_factory=lambda: {False: "abcdefgh", True: "abcdefgh"})
    drafts: int = 40
    in_turn: bool = False
    target_only_starts: bool = True
    least_reached: int = 1000

    def world(self):
        counts = self.replicas.items()
        both = {
            name: Deployment(n, speculating=self.speculating.get(name, 0)) for name, n in counts
        }
        return replace(super().world(), deployments=both)

    def step(self):
        plan = super().step()
        reached = [it for it in self.pods.values() if self.selected in (None, it.revision)]
        self.least_reached = min(self.least_reached, sum(pod.serves for pod in reached))
        return plan

    def measure(self, count, gain, load=1):
        halves, lighter = [], {"requests": round(20 * load)}
        for index in range(count):
            ours = block(50 * (1 + gain) * (1 + 0.01 * (-1) ** index), load=load).replace(**lighter)
            halves.append(Pair(ended_at=30 * index, speculative=ours, baseline=Block()))
            halves.append(Pair(ended_at=30 * index, speculative=Block(), baseline=block(50)))
        self.pairs[self.plan.state.trial] = tuple(halves)
        self.keep_pace()
        return self.settle(40)

    def kinds(self, revision=None):
        pods = [pod.speculative for pod in self.pods_of(revision or self.revision)]
        return pods.count(False), pods.count(True)

    def _obey(self, pod, directive):
        grant, meter = directive.grant, pod.report.meter
        allowed = grant.mode is Mode.ON or (grant.mode is Mode.BLOCKS and self.in_turn)
        takes = not pod.speculative or (directive.rung is Rung.ENABLED and allowed)
        fresh = Meter(trial=grant.trial, paces=() if grant.timed else None)
        answers = [it.strip() or None for it in self.answers[pod.speculative]]
        drafts = self.drafts * pod.speculative
        probe = Probe(answers=answers, tokens_per_second=1, proposed=drafts, accepted=0)
        self.pods[pod.name] = replace(
            pod, ready=takes, unready_since=None if takes else pod.created_at
        )
        self.report(
            pod,
            rung=rung_of(directive.rung, speculative=pod.speculative, quiet=not pod.ready),
            meter=meter if meter.trial == grant.trial else fresh,
            agent=AgentReport(withheld=not takes, probe=probe if directive.certify else None),
        )

    def _run_deployments(self, evictions):
        assert not evictions
        self.speculating = self.plan.desired.placement.speculating
        for name, pod in list(self.pods.items()):
            if pod.stopping:
                del self.pods[name]
            elif not pod.running and (pod.speculative or self.target_only_starts):
                boot = {"release_id": self.release_id_of(pod), "boot_id": name, "hardware": "vllm"}
                self.pods[name] = replace(
                    pod, running=True, report=Report(**boot, rung=Rung.UNLOADED)
                )
        for revision, total in self.replicas.items():
            speculating = self.speculating.get(revision, 0)
            for kind, count in ((False, total - speculating), (True, speculating)):
                live = [pod for pod in self.pods_of(revision) if pod.speculative == kind]
                for pod in sorted(live, key=lambda pod: not pod.ready)[count:]:
                    self.pods[pod.name] = replace(pod, stopping=True)
                for _ in range(count - len(live)):
                    name = f"pod-{next(self._numbers)}"
                    self.pods[name] = Pod(name, revision, self.now, False, False, speculative=kind)


def promoted(replicas=2, **spec):
    cluster = StockCluster()
    cluster.apply(stock(), replicas=replicas, canary=CANARY, **spec)
    assert cluster.measure(10, gain=0.5).phase is Phase.PROMOTED
    cluster.least_reached = 1000
    return cluster


def test_a_canary_has_target_only_pods_beside_one_that_waits_for_its_turn():
    cluster = StockCluster()
    status = cluster.apply(stock(), replicas=2, canary=CANARY)
    assert (status.phase, status.state, cluster.kinds()) == (Phase.CANARY, Rung.ENABLED, (2, 1))
    assert "keeps the K" in cluster.condition("Limited").message

    plain, canary = (next(p for p in cluster.pods.values() if p.speculative == it) for it in (0, 1))
    cluster.count(plain, tokens=4000)
    cluster.wait(3600)
    grant = cluster.plan.desired.directives[canary.name].grant
    assert grant.allowance == 1000 and grant.pod_tokens_per_second == pytest.approx(0.55, abs=0.01)
    assert cluster.plan.desired.directives[plain.name].rung is Rung.TARGET_ONLY
    assert {cluster.condition(it).status for it in ("Reconciling", "Stalled")} == {"False"}


def test_our_own_runtime_has_no_caveats():
    assert "Limited" not in [it.type for it in Cluster().apply(bundle()).conditions]


@pytest.mark.parametrize(
    ("gain", "load", "phase", "words"),
    [
        (0.5, 1, Phase.PROMOTED, "promoted"),
        (-0.3, 1, Phase.DISABLED, "lowers goodput"),
        (0.24, 1, Phase.CANARY, "not surely above +25%"),
        (-0.14, 1, Phase.CANARY, "by which pods may differ"),
        (0.5, 0.6, Phase.CANARY, "60% of the target-only pods' load"),
    ],
)
def test_a_verdict_must_clear_what_another_pod_or_load_could_explain(gain, load, phase, words):
    cluster = StockCluster()
    cluster.apply(stock(), replicas=2, canary=CANARY)
    status = cluster.measure(10, gain, load)
    assert status.phase is phase and words in status.message
    assert cluster.kinds() == {Phase.PROMOTED: (0, 2), Phase.DISABLED: (2, 0)}.get(phase, (2, 1))


@pytest.mark.parametrize(
    ("plain", "speculative", "phase", "words"),
    [
        ("abcdefgh", "abcdefXY", Phase.CANARY, "stage full"),
        ("abcdefgh", "abcdWXYZ", Phase.DISABLED, "changed the output of 4 of 8"),
        ("abcdefgh", "abcdefg ", Phase.CERTIFYING, "a pod that speculates failed 1 of 8 requests"),
        ("abcdefg ", "abcdefgh", Phase.CERTIFYING, "a target-only pod failed 1 of 8 requests"),
    ],
)
def test_certification_compares_the_two_kinds_of_pod(plain, speculative, phase, words):
    cluster = StockCluster(answers={False: plain, True: speculative})
    status = cluster.apply(stock(), canary=CANARY)
    assert status.phase is phase and words in status.message


def test_a_request_that_fails_once_in_certification_latches_nothing():
    cluster = StockCluster(answers={False: "abcdefgh", True: "abcdefg "})
    assert not cluster.apply(stock(), canary=CANARY).latches
    cluster.answers[True] = "abcdefgh"
    assert cluster.settle().phase is Phase.CANARY


def test_a_certification_that_saw_no_draft_proves_nothing():
    cluster = StockCluster(drafts=0)
    assert cluster.apply(stock(), canary=CANARY).phase is Phase.CERTIFYING
    assert (cluster.condition("Stalled").reason, cluster.receipts) == ("NothingDrafted", ())


def test_a_receipt_holds_only_what_was_measured():
    cluster = StockCluster(answers={False: "abcdefgh", True: "abcdefgX"})
    cluster.apply(stock(), canary=CANARY)
    ((_, receipt),) = cluster.receipts
    assert receipt.to_json().keys() == {"releaseId", "hardware", "control", "correctness", "replay"}
    assert (receipt.correctness.differing, receipt.correctness.proposed) == (1, 40)
    assert "controller.profile" not in receipt.digests()


def test_a_shadow_stage_says_that_it_scored_nothing():
    stages = [{"name": "shadow", "exposure": 0}, *CANARY["stages"]]
    shadow, _ = StockCluster().apply(stock(), canary={"stages": stages}).progress.stages
    assert shadow.verdict is Verdict.PASS and "nothing was scored" in shadow.message


ROLLOUTS = [(1, {}), (2, {}), (8, {}), (4, {"maxSurge": 0, "maxUnavailable": 1})]


@pytest.mark.parametrize(
    ("replicas", "rollout", "rung"), [(*it, LADDER[4 - n]) for n, it in enumerate(ROLLOUTS)]
)
def test_a_rollback_replaces_the_pods_within_the_bounds(replicas, rollout, rung):
    cluster = promoted(replicas, rollout=rollout)
    assert cluster.kinds() == (0, replicas)
    bounds, since = Bounds.of(cluster.world().spec), len(cluster.plans)
    cluster.annotate(rollback=rung)
    assert cluster.settle().state is (Rung.TARGET_ONLY if rung is Rung.DRAINING else rung)
    assert cluster.kinds() == (replicas, 0)
    assert [event.state_after for event in cluster.events] == list(
        LADDER[1 : LADDER.index(rung) + 1]
    )
    assert cluster.least_reached >= bounds.least_serving
    placed = [it.desired.placement.replicas for it in cluster.plans[since:]]
    assert max(sum(it.values()) for it in placed) <= bounds.most_pods

    cluster.annotate(retry=cluster.status.attempt)
    assert (cluster.settle().state, cluster.kinds()) == (Rung.ENABLED, (0, replicas))
    assert cluster.least_reached >= bounds.least_serving


def test_pods_that_cannot_be_replaced_keep_serving_and_status_says_that_they_speculate():
    cluster = promoted()
    cluster.target_only_starts = False
    cluster.annotate(rollback="TARGET_ONLY")
    status = cluster.wait(300)
    assert (status.state, cluster.least_reached, cluster.events) == (Rung.ENABLED, 2, [])
    assert "its engine cannot stop speculating" in status.message


@pytest.mark.parametrize(("replicas", "rollout"), ROLLOUTS)
@pytest.mark.parametrize(("in_turn", "gain"), [(False, 0.5), (True, -0.3)])
def test_a_second_bundle_comes_and_goes_with_enough_pods_serving(replicas, rollout, in_turn, gain):
    cluster = promoted(replicas, rollout=rollout | {"keepPriorSeconds": 0})
    first, cluster.in_turn = cluster.revision, in_turn
    assert cluster.apply(stock(3)).phase is Phase.CANARY and min(cluster.kinds()) >= 1
    if cluster.measure(10, gain).phase is Phase.PROMOTED:
        assert gain > 0 and (cluster.kinds(), cluster.kinds(first)) == ((0, replicas), (0, 0))
        cluster.annotate(rollback="true")
    assert cluster.settle(32).phase is Phase.ROLLED_BACK
    assert (cluster.kinds(), cluster.kinds(first)) == ((0, 0), (0, replicas))
    assert [event.state_after for event in cluster.events] == list(LADDER[1:])
    assert cluster.least_reached >= Bounds.of(cluster.world().spec).least_serving
