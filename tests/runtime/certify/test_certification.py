import time
from dataclasses import replace

import pytest

from specrelease_api.ladder import LADDER, Rung
from specrelease_pod.permit import PermitMode
from specrelease_runtime.certify import certification as certification_module
from specrelease_runtime.certify.certification import Certifier
from specrelease_runtime.certify.prompts import PROMPTS
from specrelease_runtime.certify.surface import ProfileError, read_profile
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.ladder import Ladder
from tests.runtime.engines import decode_plainly, make_engine, make_proposer, make_request, start

BYTES = [list(prompt.encode()) for prompt in PROMPTS]


def begin(engine, load):
    ladder = Ladder(engine, load)
    while ladder.rung is not Rung.TARGET_ONLY:
        ladder.step_toward(Rung.TARGET_ONLY)
    return ladder, Certifier(engine.target, ladder, BYTES, tolerance=0)


def complete(certification, between=lambda: None):
    while certification.is_running:
        between()
        if not certification.step():
            time.sleep(0.001)
    return certification.receipt


def certify(model, proposer, depth=4, **settings):
    engine = make_engine(model, depth=depth, **settings)
    ladder, certification = begin(engine, lambda: make_proposer(proposer, engine.target))
    receipt = complete(certification)
    assert (certification.obstacle, ladder.rung) == (None, Rung.TARGET_ONLY)
    engine.target.pool.check([])
    return receipt


@pytest.mark.parametrize("algorithm", list(Algorithm))
@pytest.mark.parametrize("method", ["ngram", "draft", "perfect draft"])
def test_a_sound_bundle_passes_with_drafts_both_accepted_and_rejected(
    target_model, draft_model, method, algorithm
):
    proposer = {"ngram": "ngram", "draft": draft_model, "perfect draft": target_model}[method]
    receipt = certify(target_model, proposer, algorithm=algorithm, kv_tokens=None)
    assert receipt.correctness.failures == receipt.drill.failures == 0
    assert 0 < receipt.correctness.accepted < receipt.correctness.proposed
    assert receipt.drill.rungs == LADDER[1:5]
    assert receipt.kv_tokens >= receipt.kv_tokens_needed == 256 + 16 * 5
    points = read_profile(receipt.profile, receipt.hardware, receipt.profile.kernel_build)
    assert {(1, 0), (1, 1), (1, 4)} <= {(point.batch, point.depth) for point in points}


def test_a_bundle_with_no_proposer_is_certified_too(target_model):
    receipt = certify(target_model, None, depth=0)
    assert (receipt.correctness.failures, receipt.correctness.proposed) == (0, 0)
    assert (receipt.drill.rungs, receipt.drill.failures) == (LADDER[1:5], 0)


@pytest.mark.parametrize(
    "settings", [{"max_batch": 1}, {"max_context": 16}, {"kv_tokens": 48}, {"depth": 16}]
)
def test_the_tightest_limits_do_not_fail_a_sound_bundle(target_model, draft_model, settings):
    receipt = certify(target_model, draft_model, **settings)
    assert receipt.correctness.failures == receipt.drill.failures == 0


@pytest.mark.parametrize("flaw", ["accepts everything", "miscounts rows"])
def test_a_broken_verifier_fails_the_correctness_report(target_model, monkeypatch, flaw):
    kernels = type(target_model.kernels)
    accept = kernels.accept

    def broken(self, samples, branches):
        drafts = branches[0].drafts
        if flaw == "accepts everything":
            samples[: len(drafts)] = samples.new_tensor(drafts)
        first, *rest = accept(self, samples, branches)
        error = flaw == "miscounts rows" and bool(drafts)
        return [replace(first, kv_length=first.kv_length + error), *rest]

    monkeypatch.setattr(kernels, "accept", broken)
    assert certify(target_model, target_model).correctness.failures > 0


def test_live_requests_go_on_unchanged_meanwhile(target_model, draft_model):
    engine = make_engine(target_model, depth=4, kv_tokens=400)
    request = make_request(max_tokens=200)
    received = start(engine, request)

    def live_round():
        for output in engine.step(PermitMode.OFF).outputs:
            received[0].extend(output)

    _, certification = begin(engine, lambda: make_proposer(draft_model, engine.target))
    assert complete(certification, live_round).correctness.failures == 0
    tokens = received[0].tokens
    assert len(tokens) > 50
    assert tokens == decode_plainly(target_model, request).tokens[: len(tokens)]


def test_ending_it_at_any_point_returns_its_pages_and_leaves_speculation_off(target_model):
    engine = make_engine(target_model, depth=4)
    for steps in range(0, 140, 13):
        ladder, certification = begin(engine, lambda: make_proposer("ngram", engine.target))
        for _ in range(steps):
            if certification.is_running:
                certification.step()
        certification.close()
        assert not Rung.TARGET_ONLY.is_below(ladder.rung)
        assert ladder.engines == [engine]
        engine.target.pool.check([])


def test_past_its_time_budget_it_says_so_and_gives_no_receipt(target_model, monkeypatch):
    monkeypatch.setattr(certification_module, "BUDGET_SECONDS", 0)
    _, certification = begin(make_engine(target_model), lambda: None)
    assert complete(certification) is None
    assert "took more than" in certification.obstacle


def test_a_profile_from_elsewhere_is_refused(target_model):
    profile = certify(target_model, "ngram").profile
    for foreign, complaint in (
        (profile.replace(hardware="cuda-other"), "measured on cuda-other"),
        (profile.replace(kernel_build="sha256:other"), "kernels sha256:other"),
        (profile.replace(surface={"rounds": [{"batch": 1}]}), "not one that this engine wrote"),
    ):
        with pytest.raises(ProfileError, match=complaint):
            read_profile(foreign, profile.hardware, profile.kernel_build)
