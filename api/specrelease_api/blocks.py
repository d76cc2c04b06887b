"""Pairs of blocks: the evidence that a pod gathers on live traffic."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from specrelease_api.wire import Value

TPOT_WINDOW_TOKENS = 8
WASHOUT_SHARE = 0.2
_BUCKET_GROWTH = 1.04
_FIRST_BUCKET_SECONDS = 1e-6
_LAST_BUCKET = 700

Histogram = dict[Annotated[int, Field(ge=0, le=_LAST_BUCKET)], NonNegativeInt]


def bucket_of(seconds: float) -> int:
    ratio = max(seconds / _FIRST_BUCKET_SECONDS, 1.0)
    return min(round(math.log(ratio, _BUCKET_GROWTH)), _LAST_BUCKET)


def seconds_of(bucket: float) -> float:
    return _FIRST_BUCKET_SECONDS * math.pow(_BUCKET_GROWTH, bucket)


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
    tpot: Histogram = Field(default_factory=dict)
    """Time per token, over windows of one request that lie inside this block."""
    ttft: Histogram = Field(default_factory=dict)
    """Time to first token."""


class Pair(Value):
    """Two neighbouring blocks of one pod, run in random order."""

    ended_at: float
    """Seconds since the Unix epoch."""
    speculative: Block
    baseline: Block
