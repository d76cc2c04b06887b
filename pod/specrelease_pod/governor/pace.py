"""How fast a pod runs at each level of load, for comparing one revision with another."""

import math
from collections import defaultdict
from dataclasses import dataclass

from specrelease_api.blocks import Moments, Pace, level_of
from specrelease_pod.governor.progress import Progress

_SAMPLES_IN_A_BLOCK = 3


@dataclass(slots=True)
class _OpenSample:
    seconds: float = 0.0
    tokens: float = 0.0
    request_seconds: float = 0.0
    first_tokens: int = 0
    log_ttft: float = 0.0


class Paces:
    """A sample is a stretch of running time at one level, which need not be unbroken.

    All is timed twice, with and without the requests that wait: the other revision's pods may be
    of an image that knows only the second way.
    """

    def __init__(self) -> None:
        self.by_level: dict[tuple[int, bool], Pace] = {}
        self._open: defaultdict[tuple[int, bool], _OpenSample] = defaultdict(_OpenSample)

    def record_round(
        self, progress: Progress, block_seconds: float, open_requests: int, worth: float = 1.0
    ) -> None:
        """Each token counts as `worth`."""
        decoding, waits = len(progress.decoded), progress.first_token_seconds
        # In the batch that they make: a full pod spends almost no time at the size below.
        self._note_waits((level_of(decoding + len(waits)), False), waits)
        self._note_waits((level_of(open_requests), True), waits)
        waited = (open_requests - decoding) * (progress.end - progress.start)
        self._add((level_of(decoding), False), progress, 0, block_seconds, worth)
        self._add((level_of(open_requests), True), progress, waited, block_seconds, worth)

    def record(self, progress: Progress, block_seconds: float) -> None:
        """For an agent, which sees a request's wait only as its time to first token."""
        level, waits = level_of(len(progress.decoded)), progress.first_token_seconds
        for with_waiting in (False, True):
            self._note_waits((level, with_waiting), waits)
            self._add((level, with_waiting), progress, with_waiting * sum(waits), block_seconds)

    def _note_waits(self, key: tuple[int, bool], waits: tuple[float, ...]) -> None:
        self._open[key].first_tokens += len(waits)
        self._open[key].log_ttft += sum(math.log(max(it, 1e-6)) for it in waits)

    def _add(
        self,
        key: tuple[int, bool],
        progress: Progress,
        waited: float,
        block_seconds: float,
        worth: float = 1.0,
    ) -> None:
        sample, seconds = self._open[key], progress.end - progress.start
        sample.seconds += seconds
        sample.tokens += worth * sum(progress.decoded.values())
        sample.request_seconds += len(progress.decoded) * seconds + waited
        if sample.seconds * _SAMPLES_IN_A_BLOCK >= block_seconds and sample.tokens:
            self._close(key, self._open.pop(key))

    def _close(self, key: tuple[int, bool], sample: _OpenSample) -> None:
        pace = self.by_level.get(key, Pace(level=key[0], with_waiting=key[1]))
        goodput = Moments.of(math.log(sample.tokens / sample.request_seconds))
        ttft = (
            Moments.of(sample.log_ttft / sample.first_tokens) if sample.first_tokens else Moments()
        )
        self.by_level[key] = pace.replace(goodput=pace.goodput + goodput, ttft=pace.ttft + ttft)
