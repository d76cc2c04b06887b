"""What stands in a release's way. Each check reads the plan, and changes nothing."""

from collections.abc import Iterator

from specrelease_api.compatibility import Facts, check
from specrelease_api.ladder import Rung, highest
from specrelease_api.names import RETRY
from specrelease_api.pod import CONTROL_PORT
from specrelease_api.status import Revision
from specrelease_operator.decide.desire import Desired
from specrelease_operator.decide.desire.drafters import is_drafting
from specrelease_operator.decide.desire.replicas import (
    bounds_of,
    has_lost_its_seal,
    holder_of,
    is_leaving_the_upper_rungs,
    is_overdue,
    is_rolled_back,
    problem_with,
)
from specrelease_operator.decide.judge.certification import certification_of
from specrelease_operator.decide.judge.stages import is_inconclusive, is_stage_running
from specrelease_operator.decide.rungs import late_pods, suspension_of
from specrelease_operator.decide.state import Obstacle, State
from specrelease_operator.remedies import drafters_template, with_remedy

MESSAGE_LIMIT = 2000
_UNREACHABLE_SECONDS = 30


def first_obstacle(state: State, desired: Desired) -> Obstacle | None:
    """The first that needs a person, or else the first. Any keeps the reconciler awake."""
    found = (
        *_sealing(state),
        *_certification(state),
        *_stage(state),
        *_unconfirmed_rungs(state),
        *_control_key(state, desired),
        *(() if is_leaving_the_upper_rungs(state) else (*_none_promoted(state), *_pods(state))),
        *_drafters(state, desired),
        *_route(state, desired),
        *_control_ports(state),
        *_suspensions(state),
    )
    return max(found, key=lambda obstacle: obstacle.stalls, default=None)


def _sealing(state: State) -> Iterator[Obstacle]:
    current, stable, progress = state.current, state.stable, state.progress
    if stable and stable != current and stable.name not in state.seals:
        yield _seal_lost(stable)
    if (since := progress.sealing_trouble_since) and not (
        state.is_sealed(current) or current.faults
    ):
        overdue = state.seconds_since(since) > state.spec.rollout.progress_deadline_seconds
        trouble = progress.sealing_trouble or ""
        is_refused = trouble.startswith("FailedCreate") and "exceeded quota" not in trouble
        message = f"sealing is held up, and keeps trying: {with_remedy(trouble, is_sealing=True)}"
        yield Obstacle("SealingFailed", message, stalls=overdue or is_refused)


def _seal_lost(revision: Revision) -> Obstacle:
    message = (
        f"both copies of the seal of revision {revision.name}, which serves, are gone; put its "
        "bundle back in spec to seal it again, or promote another"
    )
    return Obstacle("SealLost", message, stalls=True)


def _suspensions(state: State) -> Iterator[Obstacle]:
    for revision in state.revisions.values():
        if not revision.release_id or state.latch_of(revision):
            continue
        held = [
            f"{pod.name} ({pod.report.suspended_for})"
            for pod in state.world.pods_of(revision.name)
            if pod.report and pod.report.suspended_for
        ]
        if suspension := suspension_of(state, revision):
            message = f"revision {revision.name} is suspended until {suspension.until:%H:%M:%S} UTC"
            yield Obstacle("Suspended", f"{message}: {suspension.cause.message}", stalls=False)
        elif held:
            more = f" and {len(held) - 3} more" if held[3:] else ""
            message = f"speculation is suspended in {', '.join(held[:3])}{more}"
            yield Obstacle("Suspended", message, stalls=False)


def _certification(state: State) -> Iterator[Obstacle]:
    """Faults are left only in a revision that serves. Any other has been rejected for them."""
    for revision in state.sealed_revisions:
        certification, sealed = certification_of(state, revision), state.seals[revision.name]
        if certification.obstacle:
            yield certification.obstacle
        faults = {"its pods": certification.faults} | {
            f"pods on {receipt.hardware}": check(sealed, Facts(receipt=receipt))
            for receipt, _ in certification.offered
        }
        for pods, found in faults.items():
            if found:
                message = f"{pods} stay target-only: {found[0].message}"
                yield Obstacle(found[0].reason, message, stalls=True)


def _stage(state: State) -> Iterator[Obstacle]:
    canary, is_running = state.spec.canary, is_stage_running(state)
    # A closed loop's mean stays below its size, since a request prefills before it decodes.
    is_light = canary.replay and canary.replay.concurrency <= (canary.gate.min_concurrency or 0)
    if is_running and is_light and state.bundle.speculates:
        message = "the last stage can run no pair until replay.concurrency is above "
        yield Obstacle("LoadUnreachable", message + "gate.minConcurrency", stalls=True)
    has_left = state.progress.inconclusive and not state.latch_of(state.current)
    if has_left or (is_running and is_inconclusive(state)):
        where = ", out of the traffic" if has_left else ""
        advice = f"it is inconclusive and on Hold{where}: promote, retry or roll back by annotation"
        yield Obstacle("Inconclusive", advice, stalls=True)


