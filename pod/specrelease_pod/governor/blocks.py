"""Pairs of blocks on live traffic. Pure logic: the clock and the coin are passed in.

The arms run in slices, two at a time in random order, so that both meet each burst. A pair's two
blocks are the sums of a few such slices, or of fewer where speculation multiplies the output:
exposure is counted in tokens, so a large gain would otherwise take the longest to prove.

A slice lasts 3 s, a tenth of `blockSeconds` or a thirtieth of `blockDecodeTimes` decoding times,
whichever is longest, and under a light load goes on for 16 rounds. Its first fifth is a washout,
and a round after that in the wrong arm discards the pair. Two slices begin once the stage's
exposure has funded them at the pod's recent peak rate. If a burst outruns those funds, either ends
early by the same rule; two that are cut by anything else are discarded.

Blocks are whole with a model drafter on vLLM, which guesses worse after the tokens that it has
missed. Proof then takes about three times as long.
"""

import math
from collections.abc import Callable

from specrelease_api.blocks import WASHOUT_SHARE, Block, Pair, slices_of, total_of
from specrelease_api.outcomes import RequestOutcome
from specrelease_pod.governor.demand import DemandMeter
from specrelease_pod.governor.progress import Progress
from specrelease_pod.governor.slices import Slice

HEADROOM = 1.3
"""How far an allowance must exceed what a slice, or a turn, is expected to output."""
# Assumed even where output does not rise, as under open-loop load: the reserve then covers a burst.
_LEAST_SPEEDUP = 2.0
_PEAK_SLICES = 200
_CORRECTED_SLICES = 4


