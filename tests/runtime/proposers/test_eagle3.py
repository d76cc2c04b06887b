"""`tests/vllm/test_eagle3.py` shows that the head's sums are vLLM's. Here, that no path by which
the target's states reach it changes a bit of them."""

import pickle
import random
from dataclasses import replace

import pytest
import torch

from hack.support.tiny import write_checkpoint, write_head
from specrelease_api.ladder import Rung
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.settings import Algorithm, Prefill
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.model import decoder
from specrelease_runtime.model.checkpoint import CheckpointError
from specrelease_runtime.model.decoder import Model, load_model
from specrelease_runtime.proposers.branches import DraftSampler
from specrelease_runtime.proposers.eagle3 import Eagle3Proposer, Head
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
from tests.runtime.kernels.forms import ON_GPU, forms, kernels  # noqa: F401

PREFIX = tuple(range(40, 52))
# With the target's own noise, even a random head is often right.
NOISY = replace(SAMPLINGS[2], temperature=4.0, top_k=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder)


@pytest.fixture(scope="module")
def head(folder, tmp_path_factory):
    return write_head(tmp_path_factory.mktemp("head"), folder, "speculators")


@pytest.fixture
def scores(monkeypatch):
    """The head's logits, by the tokens and drafts that they follow."""
    seen, extend = {}, DraftSampler.extend

    def spy(self, branches, logits, *rest):
        for branch, row in zip(branches, logits, strict=True):
            seen.setdefault((tuple(branch.entry.ledger.tokens), tuple(branch.drafts)), []).append(
                row.clone()
            )
        return extend(self, branches, logits, *rest)

    monkeypatch.setattr(DraftSampler, "extend", spy)
    return seen


@pytest.fixture
def reread(monkeypatch):
    rows, read_again = [], Model.read_again

    def spy(self, batch, kv, taps):
        before = kv.pages.keys.clone(), kv.pages.values.clone()
        states = read_again(self, batch, kv, taps)
        assert torch.equal(before[0], kv.pages.keys) and torch.equal(before[1], kv.pages.values)
        rows.append(batch.rows)
        return states

    monkeypatch.setattr(Model, "read_again", spy)
    return rows


def engine_with(model, head, depth=3, prefill=Prefill.PROMPTS, **settings):
    engine = make_engine(model, depth=depth, prefill=prefill, **settings)
    engine.use_proposer(Eagle3Proposer(Head(head, engine.target), engine.target))
    return engine


def scores_afresh(model, head, tokens, drafts):
    """With all of the states from one tapped pass, and nothing cached."""
    engine = engine_with(model, head, prefill_rows=512)
    proposer, target = engine.proposer, engine.target
    kept, pages = [], list(range(32))
    batch = decoder.Batch([decoder.Extent(tokens[:-1], 0, pages)])
    model.forward(batch, target.kv, decoder.Tap(proposer._head.taps, lambda _, it: kept.append(it)))
    states = proposer._head.combine(kept[0])
    extent = decoder.Extent(tokens[1:], 0, pages)
    for draft in (*drafts, 0):
        logits, states = proposer._head.score(proposer._advance([extent], states))
        extent = decoder.Extent([draft], extent.end, pages)
    return logits[0]


@pytest.mark.parametrize("prefill", [Prefill.PROMPTS, Prefill.LAZY, Prefill.ALWAYS])
def test_no_history_changes_a_reply_or_what_the_head_scores(model, head, scores, prefill):
    # They part at the first token of a page, which the last row of the page before depends on.
    requests = [
        make_request(id_, sampling, prompt=(*PREFIX, 60 + id_ % 3, *range(70, 70 + id_)))
        for id_, sampling in enumerate((*SAMPLINGS, NOISY, NOISY) * 2)
    ]
    engine = engine_with(model, head, 3, prefill, prefill_rows=8, max_batch=4, kv_tokens=112)
    chance, received = random.Random(0), start(engine, *requests)
    while len(engine.scheduler):
        engine.policy.depth = chance.choice([0, 1, 3, 3, 3])
        mode = chance.choice([PermitMode.ON] * 6 + [PermitMode.OFF, PermitMode.SHADOW])
        assert advance(engine, received, permit=mode).failure is None
    assert received == {it.id: decode_plainly(model, it) for it in requests}
    assert sum(it.accepted for it in received.values()) > 10
    assert engine.scheduler.preemptions and engine.scheduler.reused_tokens
    assert engine.proposer._pool.available == engine.proposer._pool.size
    for (tokens, drafts), rows in chance.sample(sorted(scores.items()), 60):
        expected = scores_afresh(model, head, tokens, drafts)
        assert all(torch.equal(row, expected) for row in rows)


