"""From the state and what is desired to what people read: the phase, one message, and status."""

from dataclasses import dataclass

from specrelease_api.ladder import Rung, highest
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL, REVISION_LABEL, RUNTIME_CONTAINER
from specrelease_api.status import (
    Latch,
    Phase,
    ReleaseStatus,
    Revision,
    RevisionSummary,
    RouteStatus,
)
from specrelease_evidence import savings
from specrelease_operator.decide.desire import Desired
from specrelease_operator.decide.judge.forecast import outlook
from specrelease_operator.decide.judge.revisions import hold_on_return
from specrelease_operator.decide.judge.stages import hold_on
from specrelease_operator.decide.state import Notice, Obstacle, State
from specrelease_operator.decide.summarise.adapters import acceptance_by_adapter
from specrelease_operator.decide.summarise.conditions import conditions
from specrelease_operator.decide.summarise.log import MOST_UNWRITTEN, with_log
from specrelease_operator.decide.summarise.obstacles import MESSAGE_LIMIT, first_obstacle
from specrelease_operator.decide.summarise.reports import kept_reports

_THEIR_BUDGET = (
    "; a pod that waits out of the traffic counts against a disruption budget of your own, which "
    "can hold a drain up: spec.disruptionBudget leaves it out"
)
_ANNOUNCED = {Phase.REJECTED: True, Phase.PROMOTED: False, Phase.ROLLED_BACK: False}


@dataclass(frozen=True)
class Summary:
    status: ReleaseStatus
    notices: tuple[Notice, ...]
    is_settled: bool
    """Whether only an event, and not the passing of time, can change this plan."""


def summarise(state: State, desired: Desired) -> Summary:
    before, placed = state.before, desired.placement
    phase, headline = _phase(state, desired)
    obstacle = first_obstacle(state, desired)

    notices = list(state.notices)
    if phase in _ANNOUNCED and (phase, state.attempt) != (before.phase, before.attempt):
        notices.append(Notice(phase, headline, warning=_ANNOUNCED[phase]))
    if obstacle and obstacle.stalls and not _was(before, "Stalled", obstacle.reason):
        notices.append(Notice(obstacle.reason, obstacle.message, warning=True))

    is_waiting = phase in (Phase.PENDING, Phase.CERTIFYING, Phase.CANARY) or obstacle
    is_unheard = any(pod.serves and not pod.report for pod in state.world.pods)
    is_moving = state.ledger.is_descending or placed.is_changing or placed.standby
    status = with_log(state, _status(state, desired, phase, headline, obstacle))
    return Summary(status, tuple(notices), is_settled=not (is_waiting or is_unheard or is_moving))


def _status(
    state: State, desired: Desired, phase: Phase, headline: str, obstacle: Obstacle | None
) -> ReleaseStatus:
    current, stages, placed = state.current, state.progress.stages, desired.placement
    stable, prior = _confirmed_line(state)
    active = sorted(it for it, pods in placed.replicas.items() if pods and it not in placed.standby)
    pods = sum(pod.revision in active and not pod.stopping for pod in state.world.pods)
    route = _route(state)
    warning = route and route.warning and f"HTTPRoute {route.name}: {route.warning}"
    remark = obstacle.message if obstacle else warning
    return ReleaseStatus(
        observed_generation=state.world.generation,
        uid=state.world.uid,
        operator=state.world.operator,
        phase=phase,
        state=_rung(state),
        stage=stages[-1].name if stages and not current.promoted_by else None,
        attempt=state.attempt,
        release_id=current.release_id,
        message=f"{headline}; {remark}"[:MESSAGE_LIMIT] if remark else headline,
        replicas=min(pods, state.spec.replicas),  # An autoscaler would adopt the surge.
        selector=_selector(state, active),
        serving=_serving(state),
        held_by=state.holds,
        stable=_glance(state, stable),
        candidate=_glance(state, None if stable and stable.name == current.name else current),
        prior=_glance(state, prior),
        saved=state.ledger.saved and savings.saved(state.ledger.saved),
        route=route,
        adapters=acceptance_by_adapter(state),
        conditions=conditions(state, desired, phase, headline, obstacle),
        commands=state.commands,
        progress=state.progress,
        reports=kept_reports(state),
        revisions=tuple(state.revisions.values()),
        latches=tuple(state.latches.values()),
        unwritten_events=(*state.before.unwritten_events, *state.disable_events)[:MOST_UNWRITTEN],
        failure_epoch=state.failure_epoch,
        ledger=state.ledger.replace(raised_pods=desired.raised_pods),
    )


