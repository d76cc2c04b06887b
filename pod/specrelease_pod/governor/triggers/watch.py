"""What a trigger is given, and what it may answer."""

from dataclasses import dataclass
from typing import ClassVar

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_pod.depth.load import LoadFit
from specrelease_pod.depth.signals import Signals
from specrelease_pod.governor.requests import OpenRequest


@dataclass(frozen=True, slots=True)
class Reading:
    """A dwell is counted in the time of rounds, so a signal gone stale in an idle pod has none."""

    signals: Signals
    speculative_seconds: float
    """Of the rounds since the last reading that had a depth."""
    plain_seconds: float
    on_trial: bool


@dataclass(frozen=True, slots=True)
class Vitals:
    """The signals that still move in a suspended pod, even an idle one.

    The rest are learnt from rounds, most from drafts, so waiting on one could last for ever.
    """

    load: LoadFit
    headroom_bytes: int


class Watch:
    """One trigger. It is made anew at each change of rung or of settings, so it may keep state."""

    reason: ClassVar[Reason]

    def __init__(self, settings: Triggers) -> None:
        self.settings = settings
        self._dwelt = 0.0

    def read(self, reading: Reading) -> Cause | None:
        """About ten times a second, while the pod is at ENABLED."""
        return None

    def judge(self, request: OpenRequest) -> Cause | None:
        """At the end of each request that used drafts and did not fail."""
        return None

    def is_uneasy(self, vitals: Vitals) -> bool:
        """Its suspension outlasts the back-off while this holds."""
        return False

    def has_lasted(self, is_past_limit: bool, seconds: float) -> bool:
        """Whether it has been past its limit for `dwellSeconds`. Call it once for every reading.

        `seconds` is what this reading adds to the dwell, or takes from it.
        """
        self._dwelt = max(self._dwelt + seconds, 0) if is_past_limit else 0.0
        return self._dwelt > self.settings.performance.dwell_seconds
