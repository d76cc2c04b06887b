import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from specrelease_pod.fault import FaultKind
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine import verifier
from specrelease_runtime.engine.request import Sampling
from specrelease_runtime.engine.sampling import shape
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.safety import audit as audit_module
from specrelease_runtime.safety.audit import Audit
from tests.runtime.engines import SAMPLINGS, make_engine, make_request


def serve(engine, audit, requests, between=lambda round_number: None, permit=PermitMode.ON):
    for request in requests:
        engine.add(audit.select(request))
    for number in itertools.count():
        if not len(engine.scheduler):
            return
        between(number)
        round_ = engine.step(permit)
        assert round_.failure is None
        for output in round_.outputs:
            audit.record(output)


def verdicts(audit):
    faults = []
    while audit.has_work:
        faults += filter(None, [audit.step()])
    return faults


@pytest.mark.parametrize("algorithm", list(Algorithm))
def test_sound_requests_pass_with_no_tolerance_at_all(target_model, draft_model, algorithm):
    engine = make_engine(target_model, draft_model, 4, algorithm=algorithm, prefill_rows=7)
    audit = Audit(engine, percent=100, tolerance=0)
    samplings = [replace(sampling, logprobs=None) for sampling in SAMPLINGS]
    serve(engine, audit, [make_request(id_, it, 90) for id_, it in enumerate(samplings)])
    assert (verdicts(audit), audit.results) == ([], {"match": len(SAMPLINGS)})
    engine.target.pool.check([])


@pytest.mark.parametrize("algorithm", list(Algorithm))
@pytest.mark.parametrize("position", [1, 12], ids=["in a cached prefix", "in the output"])
def test_one_corrupted_kv_row_that_passes_every_length_check_is_caught(
    target_model, draft_model, algorithm, position
):
    engine = make_engine(target_model, draft_model, 4, algorithm=algorithm)
    audit = Audit(engine, percent=100, tolerance=0)

    def corrupt(round_number):
        if round_number == 3:
            ledger = engine.scheduler.find(0)
            assert position < ledger.target_length
            _, values = engine.target.kv.row(ledger.table.pages[position // 4], position % 4)
            values[0, 0] *= 1.01

    serve(engine, audit, [make_request(0, SAMPLINGS[2], 40)], corrupt)
    (fault,) = verdicts(audit)
    assert fault.kind is FaultKind.AUDIT_MISMATCH
    assert fault.observed > fault.threshold == 0


@pytest.mark.parametrize("tolerance", [0, 0.25])
def test_a_verifier_that_accepts_everything_is_caught(target_model, monkeypatch, tolerance):
    def credulous(kernels, logits, places):
        shape(kernels, logits, places)
        for row, draft in zip(logits, places[-1].drafts, strict=False):
            row[draft] = torch.inf

    monkeypatch.setattr(verifier, "shape", credulous)
    engine = make_engine(target_model, "ngram", 4)
    audit = Audit(engine, 100, tolerance)
    serve(engine, audit, [make_request(0, SAMPLINGS[2], 60)])
    assert "would not have sampled" in verdicts(audit)[0].message


@pytest.mark.parametrize(("percent", "permit"), [(0, PermitMode.ON), (100, PermitMode.OFF)])
def test_only_the_chosen_share_of_requests_with_drafts_is_audited(target_model, percent, permit):
    engine = make_engine(target_model, target_model, 4)
    audit = Audit(engine, percent, 0)
    serve(engine, audit, [make_request(id_) for id_ in range(4)], permit=permit)
    assert not audit.has_work


def test_a_backlog_is_bounded_and_what_it_skips_is_counted(target_model):
    engine = make_engine(target_model, target_model, 4)
    audit = Audit(engine, 100, 0)
    serve(engine, audit, [make_request(id_) for id_ in range(12)])
    verdicts(audit)
    assert audit.results == {"match": 8, "skipped": 4}


def test_an_audit_gives_its_pages_up_before_a_live_request_wants_them(target_model):
    engine = make_engine(target_model, target_model, 4, kv_tokens=64, prefill_rows=4)
    audit = Audit(engine, 100, 0)
    serve(engine, audit, [make_request(0, max_tokens=40)])
    audit.step()
    assert engine.target.pool.available < 4
    serve(engine, audit, [make_request(1, max_tokens=40)], lambda _: audit.make_way())
    assert engine.scheduler.preemptions == 0
    assert (verdicts(audit), audit.results) == ([], {"match": 2})


def test_while_requests_wait_an_audit_takes_a_twentieth_of_the_time(target_model, monkeypatch):
    clock = SimpleNamespace(now=0.0, auditing=0.0)
    monkeypatch.setattr(audit_module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def a_second_for_each_forward(*_):
        while True:
            clock.now, clock.auditing = clock.now + 1, clock.auditing + 1
            yield True

    monkeypatch.setattr(audit_module, "rescore", a_second_for_each_forward)
    engine = make_engine(target_model, target_model, 4)
    audit = Audit(engine, 100, 0)
    serve(engine, audit, [make_request(0)])
    engine.add(make_request(1))
    for _ in range(2000):
        audit.step()
        clock.now += 0.5
    assert clock.auditing / clock.now == pytest.approx(0.05, abs=0.002)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.6},
        {"repetition_penalty": 100},
    ],
    ids=str,
)
def test_no_option_turns_an_error_within_the_tolerance_into_a_mismatch(
    target_model, draft_model, monkeypatch, options
):
    forward, generator = type(target_model).forward, torch.Generator().manual_seed(0)

    def inexact(*arguments):
        logits = forward(*arguments)
        return logits + (torch.rand(logits.shape, generator=generator) * 0.1).to(logits)

    monkeypatch.setattr(type(target_model), "forward", inexact)
    engine = make_engine(target_model, draft_model, 4, kv_tokens=2048)
    audit = Audit(engine, percent=100, tolerance=0.25)
    samplings = [Sampling(seed, temperature=1.0, **options) for seed in range(8)]
    prompt = range(3, 150)
    serve(engine, audit, [make_request(id_, it, 100, prompt) for id_, it in enumerate(samplings)])
    assert (verdicts(audit), audit.results) == ([], {"match": len(samplings)})
