"""Walks each revision down to its ceiling, as fast as its pods confirm and no faster."""

from datetime import UTC, datetime

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import LADDER, Cause, Rung, Scope, highest, steps_down
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import Descent, Latch, PodRung, Revision
from specrelease_operator.decide.plan import Obstacle, Plan
from specrelease_operator.decide.triggers import suspension_of
from specrelease_operator.world import Pod

# Proxies learn of a pod's leaving on their own, and cannot be asked whether they have.
PROXY_LAG_SECONDS = 1


def descend(plan: Plan) -> None:
    present = {pod.revision for pod in plan.world.pods}
    for revision in list(plan.revisions.values()):
        if not (revision.release_id or revision.name in present):
            plan.amend(revision, descent=None, state=None)
            continue
        goal, cause = ceiling(plan, revision)
        descent, state = None, _reported(plan, revision)
        if cause is not None:
            descent = _aim(plan, revision, goal)
            descent = _step(plan, revision, descent, cause)
            if descent.reached is Rung.PRIOR_RELEASE:
                state = Rung.PRIOR_RELEASE
            elif not descent.finished:
                state = highest(state, descent.reached)
            elif revision.name not in present and not plan.is_stable(revision):
                state = goal  # It left the traffic at the rung that was asked for.
        plan.amend(revision, descent=descent, state=state)
    plan.untold_latches = [latch for latch in plan.untold_latches if not _tell(plan, latch)]


def ceiling(plan: Plan, revision: Revision) -> tuple[Rung, Cause | None]:
    """The highest rung that the revision may be at, and what holds it there."""
    holds: list[tuple[Rung, Cause | None]] = []
    if latch := plan.latch_of(revision):
        rung = latch.rung if plan.stable else highest(latch.rung, Rung.UNLOADED)
        holds.append((rung, latch.cause))
    if (rung := plan.spec.max_state) is not Rung.ENABLED:
        holds.append((rung, OperatorReason.MAX_STATE.cause(f"spec.maxState is {rung}")))
    if suspension := suspension_of(plan, revision):
        holds.append((suspension.rung, suspension.cause))
    return max(holds, key=lambda hold: LADDER.index(hold[0]), default=(Rung.ENABLED, None))


def _aim(plan: Plan, revision: Revision, goal: Rung) -> Descent:
    """The descent to `goal`: the one under way, or else a new one."""
    descent = revision.descent
    if descent is not None and descent.goal is goal and not _is_belied(plan, revision, descent):
        return descent
    start = highest(revision.state or Rung.UNLOADED, _confirmed(plan, revision), goal)
    plan.failure_epoch += 1
    return Descent(goal=goal, reached=start, failure_epoch=plan.failure_epoch, stepped_at=plan.now)


def _is_belied(plan: Plan, revision: Revision, descent: Descent) -> bool:
    """Whether it has ended, and yet pods that were restored or taken back are above its goal."""
    if not descent.finished:
        return False
    goal, deadline = highest(descent.goal, Rung.UNLOADED), plan.spec.rollout.rung_deadline_seconds
    for pod in plan.world.pods_of(revision.name):
        has_spoken = pod.report or pod.dialled_seconds > deadline
        is_above = goal.is_below(pod.report.rung if pod.report else rung_of(pod, revision))
        if (has_spoken and is_above) or (descent.goal is Rung.PRIOR_RELEASE and not pod.stopping):
            return True
    return False


def _tell(plan: Plan, latch: Latch) -> bool:
    """Whether its cause is on record. If no step will carry it, it gets an event of its own."""
    revision, cause = plan.revisions.get(latch.revision), latch.cause
    if revision is None or any(
        (it.release_id, it.scope, it.reason_code, it.pod)
        == (latch.release_id, Scope.RELEASE, cause.reason_code, cause.pod)
        for it in plan.disable_events
    ):
        return True
    descent = revision.descent
    if descent and not descent.finished and ceiling(plan, revision)[1] == cause:
        return False
    epoch = descent.failure_epoch if descent else plan.failure_epoch
    state = revision.state or Rung.UNLOADED
    plan.disable_events.append(_event(plan, revision, epoch, cause, state, state))
    return True


