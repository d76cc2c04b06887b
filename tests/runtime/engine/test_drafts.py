import math

import pytest

from specrelease_pod.depth.adaptive import Adaptive
from specrelease_pod.depth.policies import Fixed
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine import memory
from specrelease_runtime.engine.settings import Algorithm
from tests.pod.depth.simulation import Machine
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


class Cutting(Fixed):
    def __init__(self, depth, *kept):
        super().__init__(depth)
        self.kept, self.calls = kept, 0

    def worth(self, segment):
        self.calls += 1
        return self.kept[self.calls % len(self.kept)]


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_cutting_drafts_anywhere_or_adapting_changes_no_output(target_model, draft_model, method):
    expected = {it.id: decode_plainly(target_model, it) for it in REQUESTS}
    adaptive = Adaptive(4)
    adaptive.seed(Machine(row=0.0002).profile())
    for policy in (Cutting(4, 0, 3, 1, 4, 2), adaptive):
        engine = make_engine(target_model, draft_model if method == "draft" else method, 4)
        engine.policy = policy
        received = run(engine, *REQUESTS)
        assert received == expected
        assert sum(it.accepted for it in received.values()) > 0


def test_a_draft_that_is_cut_takes_no_row_and_is_still_judged(target_model):
    engine = make_engine(target_model, target_model, 4)
    engine.policy = Cutting(4, 0)
    round_ = advance(engine, start(engine, make_request()), 20)
    assert (round_.rows, round_.drafts) == (1, 0)
    learnt = engine.policy.acceptance
    assert tuple(learnt.reached[:4]) == tuple(learnt.accepted[:4]) == (15, 0, 0, 0)


def test_shadow_scores_sampled_proposals_under_the_rejection_verifier(target_model):
    engine = make_engine(target_model, target_model, 4, algorithm=Algorithm.REJECTION)
    round_ = advance(engine, start(engine, REQUESTS[2]), 3, PermitMode.SHADOW)
    assert (round_.shadow_proposals, round_.drafts) == (1, 0)


def test_rows_processed_tokens_committed_and_timely_tokens_are_counted_apart(target_model):
    engine = make_engine(target_model, target_model, 4)
    engine.policy = Cutting(4, 2)
    received = start(engine, make_request(max_tokens=60))
    advance(engine, received, 2)
    for engine.slo_seconds, timely in ((math.inf, 3), (0, 0)):
        round_ = advance(engine, received)
        counts = round_.rows, round_.proposer_rows, round_.tokens, round_.timely_tokens
        assert counts == (3, 4, 3, timely)
        assert sum(round_.stages) == pytest.approx(round_.seconds)


@pytest.mark.parametrize(("rows", "drafts"), [(5, 5), (-1, 0)])
def test_drafts_shrink_to_what_the_memory_ledger_allows(target_model, monkeypatch, rows, drafts):
    engine = make_engine(target_model, target_model, 4)
    ledger = engine.memory
    free = memory.RESERVE_BYTES + ledger.ordinary_bytes + rows * ledger.row_bytes
    monkeypatch.setattr(memory, "free_bytes", lambda device: free)
    ledger.refresh()
    received = start(engine, *REQUESTS[:3])
    assert advance(engine, received, 3).drafts == drafts
    assert engine.signals().headroom_bytes == rows * ledger.row_bytes
    assert finish(engine, received)[2] == decode_plainly(target_model, REQUESTS[2])


def test_a_shape_outside_the_profile_runs_at_depth_zero_and_says_so(target_model):
    engine = make_engine(target_model, target_model, 4)
    engine.policy = Adaptive(4)
    engine.policy.seed(Machine(row=0.0001).profile(batches=(1, 2)))
    received = start(engine, *REQUESTS[:3])
    round_ = advance(engine, received, 3)
    assert (round_.drafts, round_.unsupported) == (0, True)
    engine.cancel(2)
    round_ = advance(engine, received)
    assert (round_.drafts > 0, round_.unsupported) == (True, False)
