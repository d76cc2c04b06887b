"""Blocks on the wall clock, so that two pods' blocks cover the same time. Pure logic.

A request belongs to the block in which it ends. Each block is half of a pair: the operator finds
the other half in the pods of the other kind.
"""

import math
from collections import Counter

from specrelease_api.blocks import TPOT_WINDOW_TOKENS, WASHOUT_SHARE, Block, Pair, bucket_of
from specrelease_api.control import Grant, Meter, Mode
from specrelease_api.outcomes import counts_of
from specrelease_pod.agent.replies import Reply
from specrelease_pod.governor.blocks import Progress
from specrelease_pod.governor.pace import Paces

# A pod that joins the traffic is empty, and so faster, until about this many requests' time.
_FILLING_TIMES = 3
_REQUESTS_KEPT = 50


class ClockBlocks:
    def __init__(self, *, speculative: bool) -> None:
        self.mean_seconds = self.mean_tokens = 0.0
        """Of recent requests."""
        self._speculative = speculative
        self._grant = Grant()
        self._counts: Counter[str] = Counter()
        self._paces: Paces | None = None
        self._ended = 0
        self._loaded_since = math.inf
        self._start = 0.0
        self._replies: list[Reply] = []
        self._pairs: list[Pair] = []

    @property
    def meter(self) -> Meter:
        paces = tuple(self._paces.by_level.values()) if self._paces else None
        return Meter(trial=self._grant.trial, paces=paces, **self._counts)

    @property
    def washout_seconds(self) -> float:
        filling = min(_FILLING_TIMES, self._grant.block_decode_times) * self.mean_seconds
        return max(WASHOUT_SHARE * self._grant.block_seconds, filling)

    def regrant(self, grant: Grant, now: float) -> None:
        if grant.trial != self._grant.trial:
            self._counts.clear()
            self._pairs, self._paces = [], None
            self._loaded_since = max(self._loaded_since, now - self.washout_seconds)
        if grant.timed and not self._paces:
            self._paces = Paces()
        self._grant = grant

    def arrive(self, now: float) -> None:
        self._loaded_since = min(self._loaded_since, now)

    def interrupt(self) -> None:
        """Its load is no longer the other pods': wash out again."""
        self._loaded_since = math.inf

    def count(self, reply: Reply, *, replayed: bool) -> None:
        if replayed:
            self._counts.update(replayed_requests=int(reply.served))
        else:
            speculated = reply.tokens * self._speculative
            self._counts.update(tokens=reply.tokens, speculated_tokens=speculated)

    def measure(self, reply: Reply, beside: int) -> None:
        """`beside` requests were still open."""
        self.advance(reply.ended)
        self._replies.append(reply)
        if (decoding := reply.decoding) is None:
            return
        self._ended = min(self._ended + 1, _REQUESTS_KEPT)
        self.mean_seconds += (reply.ended - reply.arrived - self.mean_seconds) / self._ended
        self.mean_tokens += (reply.tokens - self.mean_tokens) / self._ended
        if self._paces and self._grant.timed:
            tokens, seconds = decoding
            # As a stretch of a round with that many requests, to which only this one added tokens.
            decoded = dict.fromkeys(range(beside), 0) | {beside: tokens}
            waits = () if reply.wait is None else (reply.wait,)
            stretch = Progress(0, seconds / len(decoded), decoded, waits)
            self._paces.record(stretch, self._grant.block_seconds)

    def advance(self, now: float) -> None:
        length = self._grant.block_seconds
        if (start := now // length * length) == self._start:
            return
        is_washed_out = self._start >= self._loaded_since + self.washout_seconds
        if self._grant.mode is Mode.BLOCKS and is_washed_out:
            block, other = _block(self._replies, length), Block()
            speculative, baseline = (block, other) if self._speculative else (other, block)
            end = round(self._start + length, 3)
            self._pairs.append(Pair(ended_at=end, speculative=speculative, baseline=baseline))
        self._start, self._replies = start, []

    def take_pairs(self) -> list[Pair]:
        pairs, self._pairs = self._pairs, []
        return pairs


def _block(replies: list[Reply], length: float) -> Block:
    decoded = [decoding for reply in replies if (decoding := reply.decoding)]
    waits = (reply.wait for reply in replies if reply.wait is not None)
    return Block(
        seconds=length,
        tokens=sum(tokens for tokens, _ in decoded),
        request_seconds=sum(seconds for _, seconds in decoded),
        tpot=Counter(
            bucket_of(s / tokens) for tokens, s in decoded if tokens >= TPOT_WINDOW_TOKENS
        ),
        ttft=Counter(map(bucket_of, waits)),
        **counts_of(Counter(reply.ending.outcome for reply in replies)),
    )
