"""Latches: the one way in which a release is sent down the ladder for good, and let up again."""

from collections.abc import Collection
from dataclasses import replace

from specrelease_api.ladder import Cause, Rung, Trigger
from specrelease_api.ledger import UntoldCause
from specrelease_api.status import Latch, Revision
from specrelease_operator.decide.state import State


def set_latch(
    state: State, revision: Revision, rung: Rung, cause: Cause, sparing: Revision | None = None
) -> State:
    """Hold the revision's bundle at `rung` or below, but not under the template of `sparing`."""
    latch = Latch(
        release_id=revision.release_id,
        revision=revision.name,
        bundles=(revision.bundle or revision.name,),
        only_template=_template_at_fault(state, revision, cause),
        rung=rung,
        cause=cause,
        time=state.now,
    )
    if sparing is not None and latch.holds(sparing):
        latch = latch.replace(only_template=revision.template_name)
    if (stable := state.stable) is not None and not latch.holds(stable):
        latch = latch.replace(was_candidate=True)
    if rung is Rung.PRIOR_RELEASE and (bar := _bar_to_prior(state, revision, latch)):
        cause = cause.replace(message=f"{cause.message}; stopped at UNLOADED because {bar}")
        latch = latch.replace(rung=Rung.UNLOADED, cause=cause)
    state = _demote(state, latch)

    held = state.latch_of(revision)
    is_as_wide = held is not None and (latch.only_template or not held.only_template)
    if held is not None and is_as_wide and not latch.rung.is_below(held.rung):
        return state
    state = _store(state, latch)
    state = _await_event(state, state.latches[latch.key])
    message = f"Revision {revision.name} is going down to {latch.rung}: {cause.message}"
    return state.with_notice(
        cause.reason_code, message, warning=cause.trigger is not Trigger.MANUAL
    )


def restore_latch(state: State, latch: Latch) -> State:
    """From its object. An operator may have stopped between storing that and status."""
    if latch == (held := state.latches.get(latch.key)):
        return state
    state = _store(state, latch)
    if held is not None and not latch.rung.is_below(held.rung):
        return state
    # Where status was lost, only a descent that never finished can still owe its events.
    revision = state.revisions.get(latch.revision)
    is_unfinished = revision and revision.release_id and not state.descent_of(revision)
    state = _demote(state, latch)
    return _await_event(state, latch) if state.world.has_own_status or is_unfinished else state


def extend_latches(state: State, revision: Revision) -> State:
    """What holds a newly sealed revision by its seal or as written comes to hold it both ways."""
    for latch in [it for it in state.latches.values() if it.holds(revision)]:
        extended = latch.replace(
            release_id=revision.release_id,
            revision=latch.revision if latch.release_id == revision.release_id else revision.name,
            bundles=(revision.bundle or revision.name,),
        )
        if latch.release_id is None:
            state = without(state, [latch])
            if latch.was_candidate and latch.revision == revision.name:
                only_template = _template_at_fault(state, revision, latch.cause)
                extended = extended.replace(only_template=only_template)
            state = _await_event(state, extended)
        state = _store(state, extended)
    return state


def lift(state: State, latches: Collection[Latch], restored: Revision | None = None) -> State:
    """No revision but `restored` takes the Service back only because its latch is gone."""
    for revision in state.revisions.values():
        is_freed = any(latch.holds(revision) for latch in latches)
        if is_freed and state.is_withdrawn(revision) and revision != restored:
            state = state.with_revision(revision, succession=None, promoted_by=None)
    return without(state, latches)


def without(state: State, latches: Collection[Latch]) -> State:
    keys = {latch.key for latch in latches}
    return replace(state, latches={key: it for key, it in state.latches.items() if key not in keys})


def _store(state: State, latch: Latch) -> State:
    """Merged with the one under its key: the lower rung, and all that either holds."""
    if held := state.latches.get(latch.key):
        spellings = tuple(dict.fromkeys((*held.spellings, *latch.spellings)))
        was_candidate = latch.was_candidate or held.was_candidate
        lower = latch if latch.rung.is_below(held.rung) else held
        latch = lower.replace(bundles=spellings, was_candidate=was_candidate)
    return replace(state, latches={**state.latches, latch.key: latch})


def _await_event(state: State, latch: Latch) -> State:
    """Until it is sealed, there is nothing for an event to name."""
    if latch.release_id is None:
        return state
    return state.with_ledger(untold=(*state.ledger.untold, UntoldCause(**dict(latch))))


def _demote(state: State, latch: Latch) -> State:
    """A retry restores only what was rolled back by hand; all else must be proven again."""
    if latch.cause.trigger is not Trigger.MANUAL:
        for revision in filter(latch.holds, state.revisions.values()):
            state = state.with_revision(revision, promoted_by=None)
    return state


def _template_at_fault(state: State, revision: Revision, cause: Cause) -> str | None:
    """That of a candidate which differs in nothing else. Wrong output is never put down to it."""
    if revision.promoted_by or revision.succession or cause.trigger is Trigger.CORRECTNESS:
        return None
    same_seal = (it for it in state.line if it.release_id == revision.release_id)
    return (
        revision.template_name
        if any(it.template != revision.template for it in same_seal)
        else None
    )


def _bar_to_prior(state: State, revision: Revision, latch: Latch) -> str | None:
    line = state.line
    prior = next((it for it in line if not latch.holds(it)), None)
    if prior is None:
        return "there is no prior release"
    if latch.cause.trigger is Trigger.MANUAL or not latch.holds(line[0]):
        return None
    ours, theirs = state.seals.get(revision.name), state.seals.get(prior.name)
    if ours is None or theirs is None or ours.target != theirs.target:
        return "the prior release has another target model"
    return None
