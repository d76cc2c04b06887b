"""Latches: the one way in which a release is sent down the ladder for good, and let up again."""

from collections.abc import Collection

from specrelease_api.ladder import Cause, Rung, Trigger
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import Latch, Revision
from specrelease_operator.decide.plan import Notice, Plan

BY_HAND = OperatorReason.MANUAL_ROLLBACK.cause("rolled back by hand")


def set_latch(plan: Plan, revision: Revision, rung: Rung, cause: Cause) -> Latch | None:
    """Hold the revision's bundle at `rung` or below. None if it already was."""
    automatic = cause.trigger is not Trigger.MANUAL
    latch = Latch(
        release_id=revision.release_id,
        revision=revision.name,
        bundles=(revision.bundle or revision.name,),
        only_template=_template_at_fault(plan, revision, cause),
        rung=rung,
        cause=cause,
        time=plan.now,
    )
    if (stable := plan.stable) is not None and not latch.holds(stable):
        latch = latch.replace(was_candidate=True)
    if rung is Rung.PRIOR_RELEASE and (bar := _bar_to_prior(plan, revision, latch)):
        cause = cause.replace(message=f"{cause.message}; stopped at UNLOADED because {bar}")
        latch = latch.replace(rung=Rung.UNLOADED, cause=cause)
    if automatic:
        # A retry restores only what was rolled back by hand; this must be proven again.
        for same in [it for it in plan.revisions.values() if latch.holds(it)]:
            plan.amend(same, promoted_by=None)

    held = plan.latch_of(revision)
    is_as_wide = held is not None and (latch.only_template or not held.only_template)
    if held is not None and is_as_wide and not latch.rung.is_below(held.rung):
        return None
    store_latch(plan, latch)
    if latch.release_id:
        plan.untold_latches.append(plan.latches[latch.key])
    message = f"Revision {revision.name} is going down to {latch.rung}: {cause.message}"
    plan.notices.append(Notice(cause.reason_code, message, warning=automatic))
    return latch


def extend_latches(plan: Plan, revision: Revision) -> None:
    """What holds a newly sealed revision by its seal or as written comes to hold it both ways."""
    for latch in [it for it in plan.latches.values() if it.holds(revision)]:
        extended = latch.replace(
            release_id=revision.release_id,
            revision=latch.revision if latch.release_id == revision.release_id else revision.name,
            bundles=(revision.bundle or revision.name,),
        )
        if latch.release_id is None:
            del plan.latches[latch.key]
            if latch.was_candidate and latch.revision == revision.name:
                only_template = _template_at_fault(plan, revision, latch.cause)
                extended = extended.replace(only_template=only_template)
            plan.untold_latches.append(extended)
        store_latch(plan, extended)


def lift(plan: Plan, latches: Collection[Latch], restored: Revision | None = None) -> None:
    """No revision but `restored` takes the Service back only because its latch is gone."""
    for revision in list(plan.revisions.values()):
        is_freed = any(latch.holds(revision) for latch in latches)
        if is_freed and plan.is_withdrawn(revision) and revision != restored:
            plan.amend(revision, succession=None, promoted_by=None)
    for latch in latches:
        del plan.latches[latch.key]


def store_latch(plan: Plan, latch: Latch) -> None:
    """Merged with the one under its key: the lower rung, and all that either holds."""
    if held := plan.latches.get(latch.key):
        spellings = tuple(dict.fromkeys((*held.spellings, *latch.spellings)))
        was_candidate = latch.was_candidate or held.was_candidate
        lower = latch if latch.rung.is_below(held.rung) else held
        latch = lower.replace(bundles=spellings, was_candidate=was_candidate)
    plan.latches[latch.key] = latch


def _template_at_fault(plan: Plan, revision: Revision, cause: Cause) -> str | None:
    """That of a candidate which differs in nothing else. Wrong output is never put down to it."""
    if revision.promoted_by or revision.succession or cause.trigger is Trigger.CORRECTNESS:
        return None
    same_seal = (it for it in plan.line if it.release_id == revision.release_id)
    return (
        revision.template_name
        if any(it.template != revision.template for it in same_seal)
        else None
    )


def _bar_to_prior(plan: Plan, revision: Revision, latch: Latch) -> str | None:
    line = plan.line
    prior = next((it for it in line if not latch.holds(it)), None)
    if prior is None:
        return "there is no prior release"
    if latch.cause.trigger is Trigger.MANUAL or not latch.holds(line[0]):
        return None
    ours, theirs = plan.seals.get(revision.name), plan.seals.get(prior.name)
    if ours is None or theirs is None or ours.target != theirs.target:
        return "the prior release has another target model"
    return None