class Blocks:
    def __init__(
        self,
        coin: Callable[[], bool],
        epoch_time: Callable[[float], float],
        keep: Callable[[Pair], None],
        *,
        is_sliced: bool,
    ) -> None:
        """`epoch_time` turns a reading of the clock into seconds since the Unix epoch."""
        self.demand = DemandMeter()
        self.concurrency = 0.0
        """The mean number of requests decoding, over roughly the last two slices."""
        self.correction = 1.0
        """What recent slices' tokens with drafts were worth: see `Yields`."""
        self._coin = coin
        self._epoch_time = epoch_time
        self._keep = keep
        self._is_sliced = is_sliced
        self._open: Slice | None = None
        self._first: Block | None = None
        self._gathered: list[tuple[Block, Block]] = []
        self._wanted = 1
        self._spent = 0.0
        """The speculative slices so far, each counted as its output over one at K=0, if more."""
        self._plain_rate = _Rate()
        self._speedup = _LEAST_SPEEDUP
        self._speculated_share = 0.0
        """Of about the last decoding time."""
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
            self._end_slice(self._open, now)
        count, each = self._slices_of(seconds)
        reserve = self._plain_rate.peak * self._speedup * each * HEADROOM
        if not (self._open or may_begin):
            self.demand.restart()
        elif not self._open and round_tokens and unspent >= reserve + round_tokens:
            self._begin(now, count, seconds, unspent)
        if self._open and self._open.speculative and unspent < round_tokens:
            self._drop_slices()
        return self._open is not None and self._open.speculative

    def hold_back(self, now: float, seconds: float, percent: float, *, busy: bool) -> bool:
        """Likewise after promotion, when a pod speculates between pairs of single slices."""
        if self._open and self._open.is_over(now, 0):
            self._end_slice(self._open, now)
        _, each = self._slices_of(seconds)
        since, share = self._gap = self._gap or self._new_gap(now)
        if not self._open and busy and (now - since) * percent >= 100 * each * share:
            self._begin(now, 1, seconds, math.inf)
            self._gap = self._new_gap(now)
        return not self.in_baseline

    def record(self, progress: Progress, block_seconds: float, decode_seconds: float) -> None:
        """For every live round, in a pair or not."""
        open_, (_, seconds) = self._open, self._slices_of(block_seconds)
        if (
            open_
            and open_.speculative != progress.speculated
            and open_.is_washed_out(progress.start)
        ):
            self._drop_slices()  # The engine's permit ran out, or the next one came too late.
        elif open_:
            open_.record(progress)
        self.demand.record(progress)
        kept = math.exp(min(self._last_end - progress.end, 0) / max(decode_seconds, 1e-3))
        self._speculated_share += (progress.speculated - self._speculated_share) * (1 - kept)
        self._plain_rate.record(progress, seconds, counted=not (open_ and open_.speculative))
        idle, busy = (
            math.exp(-max(it, 0) / (2 * seconds))
            for it in (progress.start - self._last_end, progress.end - progress.start)
        )
        self.concurrency = self.concurrency * idle * busy + len(progress.decoded) * (1 - busy)
        self._last_end = progress.end

    def record_end(self, now: float, outcome: RequestOutcome) -> None:
        if self._open and self._open.is_washed_out(now):
            self._open.outcomes[outcome] += 1

    def discard(self) -> None:
        """Give up the pair under way."""
        self._drop_slices()
        self._gathered, self._spent = [], 0
        self.demand.restart()

    def _slices_of(self, block_seconds: float) -> tuple[int, float]:
        return slices_of(block_seconds) if self._is_sliced else (1, block_seconds)

    @property
    def _used_up(self) -> float:
        """A whole block has itself speculated for long enough by the end of its washout."""
        return self._speculated_share if self._is_sliced else 1.0

    def _drop_slices(self) -> None:
        self._open = self._first = None

    def _begin(self, now: float, count: int, block_seconds: float, funds: float) -> None:
        _, each = self._slices_of(block_seconds)
        self._open = Slice(self._coin(), now, each, block_seconds, funds, self._used_up)
        self._wanted = count

    def _new_gap(self, now: float) -> tuple[float, float]:
        """Uneven, so that pods which were promoted together do not hold back together.

        It is a little long on average, which pays for the pairs that false suspicions add.
        """
        return now, 0.55 + (self._coin() + 2 * self._coin() + 4 * self._coin()) / 7

    def _end_slice(self, ended: Slice, now: float) -> None:
        first, block = self._first, ended.close(now)
        self._drop_slices()
        if ended.speculative:
            self._learn_speedup(ended, now)
            latest = ended.yields.correction(ended.speculated_share, with_washout=True)
            self.correction += (latest - self.correction) / _CORRECTED_SLICES
        if not block.tokens:
            return
        if first is None:
            self._first = block
            terms = ended.seconds, ended.most_seconds, ended.funds
            self._open = Slice(not ended.speculative, now, *terms, self._used_up)
            return
        self._gathered.append((block, first) if ended.speculative else (first, block))
        usual = self._plain_rate.peak * ended.seconds
        self._spent += max(self._gathered[-1][0].tokens / (1 - WASHOUT_SHARE) / usual, 1)
        if self._spent >= self._wanted:
            self._close_pair(now, is_holdback=ended.funds == math.inf)

    def _close_pair(self, now: float, *, is_holdback: bool) -> None:
        speculative, baseline = map(total_of, zip(*self._gathered, strict=True))
        self._gathered, self._spent = [], 0
        self._keep(
            Pair(
                ended_at=self._epoch_time(now),
                speculative=speculative,
                baseline=baseline,
                holdback=is_holdback or None,
                demand=self.demand.pop(),
            )
        )

    def _learn_speedup(self, ended: Slice, now: float) -> None:
        """Quick to rise and slow to fall: slices that are cut short waste what they spent."""
        if ended.is_washed_out(now) and (plain := self._plain_rate.peak) < math.inf:
            measured = ended.output / (now - ended.start) / plain
            self._speedup = max(measured, (self._speedup + measured) / 2, _LEAST_SPEEDUP)


class _Rate:
    """Tokens for each second of the clock, over roughly the last two slices."""

    def __init__(self) -> None:
        self._tokens = self._seconds = self._peak = 0.0
        self._last: float | None = None

    @property
    def peak(self) -> float:
        """The highest of late. A reserve that rose with each burst would keep slices out of it.

        Infinite until something has been decoded, so that no allowance covers it.
        """
        is_known = self._tokens and self._seconds
        return max(self._tokens / self._seconds, self._peak) if is_known else math.inf

    def record(self, progress: Progress, slice_seconds: float, *, counted: bool) -> None:
        last, self._last = self._last, progress.end
        if last is not None:
            self._peak *= math.exp(min(last - progress.end, 0) / (_PEAK_SLICES * slice_seconds))
        if not counted:
            return
        # After a long silence, the load that has just begun is all that is known.
        if last is None or progress.start - last > 10 * slice_seconds:
            self._tokens, self._seconds, last = 0.0, 0.0, progress.start
        if self._tokens or progress.decoded:
            decay = math.exp((last - progress.end) / (2 * slice_seconds))
            self._tokens = self._tokens * decay + progress.tokens
            self._seconds = self._seconds * decay + progress.end - last
        if self._seconds > slice_seconds:
            self._peak = max(self._peak, self._tokens / self._seconds)