def _step(plan: Plan, revision: Revision, descent: Descent, cause: Cause) -> Descent:
    if descent.finished:
        return descent
    confirmed = _confirmed(plan, revision)
    if confirmed is Rung.UNLOADED and _has_left_traffic(plan, revision):
        descent = descent.replace(left_traffic_at=descent.left_traffic_at or plan.now)
        if plan.seconds_since(descent.left_traffic_at or plan.now) >= PROXY_LAG_SECONDS:
            confirmed = Rung.PRIOR_RELEASE
    for before, after in steps_down(descent.reached, highest(confirmed, descent.goal)):
        plan.disable_events.append(
            _event(plan, revision, descent.failure_epoch, cause, before, after)
        )
        descent = descent.replace(reached=after, stepped_at=plan.now)
    if not descent.finished:
        _enforce_deadline(plan, revision, descent)
    return descent


def _confirmed(plan: Plan, revision: Revision) -> Rung:
    pods = plan.world.pods_of(revision.name)
    drafters = plan.world.drafter_rung(revision.name)
    return highest(drafters, *(rung_of(pod, revision) for pod in pods))


def _reported(plan: Plan, revision: Revision) -> Rung:
    pods = plan.world.pods_of(revision.name)
    rungs = (pod.report.rung if pod.report else rung_of(pod, revision) for pod in pods)
    return highest(Rung.UNLOADED, *rungs)


def rung_of(pod: Pod, revision: Revision) -> Rung:
    """The most that it may be doing, or be about to do. A pod boots at UNLOADED."""
    report, known = pod.report, remembered(pod, revision)
    if report is None:
        return known.rung if known and pod.running else Rung.UNLOADED
    if known is None:
        return report.rung
    # A report may have crossed a directive that raises the pod.
    has_answered = report.stamp == known.stamp
    return highest(report.rung, (known.directed if has_answered else None) or known.rung)


def remembered(pod: Pod, revision: Revision) -> PodRung | None:
    return next((known for known in revision.raised_pods if known.pod == pod.name), None)


def _has_left_traffic(plan: Plan, revision: Revision) -> bool:
    world, stable = plan.world, plan.stable
    if stable is None or not plan.is_withdrawn(revision) or world.replicas_of(revision.name):
        return False
    replaced = world.serving(stable.name) > 0 or plan.spec.replicas == 0
    return replaced and all(pod.stopping for pod in world.pods_of(revision.name))


def _enforce_deadline(plan: Plan, revision: Revision, descent: Descent) -> None:
    deadline = plan.spec.rollout.rung_deadline_seconds
    waited, goal = plan.seconds_since(descent.stepped_at), highest(descent.goal, Rung.UNLOADED)
    late = [
        pod
        for pod in plan.world.pods_of(revision.name)
        if goal.is_below(rung_of(pod, revision)) and min(waited, pod.dialled_seconds) > deadline
        if not pod.speculative  # Its Deployment takes it, as soon as another pod can serve.
    ]
    if late:
        plan.overdue += [pod for pod in late if not pod.stopping]
        names = ", ".join(pod.name for pod in late[:3])
        message = f"{names} did not confirm {goal} in time; "
        message += "it is replaced as maxUnavailable and the disruption budget allow"
        plan.obstacles.append(Obstacle("RungNotConfirmed", message, stalls=waited > 2 * deadline))


def _event(
    plan: Plan, revision: Revision, epoch: int, cause: Cause, before: Rung, after: Rung
) -> DisableEventSpec:
    reports = [pod.report for pod in plan.world.pods_of(revision.name) if pod.report]
    latest = max(reports, key=lambda report: report.last_speculative_round or 0, default=None)
    last_round = latest.last_speculative_round if latest else None
    if latest is not None and cause.pod is None:
        cause = cause.replace(
            profile_generation=latest.profile_generation,
            controller_decision_id=latest.controller_decision_id,
            controller_decision=latest.controller_decision,
        )
    return DisableEventSpec(
        **dict(cause),
        release_id=revision.release_id or "",
        revision=revision.name,
        attempt=plan.attempt,
        scope=Scope.RELEASE,
        failure_epoch=epoch,
        state_before=before,
        state_after=after,
        time=plan.now,
        last_speculative_round_time=datetime.fromtimestamp(last_round, UTC) if last_round else None,
    )
