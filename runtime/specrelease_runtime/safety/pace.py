"""How fast a pod runs at each level of load, for comparing one revision with another."""

import math
from collections import defaultdict
from dataclasses import dataclass

from specrelease_api.blocks import Moments, Pace, level_of
from specrelease_runtime.safety.blocks import Progress

_SAMPLES_IN_A_BLOCK = 3


@dataclass(slots=True)
class _OpenSample:
    seconds: float = 0.0
    tokens: int = 0
    request_seconds: float = 0.0
    first_tokens: int = 0
    log_ttft: float = 0.0


class Paces:
    """A sample is a stretch of running time at one level, which need not be unbroken."""

    def __init__(self) -> None:
        self.by_level: dict[int, Pace] = {}
        self._open: defaultdict[int, _OpenSample] = defaultdict(_OpenSample)

    def record(self, progress: Progress, block_seconds: float) -> None:
        level, seconds = level_of(len(progress.decoded)), progress.end - progress.start
        sample = self._open[level]
        sample.seconds += seconds
        sample.tokens += sum(progress.decoded.values())
        sample.request_seconds += len(progress.decoded) * seconds
        sample.first_tokens += len(progress.first_token_seconds)
        sample.log_ttft += sum(math.log(max(it, 1e-6)) for it in progress.first_token_seconds)
        if sample.seconds * _SAMPLES_IN_A_BLOCK >= block_seconds and sample.tokens:
            self._close(level, self._open.pop(level))

    def _close(self, level: int, sample: _OpenSample) -> None:
        pace = self.by_level.get(level, Pace(level=level))
        goodput = Moments.of(math.log(sample.tokens / sample.request_seconds))
        ttft = (
            Moments.of(sample.log_ttft / sample.first_tokens) if sample.first_tokens else Moments()
        )
        self.by_level[level] = pace.replace(goodput=pace.goodput + goodput, ttft=pace.ttft + ttft)
