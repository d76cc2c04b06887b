"""Pairs of blocks as arrays, which is how the gate reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from specrelease_api.blocks import Histogram, Pair
from specrelease_api.findings import Outcomes

Array = NDArray[np.float64]
SUMS = ("seconds", "tokens", "request_seconds", "requests", "errors", "refused", "abandoned")
"""The fields of a block that add up."""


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

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> Self:
        blocks = [block for pair in pairs for block in (pair.speculative, pair.baseline)]
        rows = [[getattr(block, name) for name in SUMS] for block in blocks]
        columns = np.array(rows, dtype=np.float64).reshape(-1, 2, len(SUMS)).transpose(2, 0, 1)
        tpot, ttft = _dense([b.tpot for b in blocks]), _dense([b.ttft for b in blocks])
        return cls(**dict(zip(SUMS, columns, strict=True)), tpot=tpot, ttft=ttft)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, pairs: slice | NDArray[np.bool_]) -> Self:
        return type(self)(**{name: column[pairs] for name, column in vars(self).items()})

    def outcomes(self, arm: int) -> Outcomes:
        columns = self.requests, self.errors, self.refused, self.abandoned
        return Outcomes.of(*(int(column[:, arm].sum()) for column in columns))

    @property
    def concurrency(self) -> Array:
        """Each pair's mean number of requests decoding, over both of its blocks."""
        seconds = np.maximum(self.seconds.sum(axis=1), 1e-9)
        return np.asarray(self.request_seconds.sum(axis=1) / seconds)


def _dense(histograms: Sequence[Histogram]) -> Array:
    buckets = {bucket for histogram in histograms for bucket in histogram} or {0}
    first, width = min(buckets), max(buckets) - min(buckets) + 1
    counts = np.zeros((len(histograms), width))
    for row, histogram in zip(counts, histograms, strict=True):
        row[[bucket - first for bucket in histogram]] = list(histogram.values())
    return counts.reshape(-1, 2, width)