def _unconfirmed_rungs(state: State) -> Iterator[Obstacle]:
    for revision in state.revisions.values():
        if (descent := state.descent_of(revision)) and (late := late_pods(state, revision)):
            names = ", ".join(pod.name for pod in late[:3])
            message = f"{names} did not confirm {highest(descent.goal, Rung.UNLOADED)} in time; "
            message += "it is replaced as maxUnavailable and the disruption budget allow"
            waited = state.seconds_since(descent.stepped_at)
            stalls = waited > 2 * state.spec.rollout.rung_deadline_seconds
            yield Obstacle("RungNotConfirmed", message, stalls)


def _control_key(state: State, desired: Desired) -> Iterator[Obstacle]:
    if revisions := sorted(desired.only_scaled):
        message = (
            f"the pods of revision {', '.join(revisions)} have another control key, so they serve "
            "but cannot be directed; restore the operator's key, or have them replaced with "
            f"{RETRY}={state.attempt}"
        )
        yield Obstacle("ControlKeyMismatch", message, stalls=True)


def _none_promoted(state: State) -> Iterator[Obstacle]:
    if state.stable or (holder := holder_of(state)) is None:
        return
    if has_lost_its_seal(state, holder):
        yield _seal_lost(holder)
    elif is_rolled_back(state, holder):
        advice = "it was rolled back, and no other revision is left: apply a sound bundle, or retry"
        yield Obstacle("NoPriorRelease", advice, stalls=True)


def _pods(state: State) -> Iterator[Obstacle]:
    hint = " (spec.rollout.maxUnavailable allows no serving pod to make room)"
    hint *= bounds_of(state).least_serving == state.spec.replicas
    for pod in state.world.pods:
        if problem := problem_with(state, pod):
            message = f"pod {pod.name}: {with_remedy(problem)}{hint * pod.is_unschedulable}"
            yield Obstacle("PodFailing", message, is_overdue(state, pod))
        elif pod.report and pod.report.obstacle and not pod.stopping:
            message = f"pod {pod.name}: {pod.report.obstacle}"
            yield Obstacle("PodCannotSpeculate", message, stalls=True)
    for deployment in state.world.deployments.values():
        if deployment.problem:
            waited = state.seconds_since(deployment.problem_since or state.now)
            is_late = waited > state.spec.rollout.progress_deadline_seconds
            message = with_remedy(deployment.problem) + hint * deployment.is_over_quota
            yield Obstacle("PodsNotCreated", message, is_late or not deployment.is_over_quota)
    for why in state.world.refusals:
        yield Obstacle("WriteRefused", with_remedy(why), stalls=True)


def _control_ports(state: State) -> Iterator[Obstacle]:
    for pod in (*state.world.pods, *state.world.drafters):
        waited = min(pod.unreachable_seconds, state.seconds_since(pod.listens_since or state.now))
        if waited > _UNREACHABLE_SECONDS and not pod.stopping:
            message = (
                f"the operator cannot reach port {CONTROL_PORT} of pod {pod.name}, where "
                f"{pod.unreachable}: a NetworkPolicy must admit it, as spec.networkPolicy does, "
                "and a mesh must pass that port through as TCP"
            )
            is_late = waited > state.spec.rollout.progress_deadline_seconds
            yield Obstacle("ControlPortUnreachable", message, stalls=is_late)


def _drafters(state: State, desired: Desired) -> Iterator[Obstacle]:
    patience = state.spec.rollout.progress_deadline_seconds
    for name, rung in desired.drafter_rungs.items():
        present = [pod for pod in state.world.drafters_of(name) if not pod.stopping]
        if rung is not Rung.TARGET_ONLY or any(map(is_drafting, present)):
            continue
        problems = [pod.problem or (pod.report and pod.report.obstacle) for pod in present]
        deployment = state.world.drafter_deployments.get(name)
        refusal = deployment and deployment.problem
        why = refusal or next(filter(None, problems), "it is starting")
        overdue = any(state.seconds_since(pod.created_at) > patience for pod in present)
        is_broken = bool(refusal) or (overdue and any(problems))
        words = with_remedy(str(why), template=drafters_template(state.spec))
        message = f"no drafter of revision {name} is serving: {words}"
        yield Obstacle("DrafterUnavailable", message, stalls=is_broken)


def _route(state: State, desired: Desired) -> Iterator[Obstacle]:
    route, split = state.world.route, desired.placement.split
    if route is None or route.name != state.spec.service.http_route:
        return
    problem = route.problem
    if not problem and split and split.percent < route.least_percent:
        problem = "it shares a rule with other backends, and its weight there is too small to split"
    if problem:
        yield Obstacle("RouteUnusable", f"HTTPRoute {route.name}: {problem}", stalls=True)
