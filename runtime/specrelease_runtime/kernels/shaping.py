"""Rewriting rows of logits before they are sampled: what is asked, and the rules in plain torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# A nucleus is nearly always this small, and sorting a whole vocabulary is slow.
_LIKELY_NUCLEUS = 512


class Filter(NamedTuple):
    """Top-k, top-p and min-p for one row, applied in that order. Ties at an edge are all kept."""

    row: int
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def reach(self) -> float:
        """How far below the largest logit min-p reaches."""
        return -self.temperature * math.log(self.min_p) if self.min_p > 0 else math.inf


class Trial(NamedTuple):
    """One draft before the rejection verifier."""

    row: int
    temperature: float
    uniform: float
    proposed: Tensor | None = None
    """The [vocabulary] probabilities that the draft was drawn from; None if it was certain."""


def nucleus_floor(shares: Tensor, top_p: float) -> Tensor:
    """The least probability in the smallest set of likeliest tokens that reaches `top_p`."""
    for size in (min(_LIKELY_NUCLEUS, len(shares)), len(shares)):
        likeliest = shares.topk(size).values
        # Summed on the host: a GPU's running sums vary from one call to the next.
        short = int((likeliest.cpu().double().cumsum(0) < top_p).sum())
        if short < size:
            break
    return likeliest[min(short, size - 1)]


def draft_or_residual(target: Tensor, trial: Trial, draft: int) -> Tensor:
    """Rejection sampling against the target's probabilities: the logits left to sample from."""
    certain = torch.zeros_like(target)
    certain[draft] = 1
    proposed = certain if trial.proposed is None else trial.proposed
    residual = (target - proposed).clamp_(min=0)
    accepted = (trial.uniform * proposed[draft].double() < target[draft]) | (residual.max() == 0)
    return torch.where(accepted, certain, residual).log_()
