"""Counts what ran at K=0 for want of something, and tells of each reason once in a window."""

from collections import Counter

from specrelease_api.ladder import Cause


class ReadinessCounts:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._told: dict[str, tuple[float, int]] = {}

    def count(self, cause: Cause, *, now: float, window: float) -> Cause | None:
        """The observed value is a count: coming in, of this time, and going out, since the last."""
        code = cause.reason_code
        self.counts[code] += int(cause.observed_value or 1)
        told_at, told = self._told.get(code, (None, 0))
        if told_at is not None and now - told_at < window:
            return None
        self._told[code] = now, self.counts[code]
        return cause.replace(observed_value=float(self.counts[code] - told), threshold=0.0)
