"""The conditions that tools wait on."""

from typing import Literal

from specrelease_api.holds import HoldType
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import Condition, Phase
from specrelease_operator.decide.control import control_of
from specrelease_operator.decide.desire import Desired
from specrelease_operator.decide.judge.stages import hold_on
from specrelease_operator.decide.state import Obstacle, State
from specrelease_operator.decide.summarise.obstacles import MESSAGE_LIMIT


def conditions(
    state: State, desired: Desired, phase: Phase, headline: str, obstacle: Obstacle | None
) -> tuple[Condition, ...]:
    world = state.world
    serving = [pod for pod in world.pods if pod.serves and world.selected in (None, pod.revision)]
    is_idle = state.spec.replicas == 0
    ready = (bool(serving) or is_idle) and world.has_service
    servers = {pod.revision for pod in serving}
    has_taken_over = servers == {world.revision} or is_idle
    is_promoted = phase is Phase.PROMOTED and not state.latch_of(state.current)
    stall, weaker = _stall(state, phase, headline, obstacle), _limits(state)
    work = _work_left(state, desired, phase, has_taken_over=has_taken_over)
    is_reconciling = work is not None and stall is None  # Tools would read it before Stalled.

    if phase is Phase.REJECTED:
        compatible = _condition(
            state, "Compatible", False, state.current.faults[0].reason, headline
        )
    elif state.current.release_id is None:
        compatible = _condition(state, "Compatible", None, "NotSealed", headline)
    else:
        compatible = _condition(state, "Compatible", True, "Sealed", "its parts fit together")
    if is_promoted and not has_taken_over:
        promoted = _condition(state, "Promoted", False, "TakingOver", "its pods do not serve alone")
    else:
        promoted = _condition(state, "Promoted", is_promoted, phase, headline)
    return (
        _condition(
            state,
            "Ready",
            ready,
            ("Serving" if serving else "ScaledToZero") if ready else "NotServing",
            f"ready pods: {len(serving)}",
        ),
        compatible,
        promoted,
        _condition(state, "Reconciling", is_reconciling, work or "Steady", headline * bool(work)),
        _condition(state, "Stalled", stall is not None, *(stall or ("NoObstacle", ""))),
        *([_condition(state, "Limited", True, "StockEngine", weaker)] if weaker else []),
    )


def _stall(
    state: State, phase: Phase, headline: str, obstacle: Obstacle | None
) -> tuple[str, str] | None:
    """The reason and message, where a person is needed."""
    latch = state.latch_of(state.current)
    if obstacle is not None and obstacle.stalls:
        return obstacle.reason, obstacle.message[:MESSAGE_LIMIT]
    if phase is Phase.REJECTED:
        return state.current.faults[0].reason, headline
    if latch is not None:
        return latch.cause.reason_code, headline
    stops = (it for it in state.holds if it.rung.is_below(state.spec.max_state))
    if state.bundle.speculates and (stop := next(stops, None)):
        return OperatorReason.STOPPED.value, str(stop)
    return None


def _work_left(state: State, desired: Desired, phase: Phase, *, has_taken_over: bool) -> str | None:
    """Why `spec` is not yet what serves. A first bundle serves alone while it is in its stages."""
    # Deployments are written after status, so only the next decision can see them roll.
    is_unwritten = state.world.generation != state.before.observed_generation or any(
        it.restarted_at == state.now for it in state.revisions.values()
    )
    if desired.placement.is_changing or is_unwritten:
        return "PodsChanging"
    is_uncertified = phase is Phase.CERTIFYING and state.spec.replicas and not hold_on(state)
    is_candidate = state.stable is not None and not state.is_stable(state.current)
    if state.spec.replicas == 0 and state.is_sealed(state.current):
        return None  # Nothing can be tried until there are pods.
    if has_taken_over and not (is_candidate or is_uncertified or phase is Phase.PENDING):
        return None
    if phase is not Phase.PROMOTED and (state.is_sealed(state.current) or state.current.faults):
        if hold := state.hold(HoldType.FREEZE, HoldType.PAUSE):
            return "Frozen" if hold.type is HoldType.FREEZE else "Paused"
        return "AwaitingApproval" if state.progress.awaits_approval else phase.value
    return "PodsChanging"


def _condition(
    state: State, type_: str, holds: bool | None, reason: str, message: str = ""
) -> Condition:
    status: Literal["True", "False", "Unknown"]
    status = "Unknown" if holds is None else "True" if holds else "False"
    unchanged = (c for c in state.before.conditions if (c.type, c.status) == (type_, status))
    return Condition(
        type=type_,
        status=status,
        reason=reason,
        message=message,
        observed_generation=state.world.generation,
        last_transition_time=next(
            (c.last_transition_time for c in unchanged), state.now.replace(microsecond=0)
        ),
    )


def _limits(state: State) -> str | None:
    for bundle in (state.bundle, state.seals.get(state.stable.name) if state.stable else None):
        if bundle and (limits := control_of(state, bundle).limits(state, bundle)):
            return f"{bundle.runtime.engine} {limits}"
    return None
