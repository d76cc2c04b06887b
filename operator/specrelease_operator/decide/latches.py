"""Setting a latch: the one way in which a release is sent down the ladder for good."""

from specrelease_api.ladder import Cause, Rung, Trigger
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import Latch, Revision
from specrelease_operator.decide.plan import Notice, Plan

BY_HAND = OperatorReason.MANUAL_ROLLBACK.cause("rolled back by hand")


def set_latch(plan: Plan, revision: Revision, rung: Rung, cause: Cause) -> Latch | None:
    """Hold the revision's release ID at `rung` or below. None if it already was."""
    identity = revision.release_id
    assert identity is not None, "only a sealed revision can be latched"
    automatic = cause.trigger is not Trigger.MANUAL
    if rung is Rung.PRIOR_RELEASE and (bar := _bar_to_prior(plan, revision, automatic)):
        rung = Rung.UNLOADED
        cause = cause.replace(message=f"{cause.message}; stopped at UNLOADED because {bar}")
    if automatic:
        # A retry restores only what was rolled back by hand; this must be proven again.
        for same in plan.sealed_revisions:
            if same.release_id == identity:
                plan.amend(same, promoted_by=None)

    held = plan.latches.get(identity)
    if held is not None and not rung.is_below(held.rung):
        return None
    latch = Latch(
        release_id=identity, revision=revision.name, rung=rung, cause=cause, time=plan.now
    )
    plan.latches[identity] = latch
    plan.untold_latches.append(latch)
    message = f"Revision {revision.name} is going down to {rung}: {cause.message}"
    plan.notices.append(Notice(cause.reason_code, message, warning=automatic))
    return latch


def _bar_to_prior(plan: Plan, revision: Revision, automatic: bool) -> str | None:
    prior = next((r for r in plan.line if r.release_id != revision.release_id), None)
    if prior is None:
        return "there is no prior release"
    ours, theirs = plan.seals[revision.name].target, plan.seals[prior.name].target
    if automatic and plan.is_stable(revision) and ours != theirs:
        return "the prior release has another target model"
    return None
