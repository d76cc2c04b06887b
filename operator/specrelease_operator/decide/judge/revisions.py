"""The life of a revision: entered in `spec`, gone back to, retained and forgotten."""

from dataclasses import replace

from specrelease_api.bundle import abbreviate, digest_of
from specrelease_api.holds import Hold, HoldType
from specrelease_api.status import AttemptProgress, Revision
from specrelease_operator.decide.judge.latches import without
from specrelease_operator.decide.state import State

# Latches outlive their revisions, but status must stay far below what the API server stores.
_MOST_LOOSE_LATCHES = 100


def follow_spec(state: State) -> State:
    """A new revision, or new rules for one that is not promoted, starts a new attempt."""
    world, in_spec = state.world, state.world.in_spec
    if in_spec.name not in state.revisions:
        state = replace(state, revisions={**state.revisions, in_spec.name: in_spec})
    for revision in [it for it in state.revisions.values() if it.bundle is None]:
        if revision.name == in_spec.name:
            state = state.with_revision(revision, bundle=in_spec.bundle, template=in_spec.template)
        elif revision.name in state.seals:  # It was stored with no template, and runs the spec's.
            state = state.with_revision(revision, bundle=revision.name, template=in_spec.template)
    state = _do_without_lost_seals(_follow_other_seals(state))
    is_open = state.on_trial or state.progress.inconclusive
    is_new = not world.has_own_status or state.progress.revision != in_spec.name
    if is_new or (is_open and state.progress.rules != _rules(state)):
        state = start_attempt(state)
    return go_back(state)


def go_back(state: State) -> State:
    """A revision in `spec` that was promoted before takes over without stages."""
    current, world = state.current, state.world
    if not current.promoted_by or not state.is_sealed(current):
        return state
    if state.is_stable(current) or state.is_withdrawn(current):
        return state
    serves = world.serving(current.name) and world.selected in (None, current.name)
    if serves or state.stable is None or not hold_on_return(state):
        return hand_over(state, current)
    return state


def hold_on_return(state: State) -> Hold | None:
    """In a freeze `spec` may go back, which is a rollback, but not forward again."""
    freeze = None if state.current.succession else state.hold(HoldType.FREEZE)
    return state.hold(HoldType.PAUSE) or freeze


def hand_over(state: State, revision: Revision) -> State:
    """Make it the stable revision. Those that it goes back past are no way back from it."""
    place = state.revisions[revision.name].succession
    latest = max(other.succession or 0 for other in state.revisions.values())
    for other in state.revisions.values():
        if place and (other.succession or 0) > place:
            state = state.with_revision(other, succession=None)
    return state.with_revision(revision, succession=latest + 1, took_over_at=state.now)


def start_attempt(state: State) -> State:
    progress = AttemptProgress(revision=state.world.revision, rules=_rules(state))
    return replace(state, attempt=state.attempt + 1, progress=progress).with_ledger(
        origin=state.world.uid and state.world.uid[:8],
        reseals=False,
        takes_new_key=False,
        tallies=(),
        last_rise=None,
    )


def forget_old_revisions(state: State) -> State:
    limit, revisions = state.spec.rollout.history_limit, list(state.revisions.values())
    held = [r for r in revisions if state.latch_of(r)]
    passed_over = [r for r in revisions if r.promoted_by and not r.succession]
    # A rollback goes to another bundle, so edits of the template must not push those out.
    promoted = state.line + passed_over[::-1]
    latest_of_each = {r.release_id: r.name for r in reversed(promoted)}
    bundles = [r for r in promoted if latest_of_each[r.release_id] == r.name]
    history = promoted[: limit + 1] + bundles[: limit + 1] + held[-limit:]
    kept = {state.world.revision, *(revision.name for revision in history)}
    kept |= {pod.revision for pod in state.world.pods}
    kept |= set(filter(state.world.replicas_of, state.world.deployments))
    kept |= {name for name, descent in state.ledger.descents.items() if not descent.finished}
    state = replace(
        state,
        revisions={name: it for name, it in state.revisions.items() if name in kept},
        seals={name: it for name, it in state.seals.items() if name in kept},
    )
    state = state.with_ledger(revisions={name: state.ledger.of(name) for name in state.revisions})
    if len(state.latches) <= _MOST_LOOSE_LATCHES:
        return state
    loose = [
        it for it in state.latches.values() if not any(map(it.holds, state.revisions.values()))
    ]
    return without(state, sorted(loose, key=lambda latch: latch.time)[:-_MOST_LOOSE_LATCHES])


def _follow_other_seals(state: State) -> State:
    """An operator may have sealed a revision anew, and stopped before it stored status."""
    for name, record in state.world.records.items():
        known = state.revisions.get(name)
        if known and known != state.current and known.release_id != record.standing.release_id:
            state = state.with_revision(known, **dict(record.standing))
            state = state.with_ledger_of(known, recorded=(), wealth=(), counted=())
    return state


def _do_without_lost_seals(state: State) -> State:
    """Such a revision's pods go on, but no more can start, so it is nothing to go back to."""
    for revision in [it for it in state.revisions.values() if it.name not in state.seals]:
        serves = state.is_stable(revision) and state.world.serving(revision.name)
        if revision.succession and revision.name != state.world.revision and not serves:
            state = state.with_revision(revision, succession=None, promoted_by=None)
    return state


def _rules(state: State) -> str:
    canary = state.spec.canary.to_json()
    judged_by = ("stages", "gate", "prometheus", "replay")
    return abbreviate(digest_of([canary[part] for part in judged_by if part in canary]))
