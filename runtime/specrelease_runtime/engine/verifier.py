"""Which drafts the target accepts.

Both verifiers give a token for every row, and a draft is accepted while it equals that token.
The coupled one takes the very sample that the target would have drawn with no drafts at all.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from specrelease_pod.fault import FaultError, FaultKind
from specrelease_runtime.engine.ledger import DraftVerdict
from specrelease_runtime.engine.proposer import Proposal, unread_of
from specrelease_runtime.engine.sampling import (
    RowContext,
    Stream,
    draw,
    on_device,
    pick_logprobs,
    read_logprobs,
    shape,
)
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.kernels.acceptance import Branch
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.kernels.shaping import Trial


def judge(
    kernels: Kernels,
    algorithm: Algorithm,
    logits: Tensor,  # [rows, vocabulary]: for each entry, one row and one more for each draft
    proposals: Sequence[tuple[Entry, Proposal]],
) -> list[DraftVerdict]:
    places: list[RowContext] = []
    draws: list[Draw] = []
    branches: list[Branch] = []
    scored: list[tuple[int, slice, Tensor, int]] = []
    for index, (entry, proposal) in enumerate(proposals):
        ledger, request = entry.ledger, entry.ledger.request
        drafts, unread, top = proposal.drafts, proposal.unread, request.sampling.logprobs
        if request.audited or top is not None:
            rows = slice(len(draws), len(draws) + len(drafts) + 1)
            scored.append((index, rows, kernels.log_softmax(logits[rows]), top or 0))
        for depth in range(len(drafts) + 1):
            places.append(RowContext(request, ledger.tokens, drafts[:depth], unread, ledger.guide))
            draws.append(draw(request, entry.end + depth))
        branches.append(Branch(drafts, entry.end, ledger.remaining, request.stop_tokens, unread))

    shape(kernels, logits, places)
    if algorithm is Algorithm.REJECTION:
        _try_drafts(kernels, logits, draws, [proposal for _, proposal in proposals])
    samples = kernels.sample(logits, draws)
    # These copies are queued ahead of acceptance, so its wait for the device is theirs too.
    picked = {
        index: pick_logprobs(logprobs, samples[rows], top).to("cpu", non_blocking=True)
        for index, rows, logprobs, top in scored
    }
    commits, verdicts = kernels.accept(samples, branches), []
    for index, (branch, commit) in enumerate(zip(branches, commits, strict=True)):
        if commit.kv_length != (expected := branch.kv_length + commit.accepted):
            message = "the synchronised KV length is not that of the accepted drafts"
            raise FaultError(FaultKind.CACHE_INVARIANT, message, commit.kv_length, expected)
        scores = read_logprobs(picked[index][: len(commit.tokens)]) if index in picked else ()
        verdicts.append(DraftVerdict(commit.tokens, commit.accepted, scores))
    return verdicts


def _try_drafts(
    kernels: Kernels, logits: Tensor, draws: list[Draw], proposals: Sequence[Proposal]
) -> None:
    """Rejection sampling. It rewrites the row and the draw of each draft that is not greedy."""
    trials, drafts, first = [], [], 0
    for proposal in proposals:
        for depth, token in enumerate(proposal.drafts):
            if (noise := draws[first + depth]).temperature:
                uniform = replace(noise, stream=Stream.ACCEPTANCE).uniform()
                proposed = proposal.distributions[depth] if proposal.distributions else None
                trials.append(Trial(first + depth, noise.temperature, uniform, proposed))
                drafts.append(token)
                draws[first + depth] = replace(noise, temperature=1.0)
        first += len(proposal.drafts) + 1
    if trials:
        kernels.resample(logits, trials, on_device(kernels, drafts, unread_of(proposals)))
