"""Pairs of blocks: the evidence that a pod gathers on live traffic."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from specrelease_api.wire import EpochSeconds, Value

MOST_PAIRS = 640
"""The most that one trial keeps."""
TPOT_WINDOW_TOKENS = 8
WASHOUT_SHARE = 0.2
BUCKET_GROWTH = 1.04
SUMS = ("seconds", "tokens", "request_seconds", "requests", "errors", "refused", "abandoned")
"""The fields of a block that add up."""
_LEAST_SLICE_SECONDS = 3.0
_MOST_SLICES = 3
_FIRST_BUCKET_SECONDS = 1e-6
_LAST_BUCKET = 700
_HIGHEST_LEVEL = 90

Histogram = dict[Annotated[int, Field(ge=0, le=_LAST_BUCKET)], NonNegativeInt]
Level = Annotated[int, Field(ge=0, le=_HIGHEST_LEVEL)]
"""A size of batch: see `level_of`."""


def bucket_of(seconds: float) -> int:
    ratio = max(seconds / _FIRST_BUCKET_SECONDS, 1.0)
    return min(round(math.log(ratio, BUCKET_GROWTH)), _LAST_BUCKET)


def seconds_of(bucket: float) -> float:
    return _FIRST_BUCKET_SECONDS * math.pow(BUCKET_GROWTH, bucket)


class Block(Value):
    """What one block measured after its washout."""

    seconds: NonNegativeFloat = 0
    """The length of the measured part."""
    tokens: NonNegativeInt = 0
    """Tokens committed by decoding, so without each request's first."""
    request_seconds: NonNegativeFloat = 0
    """Time, summed over the requests that were past their first token."""
    requests: NonNegativeInt = 0
    """Requests that ended."""
    errors: NonNegativeInt = 0
    """Those of them that failed through no fault of the client."""
    # Receipts hold blocks, and those stored without these two must keep their digests.
    refused: NonNegativeInt = Field(0, exclude_if=lambda count: not count)
    """Those of them that were turned away."""
    abandoned: NonNegativeInt = Field(0, exclude_if=lambda count: not count)
    """Those of them whose client left first."""
    tpot: Histogram = Field(default_factory=dict)
    """Time per token, over windows of one request that lie inside this block."""
    ttft: Histogram = Field(default_factory=dict)
    """Time to first token."""
    by_level: dict[Level, tuple[NonNegativeFloat, NonNegativeFloat]] = Field(
        default_factory=dict, exclude_if=lambda levels: not levels
    )
    """`tokens` and `request_seconds` by the size of the batch, where there are records of rounds.
    Here the tokens are those that the same rounds would yield with speculation always on."""


def total_of(blocks: Sequence[Block]) -> Block:
    tpot: Counter[int] = Counter()
    ttft: Counter[int] = Counter()
    by_level: dict[int, tuple[float, float]] = {}
    for block in blocks:
        tpot.update(block.tpot)
        ttft.update(block.ttft)
        for level, (tokens, seconds) in block.by_level.items():
            before = by_level.get(level, (0, 0))
            by_level[level] = round(before[0] + tokens, 3), round(before[1] + seconds, 6)
    sums = {name: sum(getattr(block, name) for block in blocks) for name in SUMS}
    return Block.model_validate(sums | {"tpot": tpot, "ttft": ttft, "by_level": by_level})


def slices_of(block_seconds: float) -> tuple[int, float]:
    """How many slices, of what length, a pod that switches in place runs for such a block."""
    seconds = min(block_seconds, max(block_seconds / 10, _LEAST_SLICE_SECONDS))
    return min(int(block_seconds / seconds), _MOST_SLICES), seconds


class PodDemand(Value):
    """A pod's load over some time, as what a faster round would save."""

    request_seconds: NonNegativeFloat = 0
    seconds: NonNegativeFloat = Field(0, exclude_if=lambda seconds: not seconds)
    """The time in which it decoded anything."""
    weights: dict[Level, NonNegativeFloat] = Field(default_factory=dict)
    """Rounds that were 1% faster at a level would save 1% of its weight in request-seconds. That is
    more than were spent there, since requests that leave sooner also leave a smaller batch."""


class Day(Value):
    """A pod's last 24 hours."""

    demand: PodDemand
    peak: NonNegativeFloat
    """The mean number of requests decoding in its busiest hour or, if that is more, as it is under
    bursts, the batch above which half of the demand lies."""


class Pair(Value):
    """Two neighbouring blocks of one pod, run in random order."""

    ended_at: EpochSeconds
    """Seconds since the Unix epoch."""
    speculative: Block
    baseline: Block
    holdback: bool | None = None
    """Set on a promoted revision's pairs, which belong to no trial."""
    pod: str | None = None
    """Added by the operator to a holdback's pairs."""
    demand: PodDemand | None = Field(None, exclude_if=lambda demand: demand is None)
    """All of the pod's load since its last pair."""


class Counts(Value):
    """Of live traffic in one trial."""

    requests: NonNegativeInt = 0
    """Requests that ended, whatever their outcome."""
    errors: NonNegativeInt = 0
    """Those of them that failed through no fault of the client."""
    refused: NonNegativeInt = 0
    """Those of them that were turned away. Like `abandoned`, counted from protocol 3 on."""
    abandoned: NonNegativeInt = 0
    """Those of them whose client left first."""
    tokens: NonNegativeInt = 0
    speculated_tokens: NonNegativeInt = 0
    """Tokens output while speculation was allowed, washouts included."""
    replayed_requests: NonNegativeInt = 0
    """Replayed requests that ended well."""
    shadow_proposals: NonNegativeInt = 0
    """Proposals scored in shadow mode."""
    shadow_matches: NonNegativeInt = 0
    """Those of them whose first token was right."""


class Moments(Value):
    """Enough of some samples for their mean and variance."""

    count: NonNegativeInt = 0
    total: float = 0
    squares: NonNegativeFloat = 0

    @classmethod
    def of(cls, sample: float) -> Self:
        return cls(count=1, total=sample, squares=sample**2)

    def __add__(self, other: Self) -> Self:
        return self.replace(**{name: mine + getattr(other, name) for name, mine in self})

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def variance(self) -> float:
        return max(self.squares - self.total * self.mean, 0) / (self.count - 1)


class Pace(Value):
    """A pod's speed at one level of load, as the logs of samples."""

    level: Level
    with_waiting: bool = False
    """Whether requests that await their first token count, toward the level and the time."""
    goodput: Moments = Moments()
    ttft: Moments = Moments()


def level_of(requests: int) -> int:
    """Three levels for each doubling of the requests in a pod."""
    return round(3 * math.log2(max(requests, 1)))


def requests_at(level: int) -> float:
    return math.pow(2, level / 3)
