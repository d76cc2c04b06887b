"""Pairs of blocks on live traffic. Pure logic: the clock and the coin are passed in.

Blocks change only between rounds, and a round belongs wholly to the block in which it began:
its tokens and its time are never parted, which would favour the arm with the longer rounds.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from specrelease_api.blocks import TPOT_WINDOW_TOKENS, WASHOUT_SHARE, Block, Pair, bucket_of
from specrelease_api.outcomes import RequestOutcome, counts_of

HEADROOM = 1.3
"""How far an allowance must exceed what a block, or a turn, is expected to output."""
# Assumed even where output does not rise, as under open-loop load: the reserve then covers a burst.
_LEAST_SPEEDUP = 2.0


@dataclass(frozen=True, slots=True)
class Progress:
    """One round of live traffic."""

    start: float
    """When the round before it ended, or when this one began if the engine was idle."""
    end: float
    decoded: Mapping[int, int]
    """Tokens for each request that was past its first, with 0 for those that were left waiting."""
    first_token_seconds: tuple[float, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(self.decoded.values()) + len(self.first_token_seconds)


@dataclass(slots=True)
class _OpenBlock:
    speculative: bool
    start: float
    seconds: float
    funds: float
    """What was unspent as the pair began. Both blocks end early rather than output more: if only
    the speculative one did, it would miss the bursts that weigh on the baseline."""
    measured_from: float = 0.0
    """The end of the last round that began in the washout."""
    output: int = 0
    """Every token, with first tokens and the washout."""
    tokens: int = 0
    request_seconds: float = 0.0
    outcomes: Counter[RequestOutcome] = field(default_factory=Counter)
    tpot: Counter[int] = field(default_factory=Counter)
    ttft: Counter[int] = field(default_factory=Counter)
    windows: dict[int, tuple[float, int]] = field(default_factory=dict)

    def is_washed_out(self, now: float) -> bool:
        return now >= self.start + WASHOUT_SHARE * self.seconds

    def is_over(self, now: float, round_tokens: int) -> bool:
        return now >= self.start + self.seconds or self.output + round_tokens > self.funds

    def record(self, progress: Progress) -> None:
        self.output += progress.tokens
        if not self.is_washed_out(progress.start):
            self.measured_from = progress.end
            return
        self.tokens += sum(progress.decoded.values())
        self.request_seconds += len(progress.decoded) * (progress.end - progress.start)
        self.ttft.update(map(bucket_of, progress.first_token_seconds))
        windows, self.windows = self.windows, {}
        for request, tokens in progress.decoded.items():
            since, count = windows.get(request, (progress.start, 0))
            count += tokens
            if count >= TPOT_WINDOW_TOKENS:
                self.tpot[bucket_of((progress.end - since) / count)] += 1
            else:
                self.windows[request] = since, count

    def close(self, now: float) -> Block:
        return Block(
            seconds=now - max(self.measured_from, self.start + WASHOUT_SHARE * self.seconds),
            tokens=self.tokens,
            request_seconds=self.request_seconds,
            tpot=dict(self.tpot),
            ttft=dict(self.ttft),
            **counts_of(self.outcomes),
        )


class Blocks:
    def __init__(
        self,
        coin: Callable[[], bool],
        epoch_time: Callable[[float], float],
        keep: Callable[[Pair], None],
    ) -> None:
        """`epoch_time` turns a reading of the clock into seconds since the Unix epoch."""
        self._coin = coin
        self._epoch_time = epoch_time
        self._open: _OpenBlock | None = None
        self._first: Block | None = None
        self._keep = keep
        self._plain_rate = _Rate()
        self._speedup = _LEAST_SPEEDUP
        self.concurrency = 0.0
        """The mean number of requests decoding, over roughly the last two blocks."""
        self._last_end = 0.0
        self._gap: tuple[float, float] | None = None
        """When the holdback's wait began, and its length as a share of the mean."""

    @property
    def in_baseline(self) -> bool:
        return self._open is not None and not self._open.speculative

    def advance(
        self, now: float, seconds: float, unspent: int, round_tokens: int, *, may_begin: bool = True
    ) -> bool:
        """Whether a round that begins now, and outputs at most `round_tokens`, may speculate."""
        if self._open and self._open.is_over(now, round_tokens):
            self._end_block(self._open, now)
        funded = unspent >= self._cost(seconds) + round_tokens
        if not self._open and round_tokens and may_begin and funded:
            self._open = _OpenBlock(self._coin(), now, seconds, unspent)
        if self._open and self._open.speculative and unspent < round_tokens:
            self.discard()
        return self._open is not None and self._open.speculative

    def hold_back(self, now: float, seconds: float, percent: float, *, busy: bool) -> bool:
        """Likewise after promotion, when a pod speculates between pairs."""
        if self._open and self._open.is_over(now, 0):
            self._end_block(self._open, now)
        since, share = self._gap = self._gap or self._new_gap(now)
        if not self._open and busy and (now - since) * percent >= 100 * seconds * share:
            self._open = _OpenBlock(self._coin(), now, seconds, math.inf)
            self._gap = self._new_gap(now)
        return not self.in_baseline

    def record(self, progress: Progress, block_seconds: float, *, speculated: bool) -> None:
        """For every live round, in a pair or not."""
        block = self._open
        if block and block.speculative != speculated and block.is_washed_out(progress.start):
            self.discard()  # The engine's permit ran out, or the next one came too late.
        elif block:
            block.record(progress)
        speculative = block is not None and block.speculative
        self._plain_rate.record(progress, block_seconds, counted=not speculative)
        idle, busy = (
            math.exp(-max(seconds, 0) / (2 * block_seconds))
            for seconds in (progress.start - self._last_end, progress.end - progress.start)
        )
        self.concurrency = self.concurrency * idle * busy + len(progress.decoded) * (1 - busy)
        self._last_end = progress.end

    def record_end(self, now: float, outcome: RequestOutcome) -> None:
        if self._open and self._open.is_washed_out(now):
            self._open.outcomes[outcome] += 1

    def discard(self) -> None:
        """Give up the pair under way."""
        self._open = self._first = None

    def _new_gap(self, now: float) -> tuple[float, float]:
        """Uneven, so that pods which were promoted together do not hold back together."""
        return now, 0.5 + (self._coin() + 2 * self._coin() + 4 * self._coin()) / 7

    def _cost(self, seconds: float) -> float:
        return self._plain_rate.per_second * self._speedup * seconds * HEADROOM

    def _end_block(self, block: _OpenBlock, now: float) -> None:
        first = self._first
        self.discard()
        if block.speculative:
            self._learn_speedup(block, now)
        if not block.tokens:
            return
        if first is None:
            self._first = block.close(now)
            self._open = _OpenBlock(not block.speculative, now, block.seconds, block.funds)
            return
        second = block.close(now)
        speculative, baseline = (second, first) if block.speculative else (first, second)
        self._keep(
            Pair(
                ended_at=self._epoch_time(now),
                speculative=speculative,
                baseline=baseline,
                holdback=block.funds == math.inf or None,
            )
        )

    def _learn_speedup(self, block: _OpenBlock, now: float) -> None:
        """Quick to rise and slow to fall: a pair that is cut short wastes what it spent."""
        if block.is_washed_out(now) and 0 < self._plain_rate.per_second < math.inf:
            measured = block.output / (now - block.start) / self._plain_rate.per_second
            self._speedup = max(measured, (self._speedup + measured) / 2, _LEAST_SPEEDUP)


class _Rate:
    """Tokens for each second of the clock, over roughly the last two blocks."""

    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0
        self._last: float | None = None

    @property
    def per_second(self) -> float:
        """Infinite until something has been decoded, so that no allowance covers it."""
        return self._tokens / self._seconds if self._tokens and self._seconds else math.inf

    def record(self, progress: Progress, block_seconds: float, *, counted: bool) -> None:
        last, self._last = self._last, progress.end
        if not counted:
            return
        # After a long silence, the load that has just begun is all that is known.
        if last is None or progress.start - last > block_seconds:
            self._tokens, self._seconds, last = 0.0, 0.0, progress.start
        if self._tokens or progress.decoded:
            decay = math.exp((last - progress.end) / (2 * block_seconds))
            self._tokens = self._tokens * decay + progress.tokens
            self._seconds = self._seconds * decay + progress.end - last
