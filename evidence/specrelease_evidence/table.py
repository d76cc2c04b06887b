"""Pairs of blocks as arrays, which is how the gate reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from specrelease_api.blocks import SUMS, Histogram, Pair, PodDemand
from specrelease_api.findings import Outcomes

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Table:
    """Each column is [pair, arm], with the speculative arm first."""

    seconds: Array
    tokens: Array
    request_seconds: Array
    requests: Array
    errors: Array
    refused: Array
    abandoned: Array
    tpot: Array
    """[pair, arm, bucket]. Only ratios are read from it, so the first bucket can be any."""
    ttft: Array
    by_level: Array
    """[pair, arm, (tokens, request-seconds), level]. A block that knows no levels is all at 0."""
    weights: Array
    """[pair, level]: see `PodDemand`."""
    demand: Array
    """[pair]. The request-seconds that the weights are of."""
    has_levels: NDArray[np.bool_]
    """[pair]."""

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> Self:
        blocks = [block for pair in pairs for block in (pair.speculative, pair.baseline)]
        rows = [[getattr(block, name) for name in SUMS] for block in blocks]
        columns = np.array(rows, dtype=np.float64).reshape(-1, 2, len(SUMS)).transpose(2, 0, 1)
        tpot, ttft = _dense([b.tpot for b in blocks]), _dense([b.ttft for b in blocks])
        splits = [it.by_level or {0: (it.tokens, it.request_seconds)} for it in blocks]
        demands = [pair.demand or _own_demand(pair) for pair in pairs]
        width = 1 + max(chain([0], *splits, *(it.weights for it in demands)))
        by_level = np.array([[it.get(level, (0, 0)) for level in range(width)] for it in splits])
        weights = np.array([[it.weights.get(level, 0) for level in range(width)] for it in demands])
        return cls(
            **dict(zip(SUMS, columns, strict=True)),
            tpot=tpot,
            ttft=ttft,
            by_level=by_level.astype(float).reshape(-1, 2, width, 2).swapaxes(2, 3),
            weights=weights.astype(float).reshape(-1, width),
            demand=np.array([it.request_seconds for it in demands], dtype=float),
            has_levels=np.array([pair.demand is not None for pair in pairs], dtype=bool),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, pairs: slice | NDArray[np.bool_]) -> Self:
        return type(self)(**{name: column[pairs] for name, column in vars(self).items()})

    def widened(self, levels: int) -> Self:
        more = (0, max(levels - self.weights.shape[1], 0))
        by_level = np.pad(self.by_level, [(0, 0)] * 3 + [more])
        return replace(self, by_level=by_level, weights=np.pad(self.weights, [(0, 0), more]))

    def outcomes(self, arm: int) -> Outcomes:
        columns = self.requests, self.errors, self.refused, self.abandoned
        return Outcomes.of(*(int(column[:, arm].sum()) for column in columns))

    @property
    def concurrency(self) -> Array:
        """Each pair's mean number of requests decoding, over both of its blocks."""
        seconds = np.maximum(self.seconds.sum(axis=1), 1e-9)
        return np.asarray(self.request_seconds.sum(axis=1) / seconds)


def _own_demand(pair: Pair) -> PodDemand:
    seconds = pair.speculative.request_seconds + pair.baseline.request_seconds
    return PodDemand(request_seconds=seconds, weights={0: seconds})


def _dense(histograms: Sequence[Histogram]) -> Array:
    buckets = {bucket for histogram in histograms for bucket in histogram} or {0}
    first, width = min(buckets), max(buckets) - min(buckets) + 1
    counts = np.zeros((len(histograms), width))
    for row, histogram in zip(counts, histograms, strict=True):
        row[[bucket - first for bucket in histogram]] = list(histogram.values())
    return counts.reshape(-1, 2, width)
