"""How clients' requests ended on the candidate, against the serving revision."""

from specrelease_api.canary import Gate
from specrelease_api.findings import Outcomes, Sides
from specrelease_api.ladder import Cause
from specrelease_evidence.gate import RUNNING_ALPHA
from specrelease_evidence.intervals import highest_rate, least_rate_increase
from specrelease_evidence.outcomes import (
    CLIENTS_CAN_CAUSE,
    FAILED,
    Mishap,
    displaces_served,
    rises_in_most_pods,
)
from specrelease_operator.decide.judge.comparison import yardstick
from specrelease_operator.decide.judge.exposure import total
from specrelease_operator.decide.state import State

_MOST_STRAYS = 4
_NOTICED_ALPHA = 0.05
_BURST_IS_OVER_ALPHA = 0.01


def note_rise(state: State) -> State:
    sides, gate = both_sides(state), state.spec.canary.gate
    recent = _since(state.ledger.last_rise, sides)
    has_risen = any(_is_up(kind, recent, gate) for kind in _comparable(state, sides))
    moves = has_risen and recent.candidate.ended >= gate.min_requests
    return state.with_ledger(last_rise=sides) if moves else state


def harms(state: State) -> list[Cause | None]:
    sides, gate = both_sides(state), state.spec.canary.gate
    blamed = (kind for kind in _comparable(state, sides) if _is_its_own_doing(state, kind, sides))
    rises = (
        (it, it.least_rise(sides.candidate, sides.serving, RUNNING_ALPHA))
        for it in (FAILED, *blamed)
    )
    return [kind.harm(rise, gate, "the serving revision's") for kind, rise in rises]


def doubt(state: State) -> str | None:
    """A rise that proves no harm, perhaps for want of a baseline, is still no pass."""
    sides, gate = both_sides(state), state.spec.canary.gate
    recent = _since(state.ledger.last_rise, sides)
    noticed = (
        kind for kind in _comparable(state, sides) if _is_more_than_strays(kind, sides, gate)
    )
    lasting = (kind for kind in noticed if not _is_over(kind, recent, gate))
    for kind in (FAILED, *lasting) if yardstick(state) else ():
        if _is_up(kind, sides, gate):
            ours, usual = kind.percent(sides.candidate), kind.percent(sides.serving)
            rise = (
                f"its {kind.name} rate is {ours:.1f}%, against the serving revision's {usual:.1f}%"
            )
            hint = ", which may be one client that keeps its connection to a pod"
            return rise + hint * (kind is not FAILED)
    return None


def both_sides(state: State) -> Sides:
    ours, others = (total(state.ledger.tallies, candidate=side) for side in (True, False))
    partial = ours.partial or others.partial
    return Sides(candidate=ours.outcomes, serving=others.outcomes, partial=partial)


def _since(mark: Sides | None, now: Sides) -> Sides:
    mark = mark or Sides()
    return Sides(candidate=now.candidate - mark.candidate, serving=now.serving - mark.serving)


def _comparable(state: State, sides: Sides) -> tuple[Mishap, ...]:
    return CLIENTS_CAN_CAUSE if yardstick(state) and not sides.partial else ()


def _is_up(kind: Mishap, sides: Sides, gate: Gate) -> bool:
    rise = kind.percent(sides.candidate) - kind.percent(sides.serving)
    return rise > gate.max_error_increase_points


def _is_more_than_strays(kind: Mishap, sides: Sides, gate: Gate) -> bool:
    """A service with few clients might never have the requests to outweigh one or two."""
    events, trials = kind.of(sides.candidate)
    least = 100 * (1 - highest_rate((trials - events, trials), _NOTICED_ALPHA))
    usual = kind.percent(sides.serving)
    return events > _MOST_STRAYS and least > usual + gate.max_error_increase_points


def _is_over(kind: Mishap, recent: Sides, gate: Gate) -> bool:
    ours, theirs = kind.of(recent.candidate), kind.of(recent.serving)
    most_rise = -least_rate_increase(theirs, ours, _BURST_IS_OVER_ALPHA)
    return most_rise <= gate.max_error_increase_points


def _is_its_own_doing(state: State, kind: Mishap, sides: Sides) -> bool:
    if not _is_up(kind, sides, gate := state.spec.canary.gate):
        return False
    if displaces_served(kind, sides.candidate, sides.serving, _share(state), RUNNING_ALPHA):
        return True
    return rises_in_most_pods(kind, _pods(state, True), _pods(state, False), gate, RUNNING_ALPHA)


def _share(state: State) -> float:
    """Of the requests, which the candidate gets if they are dealt out evenly."""
    world = state.world
    if world.split:
        return world.split.percent / 100
    ours, theirs = (world.serving(it.name) if it else 0 for it in (state.current, state.stable))
    return ours / max(ours + theirs, 1)


def _pods(state: State, candidate: bool) -> list[Outcomes]:
    return [it.outcomes for it in state.ledger.tallies if it.pod and it.candidate == candidate]
