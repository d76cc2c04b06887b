import math
from dataclasses import replace

import pytest

from hack.support.tiny import TOKENIZER_SIZE, write_checkpoint
from specrelease_pod.fault import FaultKind
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.ledger import CacheState
from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.request import Finish, Sampling
from specrelease_runtime.engine.settings import Prefill
from specrelease_runtime.model.decoder import Model, load_model
from specrelease_runtime.proposers.ngram import NgramProposer
from tests.runtime.engines import (
    SAMPLINGS,
    advance,
    decode_plainly,
    finish,
    make_engine,
    make_request,
    run,
    start,
)

REQUESTS = [make_request(id_, sampling, 40) for id_, sampling in enumerate(SAMPLINGS)]
SAMPLED = Sampling(seed=5, temperature=1.0, logprobs=0)


@pytest.fixture(scope="module")
def expected(target_model):
    return {request.id: decode_plainly(target_model, request) for request in REQUESTS}


@pytest.fixture(params=["ngram", "draft"])
def proposer(request, draft_model):
    return draft_model if request.param == "draft" else "ngram"


def total(received, count):
    return sum(getattr(it, count) for it in received.values())


def compute(engine):
    plan, *_ = engine.schedule(PermitMode.ON)
    proposals = engine.propose(plan, PermitMode.ON)
    return engine.accept(plan, proposals, engine.verify(plan, proposals))


@pytest.mark.parametrize("depth", [1, 2, 5, 16])
def test_tokens_and_logprobs_are_the_same_at_every_depth(target_model, proposer, depth, expected):
    received = run(make_engine(target_model, proposer, depth), *REQUESTS)
    assert received == expected
    assert total(received, "accepted") > 0
    assert total(received, "rejected") > 0


@pytest.mark.parametrize("prefill", list(Prefill))
def test_preemption_and_chunked_prompts_change_nothing(target_model, proposer, prefill, expected):
    engine = make_engine(target_model, proposer, 4, kv_tokens=96, prefill_rows=5, prefill=prefill)
    assert run(engine, *REQUESTS) == expected
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.reused_tokens > 0


def test_dropping_the_proposer_at_any_round_changes_nothing(target_model, proposer, expected):
    for rounds in range(1, 30):
        engine = make_engine(target_model, proposer, 4)
        received = start(engine, *REQUESTS)
        advance(engine, received, rounds)
        engine.use_proposer(None)
        assert finish(engine, received) == expected


def test_nothing_after_an_eos_inside_a_block_is_emitted_cached_or_accepted(target_model):
    tokens = decode_plainly(target_model, make_request(sampling=SAMPLED)).tokens
    request = make_request(sampling=SAMPLED, stop_tokens=frozenset({tokens[2]}))

    class Oracle(NgramProposer):
        def propose(self, entries):
            return [Proposal(entry.end, tuple(tokens[1:13])) for entry in entries]

    engine = make_engine(target_model, depth=12)
    engine.use_proposer(Oracle())
    (received,) = run(engine, request).values()
    assert (received.tokens, received.finish) == (tokens[:3], Finish.STOP)
    assert (received.accepted, received.rejected) == (2, 10)
    run(engine, make_request(1, prompt=(*request.prompt, *tokens)), permit=PermitMode.OFF)
    assert engine.scheduler.reused_tokens <= len(request.prompt) + 3


@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_the_output_limit_is_exact_wherever_it_falls_in_a_block(target_model, max_tokens):
    request = make_request(max_tokens=max_tokens)
    (received,) = run(make_engine(target_model, target_model, 5), request).values()
    assert (len(received.tokens), received.finish) == (max_tokens, Finish.LENGTH)
    assert received == decode_plainly(target_model, request)


def test_a_draft_padded_to_another_size_works_and_padding_is_never_emitted(target_model, tmp_path):
    draft = load_model(write_checkpoint(tmp_path, vocab_size=512), kernels=target_model.kernels)
    request = make_request(sampling=replace(SAMPLED, temperature=2.0), max_tokens=200)
    (received,) = run(make_engine(target_model, draft, 3), request).values()
    assert received == decode_plainly(target_model, request)
    assert received.accepted > 0
    assert max(received.tokens) < TOKENIZER_SIZE


@pytest.mark.parametrize("event", ["cancel", "preempt", "rollback", "duplicate"])
def test_a_late_or_duplicate_result_is_discarded_and_leaks_no_page(target_model, event, expected):
    engine = make_engine(target_model, target_model, 6)
    received = start(engine, REQUESTS[0])
    advance(engine, received)
    results = compute(engine)
    match event:
        case "cancel":
            engine.cancel(0)
        case "preempt":
            engine.scheduler.preempt(engine.scheduler.find(0))
        case "rollback":
            engine.use_proposer(None)
        case "duplicate":
            received[0].extend(*engine.publish(results).outputs)
    late = engine.publish(results)
    assert (late.outputs, late.discarded) == ((), 1)
    finish(engine, received)
    assert event == "cancel" or received[0] == expected[0]
    assert engine.target.pool.available == engine.target.pool.size


def test_a_draft_is_backfilled_before_speculation_resumes(target_model):
    """The draft is the target itself, so any hole in its cache would show as a rejection."""
    engine = make_engine(target_model, target_model, 4, prefill_rows=8)
    request = make_request(sampling=SAMPLED, max_tokens=100)
    received = start(engine, request)
    advance(engine, received, 4)
    advance(engine, received, 30, PermitMode.OFF)
    ledger = engine.scheduler.find(0)
    assert ledger.state is CacheState.SPEC_DISABLED_UNSYNCED
    assert advance(engine, received, 2).drafts == 0
    assert advance(engine, received, 2).drafts == 4
    assert ledger.state is CacheState.DRAFT_BEHIND
    assert finish(engine, received)[0] == decode_plainly(target_model, request)
    assert received[0].rejected == 0


