import pytest

from specrelease_api.compatibility import Flaw, SealResult
from specrelease_api.control import Mode
from specrelease_api.ladder import Rung
from specrelease_api.receipts import CorrectnessReport, DrillReport
from specrelease_api.status import Phase
from tests.api.samples import DIGEST, receipt
from tests.operator.stand_in import bundle

MISMATCH = Flaw(reason="TokenizerMismatch", field="proposer.model", message="another tokenizer")


def test_a_first_release_passes_each_phase_in_order(cluster):
    cluster.promote(bundle())
    phases = list(dict.fromkeys(plan.summary.status.phase for plan in cluster.plans))
    assert phases == [Phase.PENDING, Phase.CERTIFYING, Phase.CANARY, Phase.PROMOTED]
    assert cluster.status.state is Rung.ENABLED
    assert cluster.status.stable.release_id == cluster.status.release_id
    assert cluster.status.candidate is None


def test_a_settled_release_asks_for_no_write_and_no_timer(serving):
    before = serving.status
    assert serving.wait(3600) == before
    assert serving.plan.summary.is_settled
    assert serving.condition("Reconciling").status == "False"


def test_a_rejected_bundle_costs_no_pod_and_leaves_the_serving_one_alone(serving):
    pods = dict(serving.pods)
    serving.seal_answer = SealResult(faults=(MISMATCH,))
    status = serving.apply(bundle(2))
    assert (status.phase, status.message) == (Phase.REJECTED, "another tokenizer")
    assert serving.condition("Compatible").reason == "TokenizerMismatch"
    assert serving.condition("Stalled").status == serving.condition("Ready").status == "True"
    assert serving.pods == pods
    assert [notice.reason for notice in serving.notices].count("Rejected") == 1


def test_a_hub_that_is_down_is_reported_and_asked_again(cluster):
    cluster.seal_answer = SealResult(unavailable="the hub is down")
    assert "the hub is down" in cluster.apply(bundle()).message
    assert cluster.condition("Stalled").status == "False"
    assert "the hub is down" in cluster.wait(601).message
    assert cluster.condition("Stalled").status == "True"
    cluster.seal_answer = None
    assert cluster.wait(31).phase is Phase.CANARY


def test_editing_the_bundle_mid_canary_starts_over_with_the_old_candidate_gone(canary):
    old, attempt = canary.revision, canary.status.attempt
    canary.measure(9, gain=0.5)
    status = canary.apply(bundle(3))
    assert (status.attempt, status.progress.stages[-1].pairs) == (attempt + 1, 0)
    assert not canary.pods_of(old)
    assert old not in {revision.name for revision in status.revisions}
    assert not any(
        plan.desired.placement.replicas.get(old)
        and plan.desired.placement.replicas.get(canary.revision)
        for plan in canary.plans
    )


@pytest.mark.parametrize(
    ("edit", "new_attempt"),
    [
        ({"canary": {"stages": [{"name": "full", "exposure": 30}]}}, True),
        ({"canary": {"stages": [{"name": "full", "exposure": 25}], "gate": {"alpha": 0.1}}}, True),
        ({"canary": {"stages": [{"name": "full", "exposure": 25}], "paused": True}}, False),
        ({"replicas": 3}, False),
        ({"template": {"metadata": {"labels": {"team": "a"}}}}, False),
    ],
)
def test_only_new_rules_discard_the_evidence(canary, edit, new_attempt):
    attempt = canary.measure(9, gain=0.5).attempt
    status = canary.apply(**edit)
    assert status.attempt == attempt + new_attempt
    assert status.progress.stages[-1].pairs == (0 if new_attempt else 9)


def test_going_back_to_a_promoted_bundle_skips_the_stages(serving):
    first = serving.revision
    serving.promote(bundle(2))
    assert serving.status.revisions[-1].parent_release_id == serving.status.prior.release_id
    status = serving.apply(bundle(1))
    assert (status.phase, status.state) == (Phase.PROMOTED, Rung.ENABLED)
    assert (status.stable.revision, status.prior) == (first, None)


