"""From a proposer's logits to its drafts, sampled as each request asks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from specrelease_runtime.engine.sampling import RowContext, Stream, draw, shape
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.engine.settings import Algorithm
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.kernels.noise import NO_TOKEN
from specrelease_runtime.kernels.unread import Unread


@dataclass(slots=True, eq=False)
class DraftBranch:
    entry: Entry
    read: int
    drafts: list[int] = field(default_factory=list)
    distributions: list[Tensor] = field(default_factory=list)
    confidence: float = 1.0
    """The proposer's own probability for all of `drafts`."""


class DraftSampler:
    def __init__(self, target: LoadedTarget, min_confidence: float | None) -> None:
        self.min_confidence = min_confidence or 0.0
        self._kernels = target.model.kernels
        self._vocabulary = target.limits.vocabulary
        self._coupled = target.settings.algorithm is Algorithm.COUPLED

    def extend(
        self, branches: Sequence[DraftBranch], logits: Tensor, unread: Unread | None = None
    ) -> list[DraftBranch]:
        """Add a draft to each from its row, and return those that go on."""
        kernels, logits = self._kernels, logits[:, : self._vocabulary]
        ledgers = [(branch.entry.ledger, branch.drafts) for branch in branches]
        places = [RowContext(it.request, it.tokens, own, unread, it.guide) for it, own in ledgers]
        shape(kernels, logits, places)
        stream = Stream.TARGET if self._coupled else Stream.DRAFT
        draws = [
            draw(it.entry.ledger.request, it.entry.end + len(it.drafts), stream) for it in branches
        ]
        if not self._coupled and any(it.temperature for it in draws):
            temperatures = kernels.upload([it.temperature or 1.0 for it in draws], logits.dtype)
            shares = kernels.probabilities(logits, temperatures[:, None])
            for branch, noise, row in zip(branches, draws, shares, strict=True):
                if noise.temperature:
                    branch.distributions.append(row)
        going = []
        tokens = kernels.sample(logits, draws)
        chances = self._chances(logits, tokens)
        drafts = tokens.tolist() if unread is None else unread.add(tokens)
        for branch, token, chance in zip(branches, drafts, chances, strict=True):
            if token == NO_TOKEN and unread is None:
                continue
            entry = branch.entry
            # The doubtful draft stays: dropping one for its value would bias rejection sampling.
            branch.drafts.append(token)
            branch.confidence *= chance
            ended = len(branch.drafts) == entry.depth or token in entry.ledger.request.stop_tokens
            if not ended and branch.confidence >= self.min_confidence:
                going.append(branch)
        return going

    def _chances(self, logits: Tensor, tokens: Tensor) -> list[float]:
        if not self.min_confidence:
            return [1.0] * len(tokens)
        logprobs = self._kernels.log_softmax(logits).gather(1, tokens.clamp(min=0)[:, None])
        return [math.exp(logprob) for (logprob,) in logprobs.tolist()]
