"""What a trigger is given, and what it may answer."""

from dataclasses import dataclass
from typing import ClassVar

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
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


class Watch:
    """One trigger. It is made anew at each change of rung or of settings, so it may keep state."""

    reason: ClassVar[Reason]

    def __init__(self, settings: Triggers) -> None:
        self.settings = settings

    def read(self, reading: Reading) -> Cause | None:
        """About ten times a second, while the pod is at ENABLED."""
        return None

    def judge(self, request: OpenRequest) -> Cause | None:
        """At the end of each request that used drafts and did not fail."""
        return None

    def is_uneasy(self, signals: Signals) -> bool:
        """Its suspension outlasts the back-off while this holds."""
        return False
