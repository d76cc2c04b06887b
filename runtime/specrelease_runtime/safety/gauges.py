"""The depth controller's signals, judged against the triggers' limits. Pure logic."""

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_pod.depth.load import Sign
from specrelease_pod.depth.signals import Signals
from specrelease_runtime.engine.round import Round

_CLEAR_HEADROOM_BYTES = 32 << 20
_CLEAR_MARGIN_FACTOR = 2


class Gauges:
    """A dwell is counted in the time of rounds, so a reading gone stale in an idle pod has none."""

    def __init__(self, triggers: Triggers) -> None:
        self._capacity, self._performance = triggers.capacity, triggers.performance
        self._speculative_seconds = self._plain_seconds = 0.0
        self._drifted_seconds = self._losing_seconds = 0.0

    def record(self, round_: Round) -> None:
        if round_.depth:
            self._speculative_seconds += round_.seconds
        else:
            self._plain_seconds += round_.seconds

    def read(self, signals: Signals, *, on_trial: bool) -> Cause | None:
        """For a pod at ENABLED. In a canary, goodput is the gate's to judge."""
        speculative, plain = self._speculative_seconds, self._plain_seconds
        self._speculative_seconds = self._plain_seconds = 0.0
        return (
            self._reserve(signals)
            or (self._stability(signals) if speculative else None)
            or self._drift(signals, speculative + plain)
            # Probes that lose, between rounds at K=0, are ordinary control.
            or (None if on_trial else self._goodput(signals, speculative - plain))
        )

    def uneasy(self, signals: Signals) -> set[Reason]:
        """The reasons whose readings are not yet well clear of their limits."""
        reasons = set()
        if signals.headroom_bytes < self._capacity.min_headroom_bytes + _CLEAR_HEADROOM_BYTES:
            reasons.add(Reason.RESERVE_BREACHED)
        margin, floor = signals.load.margin, self._performance.min_stability_margin
        if floor and margin is not None and margin < _CLEAR_MARGIN_FACTOR * floor:
            reasons.add(Reason.STABILITY_MARGIN_LOW)
        return reasons

    def _reserve(self, signals: Signals) -> Cause | None:
        headroom, least = signals.headroom_bytes, self._capacity.min_headroom_bytes
        if headroom >= least:
            return None
        message = f"free memory is {(least - headroom) / 2**20:.0f} MiB short of the reserve"
        return Reason.RESERVE_BREACHED.cause(message, headroom, least)

    def _stability(self, signals: Signals) -> Cause | None:
        margin, floor = signals.load.margin, self._performance.min_stability_margin
        # A burst makes the fitted margin dip before any request of it has ended.
        is_real = Sign.QUEUE_GROWTH in signals.load.signs
        # Where drafts are shown to add capacity, dropping them would lengthen the queue.
        helps = signals.utility is not None and signals.utility.lower > 1
        if not floor or margin is None or margin >= floor or not is_real or helps:
            return None
        message = f"the queue is growing, and the stability margin is {margin:.2f}"
        return Reason.STABILITY_MARGIN_LOW.cause(message, margin, floor)

    def _drift(self, signals: Signals, seconds: float) -> Cause | None:
        drift, most = signals.drift, self._performance.max_profile_drift
        if drift is None or drift <= most:
            self._drifted_seconds = 0.0
            return None
        self._drifted_seconds += seconds
        if self._drifted_seconds <= self._performance.dwell_seconds:
            return None
        message = f"rounds take {drift:.1f} times the most that the profile allows"
        return Reason.PROFILE_DRIFTED.cause(message, drift, most)

    def _goodput(self, signals: Signals, seconds: float) -> Cause | None:
        gain = 100 * (signals.utility.upper - 1) if signals.utility else 0.0
        least = -self._performance.max_goodput_loss_percent
        if gain >= least:
            self._losing_seconds = 0.0
            return None
        self._losing_seconds = max(self._losing_seconds + seconds, 0.0)
        if self._losing_seconds <= self._performance.dwell_seconds:
            return None
        message = f"speculative rounds have at least {-gain:.0f}% less goodput than K=0 would"
        return Reason.GOODPUT_BELOW_BASELINE.cause(message, gain, least)
