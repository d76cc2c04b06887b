"""The reason codes: those that a pod raises by itself, and those that the operator does."""

from enum import StrEnum
from typing import Self

from specrelease_api.ladder import Cause, Trigger


class _Code(StrEnum):
    trigger: Trigger
    by_load: bool
    """Whether traffic alone can bring it about, in a pod that has nothing wrong with it."""

    def __new__(cls, code: str, trigger: Trigger, by_load: bool = False) -> Self:
        reason = str.__new__(cls, code)
        reason._value_, reason.trigger, reason.by_load = code, trigger, by_load
        return reason

    def cause(
        self, message: str, observed: float | None = None, threshold: float | None = None
    ) -> Cause:
        return Cause(
            trigger=self.trigger,
            reason_code=self.value,
            message=message,
            observed_value=observed,
            threshold=threshold,
        )


class Reason(_Code):
    CACHE_INVARIANT = "CacheInvariantViolated", Trigger.CORRECTNESS
    INVALID_PROPOSAL = "InvalidProposal", Trigger.CORRECTNESS
    INVALID_VERDICT = "InvalidVerdict", Trigger.CORRECTNESS
    AUDIT_MISMATCH = "AuditMismatch", Trigger.CORRECTNESS

    PROPOSER_FAILED = "ProposerFailed", Trigger.CAPACITY
    VERIFICATION_FAILED = "VerificationFailed", Trigger.CAPACITY
    RESERVE_BREACHED = "ReserveBreached", Trigger.CAPACITY, True
    DRAFTER_OVERLOADED = "DrafterOverloaded", Trigger.CAPACITY, True

    TPOT_ABOVE_OBJECTIVE = "TpotAboveObjective", Trigger.PERFORMANCE, True
    DURATION_ABOVE_OBJECTIVE = "DurationAboveObjective", Trigger.PERFORMANCE, True
    STABILITY_MARGIN_LOW = "StabilityMarginLow", Trigger.PERFORMANCE, True
    PROFILE_DRIFTED = "ProfileDrifted", Trigger.PERFORMANCE, True
    GOODPUT_BELOW_BASELINE = "GoodputBelowBaseline", Trigger.PERFORMANCE, True

    SAMPLER_NOT_CERTIFIED = "SamplerNotCertified", Trigger.READINESS
    DRAFT_CACHE_BEHIND = "DraftCacheBehind", Trigger.READINESS
    SHAPE_NOT_PROFILED = "ShapeNotProfiled", Trigger.READINESS
    PROFILE_REFUSED = "ProfileRefused", Trigger.READINESS
    PROPOSER_NOT_LOADED = "ProposerNotLoaded", Trigger.READINESS


class OperatorReason(_Code):
    MANUAL_ROLLBACK = "ManualRollback", Trigger.MANUAL
    MAX_STATE = "MaxState", Trigger.MANUAL
    STOPPED = "Stopped", Trigger.MANUAL

    CERTIFICATION_FAILED = "CertificationFailed", Trigger.CORRECTNESS
    HOLDBACK_BELOW_BASELINE = "HoldbackBelowBaseline", Trigger.PERFORMANCE

    GOODPUT_BELOW_BASELINE = "GoodputBelowBaseline", Trigger.GATE
    GOODPUT_BELOW_BASELINE_AT_PEAK = "GoodputBelowBaselineAtPeak", Trigger.GATE
    TAIL_ABOVE_MARGIN = "TailLatencyAboveMargin", Trigger.GATE
    TTFT_ABOVE_MARGIN = "TtftAboveMargin", Trigger.GATE
    ERROR_RATE_ABOVE_MARGIN = "ErrorRateAboveMargin", Trigger.GATE
    REFUSALS_ABOVE_MARGIN = "RefusalRateAboveMargin", Trigger.GATE
    HANG_UPS_ABOVE_MARGIN = "HangUpRateAboveMargin", Trigger.GATE
    KEEPS_TRIPPING = "TriggerKeepsFiring", Trigger.GATE
    SLOWER_THAN_SERVING = "SlowerThanServing", Trigger.GATE
    SLO_GUARD_FAILED = "SloGuardFailed", Trigger.GATE
    CHECK_FAILED = "CheckFailed", Trigger.GATE
    INCONCLUSIVE = "Inconclusive", Trigger.GATE


REASONS = {reason.value: reason for reason in Reason}
BY_HAND = OperatorReason.MANUAL_ROLLBACK.cause("rolled back by hand")
