"""The reason codes that a pod raises by itself."""

from enum import StrEnum

from specrelease_api.ladder import Cause, Trigger


class Reason(StrEnum):
    trigger: Trigger
    by_load: bool
    """Whether traffic alone can bring it about, in a pod that has nothing wrong with it."""

    def __new__(cls, code: str, trigger: Trigger, by_load: bool = False) -> "Reason":
        reason = str.__new__(cls, code)
        reason._value_, reason.trigger, reason.by_load = code, trigger, by_load
        return reason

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


REASONS = {reason.value: reason for reason in Reason}
