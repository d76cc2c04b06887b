"""The depth controller's signals, judged against the triggers' limits."""

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_pod.depth.load import Sign
from specrelease_pod.governor.triggers.watch import Reading, Vitals, Watch

_CLEAR_HEADROOM_BYTES = 32 << 20
_CLEAR_MARGIN_FACTOR = 2


class ReserveBreached(Watch):
    reason = Reason.RESERVE_BREACHED

    def read(self, reading: Reading) -> Cause | None:
        headroom, least = reading.signals.headroom_bytes, self.settings.capacity.min_headroom_bytes
        if headroom >= least:
            return None
        message = f"free memory is {(least - headroom) / 2**20:.0f} MiB short of the reserve"
        return self.reason.cause(message, headroom, least)

    def is_uneasy(self, vitals: Vitals) -> bool:
        least = self.settings.capacity.min_headroom_bytes
        return vitals.headroom_bytes < least + _CLEAR_HEADROOM_BYTES


class StabilityMarginLow(Watch):
    reason = Reason.STABILITY_MARGIN_LOW

    def read(self, reading: Reading) -> Cause | None:
        signals = reading.signals
        margin, floor = signals.load.margin, self.settings.performance.min_stability_margin
        # A burst makes the fitted margin dip before any request of it has ended.
        is_real = reading.speculative_seconds and Sign.QUEUE_GROWTH in signals.load.signs
        # Where drafts are shown to add capacity, dropping them would lengthen the queue.
        helps = signals.utility is not None and signals.utility.lower > 1
        if not floor or margin is None or margin >= floor or not is_real or helps:
            return None
        message = f"the queue is growing, and the stability margin is {margin:.2f}"
        return self.reason.cause(message, margin, floor)

    def is_uneasy(self, vitals: Vitals) -> bool:
        margin, floor = vitals.load.margin, self.settings.performance.min_stability_margin
        return floor > 0 and margin is not None and margin < _CLEAR_MARGIN_FACTOR * floor


class ProfileDrifted(Watch):
    reason = Reason.PROFILE_DRIFTED

    def read(self, reading: Reading) -> Cause | None:
        drift, most = reading.signals.drift or 0.0, self.settings.performance.max_profile_drift
        if not self.has_lasted(drift > most, reading.speculative_seconds + reading.plain_seconds):
            return None
        message = f"rounds take {drift:.1f} times the most that the profile allows"
        return self.reason.cause(message, drift, most)


class GoodputBelowBaseline(Watch):
    reason = Reason.GOODPUT_BELOW_BASELINE

    def read(self, reading: Reading) -> Cause | None:
        if reading.on_trial:  # In a canary, goodput is the gate's to judge.
            return None
        utility, performance = reading.signals.utility, self.settings.performance
        gain = 100 * (utility.upper - 1) if utility else 0.0
        least = -performance.max_goodput_loss_percent
        # Probes that lose, between rounds at K=0, are ordinary control.
        if not self.has_lasted(gain < least, reading.speculative_seconds - reading.plain_seconds):
            return None
        message = f"speculative rounds have at least {-gain:.0f}% less goodput than K=0 would"
        return self.reason.cause(message, gain, least)
