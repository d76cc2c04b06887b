import random

import pytest

from hack.support.measuring import weight_bytes
from hack.support.tiny import write_checkpoint
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.request import Sampling
from specrelease_runtime.model.decoder import load_model
from specrelease_runtime.proposers.draft import DraftProposer
from tests.runtime.engines import (
    SAMPLINGS,
    advance,
    decode_plainly,
    finish,
    make_engine,
    make_request,
    note_starts,
    run,
    start,
)


def test_the_target_as_its_own_draft_is_never_rejected_even_on_shared_pages(target_model):
    engine = make_engine(target_model, target_model, 4, prefill_rows=12)
    received = run(engine, *(make_request(*pair) for pair in enumerate(SAMPLINGS)))
    assert engine.scheduler.reused_tokens > 0
    assert all(it.rejected == 0 < it.accepted for it in received.values())


def test_a_shared_prefix_is_read_once_so_later_requests_speculate_at_once(target_model):
    engine, prefix = make_engine(target_model, target_model, 4, prefill_rows=8), range(100, 164)
    run(engine, make_request(0, prompt=(*prefix, 1), max_tokens=40))
    received = start(engine, *(make_request(id_, prompt=(*prefix, id_)) for id_ in (1, 2, 3)))
    assert advance(engine, received, 2).drafts == 12
    assert not any(it.rejected for it in finish(engine, received).values())


def test_pages_that_change_hands_never_leave_the_draft_a_stale_row(target_model):
    engine, chance = make_engine(target_model, target_model, 3, kv_tokens=72), random.Random(0)
    for wave in range(60):
        prompts = [(*[chance.randrange(3)] * chance.randrange(4, 20), 9) for _ in range(3)]
        requests = [
            make_request(3 * wave + n, SAMPLINGS[3], 12, it) for n, it in enumerate(prompts)
        ]
        received = run(engine, *requests, permit=chance.choice([PermitMode.ON, PermitMode.OFF]))
        assert not any(it.rejected for it in received.values())


def test_a_request_that_outgrows_the_draft_s_context_goes_on_at_depth_zero(
    target_model, draft_folder
):
    short = load_model(draft_folder, kernels=target_model.kernels, max_positions=24)
    request = make_request(max_tokens=40)
    (received,) = run(make_engine(target_model, short, 4), request).values()
    assert received == decode_plainly(target_model, request)
    assert received.accepted + received.rejected > 0


def test_a_draft_with_too_few_token_ids_is_refused(target_model, tmp_path):
    narrow = load_model(write_checkpoint(tmp_path, vocab_size=128), kernels=target_model.kernels)
    with pytest.raises(ValueError, match="128 token IDs"):
        make_engine(target_model, narrow, 4)


def test_an_unsure_draft_ends_its_proposal_and_a_sure_one_does_not(target_model):
    def drafts(sampling, min_confidence):
        engine, request = make_engine(target_model, depth=4), make_request(sampling=sampling)
        engine.use_proposer(DraftProposer(target_model, engine.target, min_confidence))
        received = start(engine, request)
        count = advance(engine, received, 2).drafts
        assert finish(engine, received)[0] == decode_plainly(target_model, request)
        return count

    assert drafts(Sampling(), None) == 4
    assert drafts(Sampling(), 0.99) == 1
    assert drafts(Sampling(logit_bias=((10, 100.0),)), 0.99) == 4


def test_a_quantized_draft_is_smaller_often_right_and_changes_no_output(
    target_model, target_folder
):
    draft = load_model(
        target_folder, kernels=target_model.kernels, max_positions=256, quantized=True
    )
    assert draft.dtype == "int8"
    assert weight_bytes(draft) < 0.8 * weight_bytes(target_model)
    requests = [make_request(*pair) for pair in enumerate(SAMPLINGS)]
    received = run(make_engine(target_model, draft, 4), *requests).values()
    assert list(received) == [decode_plainly(target_model, request) for request in requests]
    assert sum(it.accepted for it in received) > 3 * sum(it.rejected for it in received)


@pytest.mark.parametrize(
    ("salts", "shared"), [("aa", True), ("ab", False), (("a", ""), False), ((None, None), False)]
)
def test_neither_model_reuses_a_prefix_under_another_salt(
    target_model, draft_model, monkeypatch, salts, shared
):
    starts = note_starts(draft_model, monkeypatch)
    engine = make_engine(target_model, draft_model, 2)
    for id_, salt in enumerate(salts):
        request = make_request(id_, prompt=range(20, 61), max_tokens=6, cache_salt=salt)
        starts.clear()
        assert run(engine, request)[id_] == decode_plainly(target_model, request)
    assert engine.scheduler.reused_tokens == starts[0] == 40 * shared
