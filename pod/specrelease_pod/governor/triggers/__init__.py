"""The triggers that no failed check raises: they come from watching requests and signals."""

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_pod.depth.signals import Signals
from specrelease_pod.governor.requests import OpenRequest
from specrelease_pod.governor.triggers import gauges, objectives
from specrelease_pod.governor.triggers.watch import Reading, Vitals, Watch
from specrelease_pod.records import Arrival, Departure, RoundRecord

TRIGGERS: tuple[type[Watch], ...] = (
    gauges.ReserveBreached,
    gauges.StabilityMarginLow,
    gauges.ProfileDrifted,
    gauges.GoodputBelowBaseline,
    objectives.DurationAboveObjective,
    objectives.TpotAboveObjective,
)
"""Where several would fire at once, the first does."""


class ArmedTriggers:
    """They judge only the rounds and requests that begin after they are armed."""

    def __init__(self, settings: Triggers) -> None:
        self.settings = settings
        self._watches = [watch(settings) for watch in TRIGGERS]
        self._arrived: set[int] = set()
        self._speculative_seconds = self._plain_seconds = 0.0

    def record_round(self, round_: RoundRecord) -> None:
        if round_.depth:
            self._speculative_seconds += round_.seconds
        else:
            self._plain_seconds += round_.seconds

    def read(self, signals: Signals, *, on_trial: bool) -> Cause | None:
        reading = Reading(signals, self._speculative_seconds, self._plain_seconds, on_trial)
        self._speculative_seconds = self._plain_seconds = 0.0
        return next(filter(None, (it.read(reading) for it in self._watches)), None)

    def arrive(self, arrival: Arrival) -> None:
        self._arrived.add(arrival.request_id)

    def depart(self, departure: Departure, request: OpenRequest | None) -> Cause | None:
        """A request that a stop string or its client has ended counts too."""
        is_ours = departure.request_id in self._arrived
        self._arrived.discard(departure.request_id)
        if not is_ours or departure.failed or not request or not request.used_drafts:
            return None
        return next(filter(None, (it.judge(request) for it in self._watches)), None)

    def uneasy(self, signals: Signals) -> set[Reason]:
        vitals = Vitals(signals.load, signals.headroom_bytes)
        return {it.reason for it in self._watches if it.is_uneasy(vitals)}
