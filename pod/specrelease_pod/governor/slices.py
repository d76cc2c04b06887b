"""One unbroken stretch of time in one arm, and what it measures.

Slices change only between rounds, and a round belongs wholly to the slice in which it began:
its tokens and its time are never parted, which would favour the arm with the longer rounds.
A baseline stands for an engine with no proposer, so its times leave out each round's overhead.
"""

import bisect
import math
from collections import Counter
from dataclasses import dataclass, field

from specrelease_api.blocks import TPOT_WINDOW_TOKENS, WASHOUT_SHARE, Block, bucket_of, level_of
from specrelease_api.outcomes import RequestOutcome, counts_of
from specrelease_pod.governor.progress import Progress

_LEAST_ROUNDS = 16


class Yields:
    """A short slice flatters speculation: each request gets the same time, so text that accepts
    drafts makes most of its tokens. A service that always speculates must make all of the text.

    So this also counts the rounds for a quota that acceptance has no say in: the tokens that each
    request would have made at K=0.
    """

    def __init__(self) -> None:
        self._rounds = -1
        self._requests: dict[int, tuple[int, list[int]]] = {}
        """Each one's first round, and its tokens so far after each round that it took part in."""
        self._measured_tokens = self._measured_rounds = 0

    def record(self, progress: Progress, *, is_measured: bool) -> None:
        if self._rounds < 0:  # Some engines make drafts a round ahead, so the first has none.
            self._rounds = 0
            return
        for request, tokens in progress.decoded.items():
            if tokens:
                _, made = self._requests.setdefault(request, (self._rounds, [0]))
                made.append(made[-1] + tokens)
                self._measured_tokens += tokens * is_measured
                self._measured_rounds += is_measured
        self._rounds += 1

    def correction(self, speculated_share: float, *, with_washout: bool = False) -> float:
        """From the tokens that were counted to those that the same rounds would always yield.

        The quota errs the other way as far as earlier speculation has used up the easy text.
        """
        if not self._measured_tokens:
            return 1.0
        tokens, rounds = 0, 0.0
        for first, made in self._requests.values():
            quota = min(made[-1], self._rounds - first)
            last = bisect.bisect_left(made, quota)
            tokens += quota
            rounds += last - (made[last] - quota) / (made[last] - made[last - 1])
        counted = self._measured_tokens / self._measured_rounds
        if with_washout:
            every = [made for _, made in self._requests.values()]
            counted = sum(it[-1] for it in every) / sum(len(it) - 1 for it in every)
        return math.pow(tokens / rounds / counted, 1 - speculated_share)


@dataclass(slots=True)
class _AtLevel:
    tokens: int = 0
    request_seconds: float = 0.0
    tokens_with_drafts: int = 0


@dataclass(slots=True)
class Slice:
    speculative: bool
    start: float
    seconds: float
    most_seconds: float
    """Under a light load it goes on this long for enough rounds to measure."""
    funds: float
    """What was unspent as the first of two began. Both end early rather than output more: if only
    the speculative one did, it would miss the bursts that weigh on the baseline."""
    speculated_share: float
    """Of the time just before it."""
    measured_from: float = 0.0
    """The end of the last round that began in the washout."""
    rounds: int = 0
    """Those after the washout."""
    output: int = 0
    """Every token, with first tokens and the washout."""
    levels: dict[int, _AtLevel] = field(default_factory=dict)
    outcomes: Counter[RequestOutcome] = field(default_factory=Counter)
    tpot: Counter[int] = field(default_factory=Counter)
    ttft: Counter[int] = field(default_factory=Counter)
    windows: dict[int, tuple[float, int]] = field(default_factory=dict)
    yields: Yields = field(default_factory=Yields)
    overheads: list[tuple[float, float]] = field(default_factory=lambda: [(-math.inf, 0.0)])
    """The end of each round that had any, and the sum until then."""

    def is_washed_out(self, now: float) -> bool:
        return now >= self.start + WASHOUT_SHARE * self.seconds

    def is_over(self, now: float, round_tokens: int) -> bool:
        seconds = self.seconds if self.rounds >= _LEAST_ROUNDS else self.most_seconds
        return now >= self.start + seconds or self.output + round_tokens > self.funds

    def record(self, progress: Progress) -> None:
        self.output += progress.tokens
        if progress.overhead:
            self.overheads.append((progress.end, self.overheads[-1][1] + progress.overhead))
        is_measured = self.is_washed_out(progress.start)
        if progress.has_drafts:
            self.yields.record(progress, is_measured=is_measured)
        if not is_measured:
            self.measured_from = progress.end
            return
        batch, tokens = len(progress.decoded), sum(progress.decoded.values())
        level = self.levels.setdefault(level_of(batch), _AtLevel())
        self.rounds += 1
        level.tokens += tokens
        level.tokens_with_drafts += tokens * progress.has_drafts
        level.request_seconds += batch * (progress.end - progress.start - progress.overhead)
        for wait in progress.first_token_seconds:
            self.ttft[bucket_of(wait - self._overhead_since(progress.end - wait))] += 1
        self._time_windows(progress)

    def close(self, now: float) -> Block:
        began = max(self.measured_from, self.start + WASHOUT_SHARE * self.seconds)
        excess = 1 - self.yields.correction(self.speculated_share)
        return Block(
            seconds=max(now - began, 0),
            tokens=sum(it.tokens for it in self.levels.values()),
            request_seconds=sum(it.request_seconds for it in self.levels.values()),
            by_level={
                level: (it.tokens - excess * it.tokens_with_drafts, it.request_seconds)
                for level, it in self.levels.items()
            },
            tpot=dict(self.tpot),
            ttft=dict(self.ttft),
            **counts_of(self.outcomes),
        )

    def _time_windows(self, progress: Progress) -> None:
        windows, self.windows = self.windows, {}
        for request, tokens in progress.decoded.items():
            since, count = windows.get(request, (progress.start, 0))
            count += tokens
            if count >= TPOT_WINDOW_TOKENS:
                seconds = progress.end - since - self._overhead_since(since)
                self.tpot[bucket_of(seconds / count)] += 1
            else:
                self.windows[request] = since, count

    def _overhead_since(self, time: float) -> float:
        before = bisect.bisect(self.overheads, (time, math.inf)) - 1
        return self.overheads[-1][1] - self.overheads[before][1]