@pytest.mark.parametrize(
    ("prefill", "state", "speculates_later"),
    [
        (Prefill.ALWAYS, CacheState.SPEC_DISABLED_SYNCED, True),
        (Prefill.ELIGIBLE, CacheState.SPEC_DISABLED_UNSYNCED, False),
        (Prefill.LAZY, CacheState.SPEC_DISABLED_UNSYNCED, True),
    ],
)
def test_the_prefill_policy_decides_the_fate_of_a_request_that_starts_at_depth_zero(
    target_model, prefill, state, speculates_later
):
    engine = make_engine(target_model, target_model, 4, prefill=prefill)
    engine.policy.depth = 0
    received = start(engine, make_request(0))
    advance(engine, received, 3)
    assert engine.scheduler.find(0).state is state
    engine.policy.depth = 4
    engine.add(make_request(1))
    advance(engine, received)
    assert (engine.scheduler.find(1).draft_length > 0) == (prefill is not Prefill.LAZY)
    finish(engine, received)
    assert (received[0].accepted > 0, received[1].accepted > 0) == (speculates_later, True)


def test_the_proposer_does_no_work_when_speculation_is_off(target_model):
    engine = make_engine(target_model, target_model, 4, prefill=Prefill.ALWAYS)
    advance(engine, start(engine, make_request()), 5, PermitMode.OFF)
    assert engine.scheduler.find(0).draft_length == 0


def test_shadow_scores_proposals_and_uses_none(target_model, draft_model, expected):
    engine = make_engine(target_model, draft_model, 4)
    received = start(engine, *REQUESTS)
    rounds = [advance(engine, received, permit=PermitMode.SHADOW) for _ in range(42)]
    assert received == expected
    assert not any(round_.drafts for round_ in rounds)
    assert 0 < sum(it.shadow_matches for it in rounds) < sum(it.shadow_proposals for it in rounds)


def test_a_request_that_may_not_speculate_stays_at_depth_zero_beside_others(target_model):
    engine = make_engine(target_model, target_model, 4)
    received = run(engine, make_request(0, may_speculate=False), make_request(1))
    assert received[0].accepted == 0 < received[1].accepted


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"release_id": "another"}, "another release"),
        ({"prompt": [TOKENIZER_SIZE]}, "outside the vocabulary"),
        ({"max_tokens": 250}, "fit 256 tokens"),
    ],
)
def test_each_request_is_checked_against_the_release(target_model, fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        make_engine(target_model).add(make_request(**fields))


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (lambda entry: Proposal(entry.end, (1,) * 9), FaultKind.INVALID_PROPOSAL),
        (lambda entry: Proposal(entry.end, (TOKENIZER_SIZE,)), FaultKind.INVALID_PROPOSAL),
        (lambda entry: Proposal(entry.end - 1, (1,)), FaultKind.INVALID_PROPOSAL),
        (lambda entry: {}[f"the prompt {entry.ledger.tokens}"], FaultKind.PROPOSER_FAILED),
    ],
)
def test_a_fault_for_one_request_publishes_nothing_for_any(target_model, answer, kind, expected):
    class Faulty(NgramProposer):
        def propose(self, entries):
            return [*super().propose(entries[:-1]), answer(entries[-1])]

    engine = make_engine(target_model, depth=4)
    engine.use_proposer(Faulty())
    received = start(engine, *REQUESTS)
    advance(engine, received, 3, PermitMode.OFF)
    before = [ledger.lengths for ledger in engine.scheduler]
    round_ = advance(engine, received)
    assert (round_.fault.kind, round_.outputs) == (kind, ())
    assert "prompt" not in round_.fault.message
    assert [ledger.lengths for ledger in engine.scheduler] == before
    assert finish(engine, received, PermitMode.OFF) == expected


def test_a_wrong_cache_length_is_a_fault_and_the_cache_is_built_again(target_model, expected):
    engine = make_engine(target_model, "ngram", 4)
    received = start(engine, *REQUESTS)
    advance(engine, received, 5)
    engine.scheduler.find(2).target_length += 1
    assert advance(engine, received).fault.kind is FaultKind.CACHE_INVARIANT
    assert finish(engine, received, PermitMode.OFF) == expected


def test_a_request_with_no_finite_logit_fails_alone_and_is_no_fault(
    target_model, expected, monkeypatch
):
    engine = make_engine(target_model, "ngram", 4)
    received = start(engine, *REQUESTS)
    advance(engine, received, 3)
    forward = Model.forward
    with monkeypatch.context() as patch:
        patch.setattr(Model, "forward", lambda *args: _first_row_lost(forward(*args)))
        assert advance(engine, received).fault is None
    finish(engine, received)
    assert received.pop(0).finish is Finish.ERROR
    assert received == {id_: expected[id_] for id_ in received}


def _first_row_lost(logits):
    logits[0] = math.nan
    return logits


def test_a_target_that_keeps_failing_fails_its_requests_and_then_the_engine(
    target_model, monkeypatch
):
    engine = make_engine(target_model)
    monkeypatch.setattr(Model, "forward", lambda *_: 1 / 0)
    for id_ in range(3):
        received = start(engine, make_request(id_))
        assert advance(engine, received, 3).fault is None
        assert received[id_].finish is Finish.ERROR
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        advance(engine, start(engine, make_request(9)), 3)
