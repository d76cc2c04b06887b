"""What only an engine can see of its own trouble, told without quoting any request."""

import traceback
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class FaultKind(StrEnum):
    """Why speculation cannot be trusted, afforded or begun. Each value is a public reason code."""

    CACHE_INVARIANT = "CacheInvariantViolated"
    INVALID_PROPOSAL = "InvalidProposal"
    INVALID_VERDICT = "InvalidVerdict"
    AUDIT_MISMATCH = "AuditMismatch"
    PROPOSER_FAILED = "ProposerFailed"
    VERIFICATION_FAILED = "VerificationFailed"
    SAMPLER_NOT_CERTIFIED = "SamplerNotCertified"
    DRAFT_CACHE_BEHIND = "DraftCacheBehind"
    SHAPE_NOT_PROFILED = "ShapeNotProfiled"
    PROFILE_REFUSED = "ProfileRefused"
    PROPOSER_NOT_LOADED = "ProposerNotLoaded"


@dataclass(frozen=True, slots=True)
class Fault:
    kind: FaultKind
    message: str
    observed: float | None = None
    """For a reason of readiness, how many requests it held at K=0. None means one."""
    threshold: float | None = None


class FaultError(Exception):
    """Stops a round before anything of it is published."""

    def __init__(
        self,
        kind: FaultKind,
        message: str,
        observed: float | None = None,
        threshold: float | None = None,
    ) -> None:
        super().__init__(message)
        self.fault = Fault(kind, message, observed, threshold)


def describe(error: BaseException) -> str:
    """An error's type and place. Its own message might quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place
