"""Counts what ran at K=0 for want of something, and tells of each reason once in a window."""

from collections import Counter

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason


class Readiness:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._told: dict[Reason, tuple[float, int]] = {}

    def note(
        self, reason: Reason, message: str, count: int, *, now: float, window: float
    ) -> Cause | None:
        """The cause's observed value is how often it has happened since it was last told."""
        self.counts[reason.value] += count
        told_at, told = self._told.get(reason, (None, 0))
        if told_at is not None and now - told_at < window:
            return None
        self._told[reason] = now, self.counts[reason.value]
        return reason.cause(message, self.counts[reason.value] - told, 0)
