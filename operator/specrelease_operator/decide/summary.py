"""The plan as status: the phase, one message, and the conditions that tools wait on."""

from typing import Literal

from specrelease_api.ladder import Rung, Trigger, highest
from specrelease_api.names import COMPONENT_LABEL, RELEASE_LABEL, REVISION_LABEL, RUNTIME_CONTAINER
from specrelease_api.status import Condition, Latch, Phase, ReleaseStatus, Revision, RevisionSummary
from specrelease_operator.decide.forecast import outlook
from specrelease_operator.decide.plan import Notice, Obstacle, Plan
from specrelease_operator.decide.reports import kept_reports
from specrelease_operator.decide.stages import hold_on
from specrelease_operator.decide.stock.caveats import caveats
from specrelease_operator.decide.traffic import route_status

_MESSAGE_LIMIT = 2000
_ANNOUNCED = {Phase.REJECTED: True, Phase.PROMOTED: False, Phase.ROLLED_BACK: False}


def summarise(plan: Plan) -> None:
    current, before = plan.current, plan.before
    phase, headline = _phase(plan)
    route = route_status(plan)
    obstacle = max(plan.obstacles, key=lambda obstacle: obstacle.stalls, default=None)
    message = f"{headline}; {obstacle.message}"[:_MESSAGE_LIMIT] if obstacle else headline
    stable, prior = _confirmed_line(plan)
    stages = plan.progress.stages
    active = sorted(
        name for name, pods in plan.replicas.items() if pods and name not in plan.standby
    )
    plan.status = ReleaseStatus(
        observed_generation=plan.world.generation,
        uid=plan.world.uid,
        operator=plan.world.operator,
        phase=phase,
        state=_state(plan),
        stage=stages[-1].name if stages and not current.promoted_by else None,
        attempt=plan.attempt,
        release_id=current.release_id,
        message=message,
        replicas=sum(pod.revision in active and not pod.stopping for pod in plan.world.pods),
        selector=_selector(plan, active),
        stable=_glance(plan, stable),
        candidate=_glance(plan, None if stable and stable.name == current.name else current),
        prior=_glance(plan, prior),
        route=route,
        conditions=_conditions(plan, phase, headline, obstacle),
        commands=tuple(plan.commands),
        progress=plan.progress,
        reports=kept_reports(plan),
        revisions=tuple(plan.revisions.values()),
        latches=tuple(plan.latches.values()),
        untold_latches=tuple(plan.untold_latches),
        unwritten_events=tuple(event.to_json() for event in plan.disable_events),
        failure_epoch=plan.failure_epoch,
    )
    descending = any(r.descent and not r.descent.finished for r in plan.revisions.values())
    waiting = phase in (Phase.PENDING, Phase.CERTIFYING, Phase.CANARY) or plan.obstacles
    plan.settled = not (waiting or descending or plan.pods_changing or plan.standby)

    if phase in _ANNOUNCED and (phase, plan.attempt) != (before.phase, before.attempt):
        plan.notices.append(Notice(phase, headline, warning=_ANNOUNCED[phase]))
    if obstacle and obstacle.stalls and not _was(before, "Stalled", obstacle.reason):
        plan.notices.append(Notice(obstacle.reason, obstacle.message, warning=True))


def _state(plan: Plan) -> Rung | None:
    """Of the revision in `spec`, and of any pod behind the Service that no seal accounts for."""
    world, state = plan.world, plan.current.state
    served = {
        it.revision for it in world.pods if it.serves and world.selected in (None, it.revision)
    }
    strays = (plan.revisions[name] for name in served if name not in plan.seals)
    return state and highest(state, *(it.state or Rung.ENABLED for it in strays))


def _phase(plan: Plan) -> tuple[Phase, str]:
    current = plan.current
    if current.faults:
        return Phase.REJECTED, "; ".join(fault.message for fault in current.faults)[:_MESSAGE_LIMIT]
    if not plan.is_sealed(current):
        return Phase.PENDING, "checking the models' metadata"
    if latch := plan.latch_of(current):
        return _latched_phase(plan, latch)
    if current.promoted_by and not plan.is_stable(current):
        return (
            Phase.PENDING,
            "it was promoted before, and takes over once spec.canary.paused is unset",
        )
    if current.promoted_by:
        how = "by hand" if current.promoted_by == "Hand" else "through its stages"
        capped = plan.spec.max_state is not Rung.ENABLED
        return (
            Phase.PROMOTED,
            f"promoted {how}" + capped * f"; spec.maxState is {plan.spec.max_state}",
        )
    held = f" (held: {hold})" if (hold := hold_on(plan)) else ""
    if stages := plan.progress.stages:
        traffic = ", on replayed traffic" if stages[-1].replayed else ""
        stage = f"stage {stages[-1].name}{traffic}{held}"
        return Phase.CANARY, f"{stage}: {stages[-1].message}{outlook(plan)}"
    doing = "certifying on one pod" if plan.certifying_pods else "waiting for a certified pod"
    return Phase.CERTIFYING, doing + held