def _serving(state: State) -> str | None:
    names = sorted({pod.revision for pod in state.world.behind_service})
    glances = (_glance(state, state.revisions[name]) for name in names)
    return ", ".join(f"{it.revision} {it.ready_pods}/{it.pods}" for it in glances if it) or None


def _route(state: State) -> RouteStatus | None:
    """A route that `spec` has stopped naming stays here until our backend is out of it."""
    route = state.world.route
    if route is None or not (route.has_candidate or route.name == state.spec.service.http_route):
        return None
    return RouteStatus(name=route.name, weight=route.percent, warning=route.warning)


def _rung(state: State) -> Rung | None:
    """Of the revision in `spec`, and of any pod behind the Service that no seal accounts for."""
    world, rung = state.world, state.current.state
    served = {
        it.revision for it in world.pods if it.serves and world.selected in (None, it.revision)
    }
    strays = (state.revisions[name] for name in served if name not in state.seals)
    return rung and highest(rung, *(it.state or Rung.ENABLED for it in strays))


def _phase(state: State, desired: Desired) -> tuple[Phase, str]:
    current = state.current
    if current.faults:
        return Phase.REJECTED, "; ".join(fault.message for fault in current.faults)[:MESSAGE_LIMIT]
    if not state.is_sealed(current):
        return Phase.PENDING, "checking the models' metadata"
    if latch := state.latch_of(current):
        return _latched_phase(state, desired, latch)
    if current.promoted_by and not state.is_stable(current):
        return Phase.PENDING, f"it was promoted before, and waits while {hold_on_return(state)}"
    if current.promoted_by:
        how = "by hand" if current.promoted_by == "Hand" else "through its stages"
        return Phase.PROMOTED, f"promoted {how}" + f"; {state.stop}" * bool(state.stop)
    held = f" (held: {hold})" if (hold := hold_on(state)) else ""
    if stages := state.progress.stages:
        traffic = ", on replayed traffic" if stages[-1].replayed else ""
        stage = f"stage {stages[-1].name}{traffic}{held}"
        is_theirs = state.turn_takers and not state.spec.disruption_budget.enabled
        drains = _THEIR_BUDGET if is_theirs else ""
        return Phase.CANARY, f"{stage}: {stages[-1].message}{outlook(state)}{drains}"
    doing = "certifying on one pod" if desired.certifying else "waiting for a certified pod"
    return Phase.CERTIFYING, doing + held


def _latched_phase(state: State, desired: Desired, latch: Latch) -> tuple[Phase, str]:
    rung, why = _rung(state), latch.cause.message
    if rung is Rung.PRIOR_RELEASE:
        return Phase.ROLLED_BACK, why
    if rung is Rung.ENABLED:
        awaited = "the pods to stop speculating"
        if state.current.name in desired.placement.carrying:
            awaited = "other pods to take the traffic, since its engine cannot stop speculating"
        return state.before.phase or Phase.PENDING, f"{why}; waiting for {awaited}"
    if rung is Rung.UNLOADED and latch.rung is Rung.PRIOR_RELEASE and state.stable:
        return Phase.DISABLED, f"{why}; serving target-only until the prior release takes over"
    return Phase.DISABLED, why


def _confirmed_line(state: State) -> tuple[Revision | None, Revision | None]:
    """The stable and prior revisions. One that is being rolled back is stable until it is out."""
    line = sorted(
        (r for r in state.revisions.values() if r.succession and r.state is not Rung.PRIOR_RELEASE),
        key=lambda revision: -(revision.succession or 0),
    )
    stable = next(iter(line), None)
    return stable, next((r for r in line if stable and r.release_id != stable.release_id), None)


def _selector(state: State, revisions: list[str]) -> str:
    ours = f"{RELEASE_LABEL}={state.world.name},{COMPONENT_LABEL}={RUNTIME_CONTAINER}"
    return f"{ours},{REVISION_LABEL} in ({','.join(revisions)})" if revisions else ours


def _glance(state: State, revision: Revision | None) -> RevisionSummary | None:
    if revision is None:
        return None
    pods = [pod for pod in state.world.pods_of(revision.name) if not pod.stopping]
    return RevisionSummary(
        revision=revision.name,
        release_id=revision.release_id,
        state=revision.state,
        pods=len(pods),
        ready_pods=sum(pod.ready for pod in pods),
    )


def _was(status: ReleaseStatus, type_: str, reason: str) -> bool:
    return any((c.type, c.reason) == (type_, reason) for c in status.conditions)
