"""Both verifiers against the exact distribution of every four-token output of a tiny model."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chisquare

from hack.support.tiny import write_checkpoint
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine import verifier
from specrelease_runtime.engine.request import Request, Sampling
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.kernels.shaping import Trial
from specrelease_runtime.model.batch import Batch, Extent
from specrelease_runtime.model.decoder import load_model
from specrelease_runtime.proposers import branches
from tests.runtime.engines import SAMPLINGS, decode_plainly, make_engine, make_request, run

VOCABULARY, LENGTH, SAMPLES = 4, 4, 3000
PROMPT = (0, 0, 1, 0, 2, 0, 3, 1, 1, 2, 1, 3, 2, 2, 3, 3, 0)
TEMPERATURE, TOP_K, PENALTY = 1.5, 3, 0.4
SIGNIFICANCE = 1e-3


@pytest.fixture(scope="module")
def exact(target_model):
    """Worked out from the logits alone, with none of the engine's sampling."""
    kv, shares = target_model.allocate_kv(1, 32), {}
    for output in itertools.product(range(VOCABULARY), repeat=LENGTH):
        extent = Extent([*PROMPT, *output[:-1]], 0, [0], wanted=LENGTH)
        logits = target_model.forward(Batch([extent]), kv)[:, :VOCABULARY].double().cpu()
        shares[output] = 1.0
        for place, row in enumerate(logits):
            row -= PENALTY * torch.tensor([output[:place].count(it) for it in range(VOCABULARY)])
            row[row.argsort()[:-TOP_K]] = -torch.inf
            shares[output] *= (row / TEMPERATURE).softmax(0)[output[place]].item()
    return shares


@pytest.fixture(scope="module")
def stranger(target_model, tmp_path_factory):
    """A draft that disagrees with the target often, and is held in another precision."""
    folder = write_checkpoint(tmp_path_factory.mktemp("stranger"), seed=1, noise=0.6)
    return load_model(folder, dtype="float16", kernels=target_model.kernels)


def p_value(model, proposer, algorithm, exact):
    engine = make_engine(
        model,
        proposer,
        depth=2,
        vocabulary=VOCABULARY,
        algorithm=algorithm,
        max_batch=64,
        prefill_rows=4096,
        kv_tokens=4096,
        page_tokens=16,
    )
    tokens, counts = [[] for _ in range(SAMPLES)], Counter()
    for seed in range(SAMPLES):
        sampling = Sampling(seed, TEMPERATURE, top_k=TOP_K, frequency_penalty=PENALTY)
        engine.add(Request(seed, PROMPT, LENGTH, sampling))
    while len(engine.scheduler):
        round_ = engine.step(PermitMode.ON)
        assert round_.failure is None
        for output in round_.outputs:
            tokens[output.request_id] += output.tokens
            counts.update(accepted=output.accepted, rejected=output.rejected)
    assert min(counts.values()) > SAMPLES / 10

    observed = Counter(map(tuple, tokens))
    assert all(exact[output] > 0 for output in observed)
    common = [output for output, share in exact.items() if share * SAMPLES >= 10]
    seen, due = [observed[it] for it in common], [exact[it] * SAMPLES for it in common]
    return chisquare([*seen, SAMPLES - sum(seen)], [*due, SAMPLES - sum(due)]).pvalue


@pytest.mark.parametrize("algorithm", list(Algorithm))
@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_output_has_the_target_s_distribution(target_model, stranger, exact, algorithm, method):
    proposer = stranger if method == "draft" else method
    assert p_value(target_model, proposer, algorithm, exact) > SIGNIFICANCE


def test_a_verifier_that_reuses_the_draft_s_noise_is_caught(
    target_model, stranger, exact, monkeypatch
):
    one_stream = SimpleNamespace(TARGET=0, DRAFT=0, ACCEPTANCE=0)
    monkeypatch.setattr(verifier, "Stream", one_stream)
    monkeypatch.setattr(branches, "Stream", one_stream)
    assert p_value(target_model, stranger, Algorithm.REJECTION, exact) < SIGNIFICANCE


def test_a_verifier_that_misreads_the_draft_s_distribution_is_caught(
    target_model, stranger, exact, monkeypatch
):
    def flatten(row, temperature, uniform, proposed):
        return Trial(row, temperature, uniform, (proposed.log() / 4).softmax(0))

    monkeypatch.setattr(verifier, "Trial", flatten)
    assert p_value(target_model, stranger, Algorithm.REJECTION, exact) < SIGNIFICANCE


def test_rejection_sampling_leaves_greedy_output_as_it_is(target_model, draft_model):
    request = make_request(sampling=SAMPLINGS[0])
    engine = make_engine(target_model, draft_model, 4, algorithm=Algorithm.REJECTION)
    assert run(engine, request)[0] == decode_plainly(target_model, request)
