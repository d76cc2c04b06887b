"""The accelerator time that speculation has saved, from a few sums over the holdback's pairs.

Each pair stands for the time that its pod spent decoding since the last. At K=0, the same tokens
in the same batches would have taken that time multiplied by the gain. Gains are averaged as logs,
which noise cannot inflate and which errs low where they differ.
"""

import math

from specrelease_api.findings import Saved
from specrelease_api.ledger import SavedSums
from specrelease_evidence.intervals import as_percent

LEAST_PAIRS = 10
_ALPHA = 0.025


def add(sums: SavedSums, seconds: float, log_ratio: float) -> SavedSums:
    squares = (seconds**2 * log_ratio**power for power in range(3))
    return SavedSums(
        pairs=sums.pairs + 1,
        seconds=sums.seconds + seconds,
        weighted=sums.weighted + seconds * log_ratio,
        squares=tuple(map(sum, zip(sums.squares, squares, strict=True))),
    )


def saved(sums: SavedSums) -> Saved | None:
    """None while a few pairs have nearly all of the weight, since no bound would hold."""
    weights, cross, squares = sums.squares
    if not weights or (pairs := sums.seconds**2 / weights) < LEAST_PAIRS - 1e-6:
        return None
    mean = sums.weighted / sums.seconds
    scatter = max(squares - 2 * mean * cross + mean**2 * weights, 0) * pairs / (pairs - 1)
    gain = as_percent(mean, math.sqrt(scatter) / sums.seconds, round(pairs) - 1, _ALPHA)
    seconds, lower, upper = (round(sums.seconds * it / 100, 1) for _, it in gain)
    spent = round(sums.seconds, 1)
    return Saved(seconds=seconds, lower=lower, upper=upper, spent=spent, pairs=sums.pairs)
