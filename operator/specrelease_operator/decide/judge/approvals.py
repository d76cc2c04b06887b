"""The steps of an attempt that wait for a person: entering a stage, and the promotion."""

from specrelease_api.holds import PROMOTION, HoldType
from specrelease_operator.decide.state import State

_MOST_UNAPPROVED_WEIGHT = 50


def ask_approval(state: State, step: str) -> State:
    """It is awaited if a Hold names this step, or an earlier one that no approval has covered."""
    approved = _place(state, state.progress.approved) if state.progress.approved else -1
    places = [_place(state, it.stage) for it in state.holds if it.type is HoldType.APPROVAL]
    if places and state.stable not in (None, state.current):
        # Whoever applies writes the stages, and could else take all of the traffic in one of them.
        weights = enumerate(it.intended_weight for it in state.spec.canary.stages)
        places += [place for place, weight in weights if weight > _MOST_UNAPPROVED_WEIGHT][:1]
    is_needed = any(approved < place <= _place(state, step) for place in places)
    return state.with_progress(awaits_approval=step if is_needed else None)


def review_approval(state: State) -> State:
    """Once asked for, it is awaited whatever later evidence says, so that no deadline runs."""
    if (step := state.progress.awaits_approval) is None:
        return state
    return (
        ask_approval(state, step) if state.on_trial else state.with_progress(awaits_approval=None)
    )


def _place(state: State, step: str | None) -> int:
    """Renaming a stage must not get a release past its approval."""
    names = [stage.name for stage in state.spec.canary.stages]
    return names.index(step) if step != PROMOTION and step in names else len(names)
