"""When a replay at the batch cap has enough pairs. It is judged once, as if their number were set.

So the rule goes by their spread, and by their mean only where that is far from any usual margin.
"""

import math
import statistics
from collections.abc import Sequence

from specrelease_api.blocks import Pair

LEAST_PAIRS, MOST_PAIRS = 10, 60
_MARGIN = 0.05
_SMALL_ERROR = 0.02
"""A replay that breaks even then clears the margin three times in four."""
_CLEAR_ERRORS = 4


def is_enough(pairs: Sequence[Pair]) -> bool:
    if len(pairs) >= MOST_PAIRS:
        return True
    changes = [change for pair in pairs if (change := _log_ratio(pair)) is not None]
    if len(changes) < LEAST_PAIRS:
        return False
    error = statistics.stdev(changes) / math.sqrt(len(changes))
    return error <= max(_SMALL_ERROR, (abs(statistics.fmean(changes)) - _MARGIN) / _CLEAR_ERRORS)


def _log_ratio(pair: Pair) -> float | None:
    on, off = pair.speculative, pair.baseline
    ours, usual = on.tokens * off.request_seconds, off.tokens * on.request_seconds
    return math.log(ours / usual) if ours and usual else None
