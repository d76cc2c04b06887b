"""Blocks on the wall clock, so that two pods' blocks cover the same time. Pure logic.

A request belongs to the block in which it ends. Each block is half of a pair: the operator finds
the other half in the pods of the other kind.
"""

import math
from collections import Counter

from specrelease_api.blocks import TPOT_WINDOW_TOKENS, WASHOUT_SHARE, Block, Pair, bucket_of
from specrelease_api.control import Grant, Mode
from specrelease_api.outcomes import RequestOutcome, counts_of
from specrelease_pod.governor.demand import DemandMeter
from specrelease_pod.governor.progress import Progress
from specrelease_pod.governor.requests import RequestRecord
from specrelease_pod.governor.trial import TrialMeter

# A pod that joins the traffic is empty, and so faster, until about this many requests' time.
_FILLING_TIMES = 3
_REQUESTS_KEPT = 50


class ClockBlocks:
    def __init__(self, *, speculative: bool) -> None:
        self.mean_seconds = self.mean_tokens = 0.0
        """Of recent requests."""
        self._speculative = speculative
        self.trial = TrialMeter()
        self._ended = 0
        self._loaded_since = math.inf
        self._start = 0.0
        self._requests: list[RequestRecord] = []
        self._demand = DemandMeter()
        self._sampled_at: float | None = None

    @property
    def washout_seconds(self) -> float:
        filling = min(_FILLING_TIMES, self.trial.grant.block_decode_times) * self.mean_seconds
        return max(WASHOUT_SHARE * self.trial.grant.block_seconds, filling)

    def regrant(self, grant: Grant, now: float) -> None:
        if grant.trial != self.trial.grant.trial:
            self._loaded_since = max(self._loaded_since, now - self.washout_seconds)
        self.trial.regrant(grant)

    def arrive(self, now: float) -> None:
        self._loaded_since = min(self._loaded_since, now)

    def interrupt(self) -> None:
        """Its load is no longer the other pods': wash out again."""
        self._loaded_since = math.inf

    def sample_load(self, now: float, requests: int) -> None:
        """With no record of rounds, open requests stand for the batch in the pod's day."""
        since, self._sampled_at = self._sampled_at or now, now
        self._demand.record(Progress(since, now, dict.fromkeys(range(requests), 0)))
        self.trial.day = self._demand.day

    def count(self, request: RequestRecord, *, replayed: bool) -> None:
        if replayed:
            self.trial.counts.update(
                replayed_requests=int(request.outcome is RequestOutcome.SERVED)
            )
        else:
            speculated = request.tokens * self._speculative
            self.trial.counts.update(tokens=request.tokens, speculated_tokens=speculated)

    def measure(self, request: RequestRecord, beside: int) -> None:
        """`beside` requests were still open."""
        self.advance(request.ended)
        self._requests.append(request)
        if (decoding := request.decoding) is None:
            return
        self._ended = min(self._ended + 1, _REQUESTS_KEPT)
        self.mean_seconds += (request.ended - request.arrived - self.mean_seconds) / self._ended
        self.mean_tokens += (request.tokens - self.mean_tokens) / self._ended
        if paces := self.trial.paces:
            tokens, seconds = decoding
            # As a stretch of a round with that many requests, to which only this one added tokens.
            decoded = dict.fromkeys(range(beside), 0) | {beside: tokens}
            waits = () if request.wait is None else (request.wait,)
            stretch = Progress(0, seconds / len(decoded), decoded, waits)
            paces.record(stretch, self.trial.grant.block_seconds)

    def advance(self, now: float) -> None:
        length = self.trial.grant.block_seconds
        if (start := now // length * length) == self._start:
            return
        is_washed_out = self._start >= self._loaded_since + self.washout_seconds
        if self.trial.grant.mode is Mode.BLOCKS and is_washed_out:
            block, other = _block(self._requests, length), Block()
            speculative, baseline = (block, other) if self._speculative else (other, block)
            end = round(self._start + length, 3)
            self.trial.add_pair(Pair(ended_at=end, speculative=speculative, baseline=baseline))
        self._start, self._requests = start, []


def _block(requests: list[RequestRecord], length: float) -> Block:
    decoded = [decoding for request in requests if (decoding := request.decoding)]
    waits = (request.wait for request in requests if request.wait is not None)
    return Block(
        seconds=length,
        tokens=sum(tokens for tokens, _ in decoded),
        request_seconds=sum(seconds for _, seconds in decoded),
        tpot=Counter(
            bucket_of(s / tokens) for tokens, s in decoded if tokens >= TPOT_WINDOW_TOKENS
        ),
        ttft=Counter(map(bucket_of, waits)),
        **counts_of(Counter(request.outcome for request in requests)),
    )