def test_the_target_reads_nothing_twice_while_it_speculates_even_for_a_shared_prefix(
    model, head, reread
):
    engine = engine_with(model, head, prefill_rows=8)
    for id_ in range(2):
        (reply,) = run(engine, make_request(id_, NOISY, prompt=(*PREFIX, 60 + id_))).values()
        assert reply.accepted
    assert engine.scheduler.reused_tokens == len(PREFIX) and not reread


def test_k_0_taps_nothing_and_the_head_then_catches_up_within_a_round_s_budget(
    model, head, reread, monkeypatch
):
    engine = engine_with(model, head, prefill_rows=8)
    received = start(engine, first := make_request(0, NOISY, 60))
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "run_layers", None)
        patch.setattr(Eagle3Proposer, "propose", None)
        assert advance(engine, received, 10, PermitMode.OFF).failure is None
        engine.policy.depth = 0
        engine.add(second := make_request(1))
        assert all(advance(engine, received).failure is None for _ in range(10))
    engine.policy.depth = 3
    assert finish(engine, received) == {it.id: decode_plainly(model, it) for it in (first, second)}
    assert received[0].accepted and 0 < max(reread) < 8 + engine.target.pool.page_tokens


def test_it_unloads_in_mid_reply_and_comes_back(model, head):
    engine = make_engine(model, depth=3, prefill=Prefill.PROMPTS)
    ladder = Ladder(engine, lambda: Eagle3Proposer(Head(head, engine.target), engine.target))
    received, accepted = start(engine, request := make_request(0, NOISY, 80)), [0]
    for goal in (Rung.ENABLED, Rung.UNLOADED, Rung.ENABLED):
        while ladder.rung is not goal:
            ladder.step_toward(goal)
            assert ladder.obstacle is None
        advance(engine, received, 10, PermitMode.ON if goal is Rung.ENABLED else PermitMode.OFF)
        accepted.append(received[0].accepted)
    assert accepted[0] < accepted[1] == accepted[2] < accepted[3]
    assert finish(engine, received)[0] == decode_plainly(model, request)


def test_requests_that_outgrow_its_pages_go_on_at_k_0(model, head):
    prompt = tuple(range(20, 121))
    requests = [make_request(id_, prompt=prompt, max_tokens=7) for id_ in range(12)]
    engine = engine_with(model, head, kv_tokens=200)
    received, pool, least = start(engine, *requests), engine.proposer._pool, []
    while len(engine.scheduler):
        assert advance(engine, received).failure is None
        least.append(pool.available)
    assert received == dict.fromkeys(range(12), decode_plainly(model, requests[0]))
    assert min(least) < pool.pages_for(len(prompt))


def test_rejection_sampling_keeps_greedy_output(model, head):
    requests = [make_request(id_, sampling) for id_, sampling in enumerate(SAMPLINGS)]
    received = run(engine_with(model, head, algorithm=Algorithm.REJECTION), *requests)
    assert received[1] == decode_plainly(model, requests[1]) and received[2].accepted


def test_torch_s_format_is_read_as_safetensors_is_and_its_code_is_never_run(
    model, folder, tmp_path
):
    heads = [write_head(tmp_path / it, folder, it, words=50) for it in ("original", "pickled")]
    assert torch.equal(*(scores_afresh(model, it, PREFIX, (4,)) for it in heads))

    class Marking:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"fc.weight": Marking()}, heads[1] / "pytorch_model.bin", pickle)
    with pytest.raises(CheckpointError, match="as tensors alone"):
        engine_with(model, heads[1])
    assert not (tmp_path / "ran").exists()


@forms("reference", "interpreter", ON_GPU)
def test_every_form_of_the_kernels_runs_it(kernels, tmp_path, scores, reread):  # noqa: F811
    folder = write_checkpoint(tmp_path / "target", dtype="float32")
    head = write_head(tmp_path / "head", folder, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    model = load_model(folder, kernels=kernels, dtype="float32")
    request = replace(make_request(max_tokens=4), prompt=(20, 21, 22))
    received = run(engine_with(model, head, 2, Prefill.LAZY, page_tokens=16), request)
    on_cpu = load_model(folder)
    assert reread and received[0].tokens == decode_plainly(on_cpu, request).tokens
    for (tokens, drafts), (row,) in scores.items():
        expected = scores_afresh(on_cpu, head, tokens, drafts)
        torch.testing.assert_close(row.cpu(), expected, atol=1e-2, rtol=0)
