"""Requests that were not served, on the side under test and on its baseline.

A failure is the server's doing. A refusal or a hang-up may be one client's, which comes in bursts
or keeps its connection to one pod, so a higher rate alone is no proof that the pod is to blame.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from specrelease_api.canary import Gate
from specrelease_api.findings import Outcomes
from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason
from specrelease_evidence import intervals


@dataclass(frozen=True)
class Mishap:
    name: str
    reason: OperatorReason
    of: Callable[[Outcomes], tuple[int, int]]
    """(events, trials). Refused requests never ran, so a flood of them dilutes no other rate."""

    def percent(self, side: Outcomes) -> float:
        events, trials = self.of(side)
        return 100 * events / trials if trials else 0

    def least_rise(self, tested: Outcomes, base: Outcomes, alpha: float) -> float:
        return round(intervals.least_rate_increase(self.of(tested), self.of(base), alpha), 2)

    def harm(self, rise: float, gate: Gate, base_name: str) -> Cause | None:
        if rise <= gate.max_error_increase_points:
            return None
        message = f"the {self.name} rate is at least {rise:.1f} points above {base_name}"
        return self.reason.cause(message, rise, gate.max_error_increase_points)


FAILED = Mishap(
    "error", OperatorReason.ERROR_RATE_ABOVE_MARGIN, lambda it: (it.failed, it.admitted)
)
REFUSED = Mishap("refusal", OperatorReason.REFUSALS_ABOVE_MARGIN, lambda it: (it.refused, it.ended))
ABANDONED = Mishap(
    "hang-up", OperatorReason.HANG_UPS_ABOVE_MARGIN, lambda it: (it.abandoned, it.admitted)
)
CLIENTS_CAN_CAUSE = (REFUSED, ABANDONED)


def displaces_served(
    kind: Mishap, tested: Outcomes, base: Outcomes, share: float, alpha: float
) -> bool:
    """Whether they came out of the side's `share` of the requests, and not on top of it.

    One client's bad requests add to what a pod is sent. Good ones that it turns away leave that
    as it was, and take from the rest.
    """
    (events, trials), (base_events, base_trials) = kind.of(tested), kind.of(base)
    rest, base_rest = trials - events, base_trials - base_events
    if not 0 < share < 1 or base_rest <= 0 or not trials:
        return False
    odds = share / (1 - share)
    sent, kept = trials / base_trials / odds, max(rest, 0.5) / base_rest / odds
    is_short = intervals.highest_rate((rest, rest + base_rest), alpha) < share
    return is_short and abs(math.log(sent)) < min(-math.log(kept) / 2, math.log(1.25))


def rises_in_most_pods(
    kind: Mishap, tested: Sequence[Outcomes], base: Sequence[Outcomes], gate: Gate, alpha: float
) -> bool:
    """In more than one, and above the baseline's worst, which one connection cannot do."""
    worst = max((pod for pod in base if pod.ended), key=kind.percent, default=None)
    if worst is None:
        return False
    margin = gate.max_error_increase_points
    risen = sum(kind.least_rise(pod, worst, alpha) > margin for pod in tested)
    return risen > max(len(tested) / 2, 1)
