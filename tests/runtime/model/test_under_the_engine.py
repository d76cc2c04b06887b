"""The whole engine over the Triton kernels: speculation changes no token and no logprob."""

import random
import warnings

import pytest
import torch

from hack.support.tiny import TOKENIZER_SIZE, write_checkpoint
from specrelease_pod.depth.policies import Fixed
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.request import Request, Sampling
from specrelease_runtime.engine.settings import Algorithm, Settings
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import load_target
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.ngram import NgramProposer
from tests.runtime.kernels.forms import ON_GPU, forms

PENALTIES = {"presence_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": ((7, 1.0),)}
SAMPLERS = [{}, {"temperature": 1.0, "top_p": 0.9, "top_k": 99, **PENALTIES}, {"temperature": 0.8}]


def make_requests(prompt_lengths, max_tokens):
    chance = random.Random(0)
    return [
        Request(
            index,
            tuple(chance.choices(range(TOKENIZER_SIZE), k=length)),
            max_tokens,
            Sampling(seed=index, logprobs=2, **SAMPLERS[index % len(SAMPLERS)]),
        )
        for index, length in enumerate(prompt_lengths)
    ]


def generate(target, requests, proposer=None, depth=0):
    """Each request's tokens with their logprobs, and the counts of drafts accepted and rejected."""
    engine = Engine(target, Fixed(depth))
    engine.use_proposer(proposer)
    engine.recompute()
    for request in requests:
        engine.add(request)
    emitted, finished, accepted, rejected = {request.id: [] for request in requests}, 0, 0, 0
    while finished < len(requests):
        round_ = engine.step(PermitMode.ON)
        assert not round_.fault and not round_.failure
        for output in round_.outputs:
            emitted[output.request_id] += zip(output.tokens, output.logprobs, strict=True)
            finished += output.finish is not None
            accepted, rejected = accepted + output.accepted, rejected + output.rejected
    assert all(len(emitted[request.id]) == request.max_tokens for request in requests)
    return emitted, accepted, rejected


def load(kernels, folder, algorithm=Algorithm.COUPLED, **shape):
    settings = Settings(TOKENIZER_SIZE, max_depth=5, algorithm=algorithm, kv_tokens=2**15)
    target = load_target(write_checkpoint(folder / "target", **shape), settings, kernels)
    return target, DraftProposer.load(
        write_checkpoint(folder / "draft", noise=0.1, **shape), target
    )


@forms("c", ON_GPU)
def test_output_is_the_same_at_every_depth_with_either_proposer_and_alone(kernels, tmp_path):
    target, draft = load(kernels, tmp_path, max_position_embeddings=1024)
    requests = make_requests([700, *range(1, 300, 13)], max_tokens=64)
    expected, _, _ = generate(target, requests)
    rounded = DraftProposer.load(tmp_path / "draft", target, 0.01, quantized=True)
    for proposer, depth in [(draft, 1), (draft, 5), (rounded, 3), (NgramProposer(), 4)]:
        emitted, accepted, rejected = generate(target, requests, proposer, depth)
        assert emitted == expected
        assert accepted and rejected
    for request in requests[:3]:
        assert generate(target, [request])[0][request.id] == expected[request.id]


@forms("interpreter")
def test_the_engine_speculates_through_tritons_interpreter(kernels, tmp_path):
    target, draft = load(kernels, tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    requests = make_requests([2, 3], max_tokens=4)
    emitted, accepted, _ = generate(target, requests, draft, depth=2)
    assert emitted == generate(target, requests)[0]
    assert accepted


def ready_to_speculate(kernels, folder, algorithm):
    target, draft = load(kernels, folder, algorithm, num_hidden_layers=1, num_key_value_heads=1)
    engine = Engine(target, Fixed(2))
    engine.use_proposer(draft)
    for request in make_requests([1, 1], max_tokens=9):
        engine.add(request)
    engine.step(PermitMode.ON)
    return engine


@forms("interpreter")
def test_a_round_reads_one_tensor_from_the_device(kernels, tmp_path, monkeypatch):
    engine, events = ready_to_speculate(kernels, tmp_path, Algorithm.REJECTION), []

    def spy(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or original(*args))

    spy(kernels, "accept")
    for name in ("tolist", "item", "__bool__", "__int__", "__float__"):
        spy(torch.Tensor, name)
    assert engine.step(PermitMode.ON).drafts == 4
    # The commits, and then each request's logprobs, which are on the host by then.
    assert events == ["accept", "tolist", "tolist", "tolist"]


@forms(ON_GPU)
@pytest.mark.parametrize("algorithm", list(Algorithm))
def test_the_host_waits_for_the_device_once_in_a_round(kernels, tmp_path, algorithm):
    engine = ready_to_speculate(kernels, tmp_path, algorithm)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            assert engine.step(PermitMode.ON).drafts == 4
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [it.filename for it in caught if "called a synchronizing" in str(it.message)]
    assert len(waits) == 1