def test_the_same_release_spelt_another_way_is_not_tried_again(serving):
    release_id = serving.status.release_id
    status = serving.apply(bundle(1, controller={"policy": "adaptive"}))
    assert (status.phase, status.release_id, status.prior) == (Phase.PROMOTED, release_id, None)


def test_history_is_bounded(cluster):
    for depth in range(1, 7):
        cluster.promote(bundle(depth), rollout={"historyLimit": 2})
    assert len(cluster.status.revisions) == len(cluster.replicas) == 3


@pytest.mark.parametrize("right", [True, False])
def test_a_pinned_prior_release_must_be_the_one_that_serves(serving, right):
    pin = serving.status.release_id if right else DIGEST
    status = serving.apply(bundle(2, rollback={"priorReleaseId": pin}))
    assert status.phase is (Phase.CANARY if right else Phase.REJECTED)


@pytest.mark.parametrize(
    ("measured", "phase", "reason"),
    [
        ({"row_invariant": False}, Phase.REJECTED, "ProfileMismatch"),
        ({"kv_tokens": 8}, Phase.REJECTED, "ReserveTooSmall"),
        (
            {"drill": DrillReport(rungs=(Rung.DRAINING,), requests=1, failures=0, freed_bytes=0)},
            Phase.REJECTED,
            "RollbackUnproven",
        ),
        (
            {"correctness": CorrectnessReport(requests=4, failures=1, proposed=9, accepted=9)},
            Phase.ROLLED_BACK,
            "CertificationFailed",
        ),
    ],
)
def test_a_failed_certification_never_speculates_or_takes_traffic(serving, measured, phase, reason):
    stable, start = serving.revision, len(serving.plans)
    serving.receipt_changes = measured
    status = serving.apply(bundle(2))
    assert (status.phase, serving.condition("Stalled").reason) == (phase, reason)
    for plan in serving.plans[start:]:
        assert plan.desired.placement.selected == stable
        assert plan.summary.status.state is not Rung.ENABLED
    assert not serving.pods_of(serving.revision)
    assert len(serving.receipts) == 2, "the failed receipt is kept as evidence"


def test_a_new_hardware_class_serves_target_only_until_it_is_certified(serving):
    serving.hardware, serving.receipt_changes = "gpu", {"row_invariant": False}
    serving.apply(replicas=2)
    rungs = {pod.report.hardware: pod.report.rung for pod in serving.pods.values()}
    assert rungs == {"cpu": Rung.ENABLED, "gpu": Rung.TARGET_ONLY}
    assert "pods on gpu stay target-only" in serving.status.message
    serving.receipt_changes = {}
    serving.settle()
    assert {directive.grant.mode for directive in serving.plan.desired.directives.values()} == {
        Mode.ON
    }


@pytest.mark.parametrize("right", [True, False])
def test_a_bundle_that_pins_a_profile_runs_on_no_other(serving, right):
    digest = receipt().digests()["controller.profile"] if right else DIGEST
    pinned = bundle(1, controller={"profile": digest})
    start = len(serving.plans)
    status = serving.apply(pinned)
    assert status.phase is (Phase.CANARY if right else Phase.REJECTED)
    assert any(plan.desired.certifying for plan in serving.plans[start:]) is not right


@pytest.mark.parametrize(
    ("engine", "arguments", "variable"),
    [
        ("vllm", ["--hf-token", "hunter2"], "HF_TOKEN"),
        ("vllm", ["--hf_tok=hunter2"], "HF_TOKEN"),
        ("sglang", ["--admin-api-key", "hunter2"], "SPECRELEASE_API_KEY"),
        ("llama.cpp", ["-hft", "hunter2"], "HF_TOKEN"),
        ("llama.cpp", ["--api-key", "hunter2"], "LLAMA_API_KEY"),
    ],
)
def test_a_credential_in_args_is_refused_before_it_is_copied_anywhere(
    cluster, engine, arguments, variable
):
    status = cluster.apply(bundle(runtime={"engine": engine, "args": arguments}))
    assert status.phase is Phase.REJECTED and variable in status.message
    assert not any(plan.state.awaits_seal_job for plan in cluster.plans)
    assert "hunter2" not in str(status.to_json())
