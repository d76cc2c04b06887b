"""Which drafts the target accepts.

Both verifiers give a token for every row, and a draft is accepted while it equals that token.
The coupled one takes the very sample that the target would have drawn with no drafts at all.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specrelease_runtime.engine.ledger import Verdict
from specrelease_runtime.engine.round import FaultError, Reason
from specrelease_runtime.engine.sampling import Stream, draw, probabilities, read_logprobs, shape
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.kernels.acceptance import Branch
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.proposers.interface import Proposal


def judge(
    kernels: Kernels,
    algorithm: Algorithm,
    logits: Tensor,  # [rows, vocabulary]: for each entry, one row and one more for each draft
    proposals: Sequence[tuple[Entry, Proposal]],
) -> list[Verdict]:
    draws: list[Draw] = []
    branches: list[Branch] = []
    scores: list[Tensor | None] = []
    for entry, proposal in proposals:
        ledger, request, drafts = entry.ledger, entry.ledger.request, proposal.drafts
        rows = logits[len(draws) : len(draws) + len(drafts) + 1]
        scored = request.audited or request.sampling.logprobs is not None
        scores.append(kernels.log_softmax(rows) if scored else None)
        for depth in range(len(drafts) + 1):
            shape(kernels, rows[depth], request, ledger.tokens, drafts[:depth])
            noise = draw(request, entry.end + depth)
            if algorithm is Algorithm.REJECTION and noise.temperature and depth < len(drafts):
                noise = _accept_or_resample(kernels, rows[depth], noise, proposal, depth)
            draws.append(noise)
        branches.append(Branch(drafts, entry.end, ledger.remaining, request.stop_tokens))

    commits = kernels.accept(kernels.sample(logits, draws), branches)
    verdicts = []
    for (entry, _), commit, score in zip(proposals, commits, scores, strict=True):
        if commit.kv_length != entry.end + commit.accepted:
            message = "the synchronised KV length is not that of the accepted drafts"
            expected = entry.end + commit.accepted
            raise FaultError(Reason.CACHE_INVARIANT, message, commit.kv_length, expected)
        top = entry.ledger.request.sampling.logprobs or 0
        logprobs = () if score is None else read_logprobs(score, commit.tokens, top)
        verdicts.append(Verdict(commit.tokens, commit.accepted, logprobs))
    return verdicts


def _accept_or_resample(
    kernels: Kernels, row: Tensor, noise: Draw, proposal: Proposal, depth: int
) -> Draw:
    """Rejection sampling. Leaves in `row` the draft alone, or else the residual distribution."""
    token = proposal.drafts[depth]
    target = probabilities(kernels, row, noise.temperature)
    certain = torch.zeros_like(target)
    certain[token] = 1
    proposed = proposal.distributions[depth] if proposal.distributions else certain
    residual = (target - proposed).clamp_(min=0)
    uniform = replace(noise, stream=Stream.ACCEPTANCE).uniform()
    accepted = (uniform * proposed[token].double() < target[token]) | (residual.max() == 0)
    row.copy_(torch.where(accepted, certain, residual).log_())
    return replace(noise, temperature=1.0)
