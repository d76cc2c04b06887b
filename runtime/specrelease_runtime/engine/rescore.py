"""Scoring a finished request again, with the target alone and a KV cache of its own.

Each token and its log-probability are compared. For sampled output of the rejection verifier, a
token need only be one that could have been drawn. With a tolerance, only log-probabilities are
compared for a request with a filter or a repetition penalty.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, field

from torch import Tensor

from specrelease_pod.fault import Fault, FaultKind
from specrelease_runtime.engine.pages import PageTable
from specrelease_runtime.engine.request import Guide, Output, Request
from specrelease_runtime.engine.sampling import (
    RowContext,
    draw,
    pick_logprobs,
    read_logprobs,
    shape,
)
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.model.batch import Batch, Extent

# Each row of logits is as long as the vocabulary, so few are held at once.
_MOST_SCORED_ROWS = 64


@dataclass(slots=True)
class Transcript:
    """All that an audited request was sent."""

    request: Request
    tokens: list[int] = field(default_factory=list, repr=False)
    logprobs: list[float] = field(default_factory=list, repr=False)
    accepted: int = 0
    rejected: int = 0

    def extend(self, output: Output) -> None:
        self.tokens.extend(output.tokens)
        self.logprobs.extend(logprobs.chosen for logprobs in output.logprobs)
        self.accepted += output.accepted
        self.rejected += output.rejected


def rescore(
    target: LoadedTarget, transcript: Transcript, tolerance: float
) -> Generator[bool, None, Fault | None]:
    """Yields after each forward, or False while it cannot start. Closing it returns its pages.

    A wrong KV row seldom changes a token at once, but it nearly always moves a log-probability,
    so those are compared too. With row-invariant kernels, `tolerance` can be 0.
    """
    request, table = transcript.request, PageTable()
    tokens, first = [*request.prompt, *transcript.tokens], len(request.prompt)
    guide = request.new_guide()
    try:
        while guide and not guide.is_ready():
            yield False
        while not target.pool.grow(table, len(tokens) - 1):
            yield False
        start = 0
        while start < len(tokens) - 1:
            most = max(start, first - 1) + _MOST_SCORED_ROWS
            end = min(start + target.limits.prefill_rows, most, len(tokens) - 1)
            wanted = max(end - max(start, first - 1), 0)
            extent = Extent(tokens[start:end], start, table.pages, wanted)
            logits = target.model.forward(Batch([extent]), target.kv)
            logits = logits[:, : target.limits.vocabulary]
            if wanted:
                fault = _compare(target, transcript, tokens, logits, end, tolerance, guide)
                if fault:
                    return fault
            start = end
            yield True
    finally:
        target.pool.shrink(table, 0)
    return None


def _compare(
    target: LoadedTarget,
    transcript: Transcript,
    tokens: list[int],
    logits: Tensor,  # [rows, vocabulary], the last for the token at position `last`
    last: int,
    tolerance: float,
    guide: Guide | None,
) -> Fault | None:
    kernels, request = target.model.kernels, transcript.request
    positions = range(last + 1 - len(logits), last + 1)
    sent = tokens[positions.start : positions.stop]
    scores = read_logprobs(pick_logprobs(kernels.log_softmax(logits), kernels.upload(sent), top=0))
    for position, score in zip(positions, scores, strict=True):
        error = abs(score.chosen - transcript.logprobs[position - len(request.prompt)])
        if error > tolerance:
            message = "a token's log-probability is not what the target alone gives"
            return Fault(FaultKind.AUDIT_MISMATCH, message, min(error, 1e9), tolerance)

    sampling = request.sampling
    # The least error can move a token across a filter's edge, and this penalty multiplies errors.
    if tolerance and (sampling.filters or sampling.repetition_penalty != 1):
        return None
    for position, row in zip(positions, logits, strict=True):
        row[tokens[position]] += tolerance
    shape(kernels, logits, [RowContext(request, tokens[:at], guide=guide) for at in positions])
    if target.settings.algorithm is Algorithm.REJECTION and sampling.temperature:
        # Its noise depends on the drafts, so any token of the distribution may be right.
        wrong = int((logits[list(range(len(sent))), sent] == -math.inf).sum())
    else:
        samples = kernels.sample(logits, [draw(request, position) for position in positions])
        wrong = sum(a != b for a, b in zip(samples.tolist(), sent, strict=True))
    if wrong:
        message = "tokens were sent that the target alone would not have sampled"
        return Fault(FaultKind.AUDIT_MISMATCH, message, wrong, 0)
    return None