def _latched_phase(plan: Plan, latch: Latch) -> tuple[Phase, str]:
    state, why = _state(plan), latch.cause.message
    if state is Rung.PRIOR_RELEASE:
        return Phase.ROLLED_BACK, why
    if state is Rung.ENABLED:
        awaited = "the pods to stop speculating"
        if plan.current.name in plan.carrying:
            awaited = "other pods to take the traffic, since its engine cannot stop speculating"
        return plan.before.phase or Phase.PENDING, f"{why}; waiting for {awaited}"
    if state is Rung.UNLOADED and latch.rung is Rung.PRIOR_RELEASE and plan.stable:
        return Phase.DISABLED, f"{why}; serving target-only until the prior release takes over"
    return Phase.DISABLED, why


def _confirmed_line(plan: Plan) -> tuple[Revision | None, Revision | None]:
    """The stable and prior revisions. One that is being rolled back is stable until it is out."""
    line = sorted(
        (r for r in plan.revisions.values() if r.succession and r.state is not Rung.PRIOR_RELEASE),
        key=lambda revision: -(revision.succession or 0),
    )
    stable = next(iter(line), None)
    return stable, next((r for r in line if stable and r.release_id != stable.release_id), None)


def _selector(plan: Plan, revisions: list[str]) -> str:
    ours = f"{RELEASE_LABEL}={plan.world.name},{COMPONENT_LABEL}={RUNTIME_CONTAINER}"
    return f"{ours},{REVISION_LABEL} in ({','.join(revisions)})" if revisions else ours


def _glance(plan: Plan, revision: Revision | None) -> RevisionSummary | None:
    if revision is None:
        return None
    pods = [pod for pod in plan.world.pods_of(revision.name) if not pod.stopping]
    return RevisionSummary(
        revision=revision.name,
        release_id=revision.release_id,
        state=revision.state,
        pods=len(pods),
        ready_pods=sum(pod.ready for pod in pods),
    )


def _conditions(
    plan: Plan, phase: Phase, headline: str, obstacle: Obstacle | None
) -> tuple[Condition, ...]:
    world = plan.world
    serving = [pod for pod in world.pods if pod.serves and world.selected in (None, pod.revision)]
    ready = bool(serving) and world.has_service
    servers = {pod.revision for pod in serving}
    has_taken_over = servers == {world.revision} or plan.spec.replicas == 0
    is_promoted = phase is Phase.PROMOTED and not plan.latch_of(plan.current)
    stall, weaker = _stall(plan, phase, headline, obstacle), caveats(plan)
    reconciling = stall is None and (plan.pods_changing or phase is Phase.PENDING)

    if phase is Phase.REJECTED:
        compatible = _condition(plan, "Compatible", False, plan.current.faults[0].reason, headline)
    elif plan.current.release_id is None:
        compatible = _condition(plan, "Compatible", None, "NotSealed", headline)
    else:
        compatible = _condition(plan, "Compatible", True, "Sealed", "its parts fit together")
    if is_promoted and not has_taken_over:
        promoted = _condition(plan, "Promoted", False, "TakingOver", "its pods do not serve alone")
    else:
        promoted = _condition(plan, "Promoted", is_promoted, phase, headline)
    return (
        _condition(
            plan,
            "Ready",
            ready,
            "Serving" if ready else "NotServing",
            f"ready pods: {len(serving)}",
        ),
        compatible,
        promoted,
        _condition(plan, "Reconciling", reconciling, "PodsChanging" if reconciling else "Steady"),
        _condition(plan, "Stalled", stall is not None, *(stall or ("NoObstacle", ""))),
        *([_condition(plan, "Limited", True, "StockEngine", weaker)] if weaker else []),
    )


def _stall(
    plan: Plan, phase: Phase, headline: str, obstacle: Obstacle | None
) -> tuple[str, str] | None:
    """The reason and message, where a person is needed."""
    latch = plan.latch_of(plan.current)
    if obstacle is not None and obstacle.stalls:
        return obstacle.reason, obstacle.message[:_MESSAGE_LIMIT]
    if phase is Phase.REJECTED:
        return plan.current.faults[0].reason, headline
    if latch is not None and latch.cause.trigger is not Trigger.MANUAL:
        return latch.cause.reason_code, headline
    return None


def _condition(
    plan: Plan, type_: str, holds: bool | None, reason: str, message: str = ""
) -> Condition:
    status: Literal["True", "False", "Unknown"]
    status = "Unknown" if holds is None else "True" if holds else "False"
    unchanged = (c for c in plan.before.conditions if (c.type, c.status) == (type_, status))
    return Condition(
        type=type_,
        status=status,
        reason=reason,
        message=message,
        observed_generation=plan.world.generation,
        last_transition_time=next(
            (c.last_transition_time for c in unchanged), plan.now.replace(microsecond=0)
        ),
    )


def _was(status: ReleaseStatus, type_: str, reason: str) -> bool:
    return any((c.type, c.reason) == (type_, reason) for c in status.conditions)
