"""Engines on tiny models, and the plain decoder that they must agree with."""

from collections import defaultdict
from dataclasses import dataclass, field

from hack.support.tiny import TOKENIZER_SIZE
from specrelease_pod.depth.policies import Fixed
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.request import Finish, Request, Sampling
from specrelease_runtime.engine.sampling import RowContext, shape
from specrelease_runtime.engine.settings import Settings
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import place_target
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.model.batch import Batch, Extent
from specrelease_runtime.proposers.draft import DraftProposer
from specrelease_runtime.proposers.ngram import NgramProposer

# Few tokens are likely, so output repeats itself and n-grams are often right.
NARROW = tuple((token, 9.0) for token in range(10, 14))
SAMPLINGS = (
    Sampling(logprobs=0),
    Sampling(logit_bias=NARROW, logprobs=0),
    Sampling(seed=1, temperature=0.8, logit_bias=NARROW, logprobs=0),
    Sampling(seed=2, temperature=1.0, top_k=5, top_p=0.9, min_p=0.05, logprobs=0),
    Sampling(seed=3, temperature=0.5, logit_bias=NARROW, frequency_penalty=0.3, logprobs=0),
    Sampling(presence_penalty=0.5, repetition_penalty=1.3, min_tokens=6, logprobs=0),
)


@dataclass
class Received:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish: Finish | None = None
    accepted: int = field(default=0, compare=False)
    rejected: int = field(default=0, compare=False)

    def extend(self, output):
        assert self.finish is None
        self.tokens += output.tokens
        self.logprobs += [logprobs.chosen for logprobs in output.logprobs]
        self.finish = output.finish
        self.accepted += output.accepted
        self.rejected += output.rejected


def make_engine(model, proposer=None, depth=0, **settings):
    """`proposer` is None, "ngram" or a draft model."""
    usual = {"vocabulary": TOKENIZER_SIZE, "max_depth": depth, "page_tokens": 4, "kv_tokens": 1024}
    engine = Engine(place_target(model, Settings(**usual | settings)), Fixed(depth))
    engine.use_proposer(make_proposer(proposer, engine.target))
    return engine


def make_proposer(proposer, target):
    if proposer is None:
        return None
    return NgramProposer() if proposer == "ngram" else DraftProposer(proposer, target)


def make_request(id_=0, sampling=SAMPLINGS[1], max_tokens=24, prompt=None, **fields):
    prompt = prompt or (*range(20, 29), *range(30, 31 + id_ % 7), 10, 11)
    return Request(id_, tuple(prompt), max_tokens, sampling, **fields)


def advance(engine, received, rounds=1, permit=PermitMode.ON):
    for _ in range(rounds):
        round_ = engine.step(permit)
        for output in round_.outputs:
            received[output.request_id].extend(output)
        engine.target.pool.check(ledger.table for ledger in engine.scheduler)
    return round_


def start(engine, *requests):
    for request in requests:
        engine.add(request)
    return defaultdict(Received)


def finish(engine, received, permit=PermitMode.ON):
    while len(engine.scheduler):
        assert advance(engine, received, permit=permit).failure is None
    return received


def run(engine, *requests, permit=PermitMode.ON):
    return finish(engine, start(engine, *requests), permit)


def note_starts(draft_model, monkeypatch):
    """A list that gets the position at which each of the model's forward passes starts."""
    forward, starts = type(draft_model).forward, []

    def noting(model, batch, kv, *tap):
        if model is draft_model:
            starts.append(batch.extents[0].start)
        return forward(model, batch, kv, *tap)

    monkeypatch.setattr(type(draft_model), "forward", noting)
    return starts


def decode_plainly(model, request, vocabulary=TOKENIZER_SIZE):
    """One request, one token at a time, with no scheduler, ledger, pool or verifier."""
    kernels, sampling, received = model.kernels, request.sampling, Received()
    kv = model.allocate_kv(1, len(request.prompt) + request.max_tokens)
    tokens, read, guide = list(request.prompt), 0, request.new_guide()
    while received.finish is None:
        logits = model.forward(Batch([Extent(tokens[read:], read, [0])]), kv)[:, :vocabulary]
        logprobs, read = kernels.log_softmax(logits)[0], len(tokens)
        shape(kernels, logits, [RowContext(request, tokens, guide=guide)])
        draw = Draw(sampling.temperature, sampling.seed, request.choice, position=len(tokens))
        token = kernels.sample(logits, [draw]).item()
        tokens.append(token)
        received.tokens.append(token)
        if sampling.logprobs is not None:
            received.logprobs.append(logprobs[token].item())
        if token in request.stop_tokens:
            received.finish = Finish.STOP
        elif len(received.tokens) == request.max_tokens:
            received.finish = Finish.LENGTH
    return received
