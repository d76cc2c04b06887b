"""Where a release stands: what `status` prints, and the top of the report."""

from specrelease_api.adapters import AdapterStatus
from specrelease_api.checks import CheckStatus
from specrelease_api.findings import Comparison, Saved, Sides, StageReport, Verdict
from specrelease_api.holds import Hold, HoldType, step_in_words
from specrelease_api.ladder import Rung
from specrelease_api.names import COMPONENT_LABEL, REVISION_LABEL, RUNTIME_CONTAINER
from specrelease_api.reasons import OperatorReason
from specrelease_api.revisions import describe
from specrelease_api.status import Phase, ReleaseStatus, RevisionSummary
from specrelease_api.wire import Json, Value
from specrelease_cli.on_call.snapshot import Snapshot
from specrelease_operator.cluster import Kind, label


class StageLine(Value):
    name: str
    state: str
    """Running, Paused, the outcome that it ended with, NotStarted, Skipped or NotNeeded."""
    exposure_limit: float | None
    report: StageReport | None = None


class PodLine(Value):
    name: str
    revision: str
    role: str
    state: str
    rung: Rung | None = None
    """The highest that it may be at. A drafter and a sealing Job have none."""
    directed_to: Rung | None = None


class ServingLine(RevisionSummary):
    role: str
    bundle: str | None

    def __str__(self) -> str:
        pods = f"{self.ready_pods}/{self.pods} ready at {self.state}"
        return f"{self.revision} ({self.role}), {pods}{f': {self.bundle}' * bool(self.bundle)}"


class Overview(Value):
    namespace: str
    name: str
    phase: Phase | None
    state: Rung | None
    attempt: int | None
    release_id: str | None
    bundle: str
    serving: bool | None
    serves: tuple[ServingLine, ...]
    """Which need not be what is in `spec`."""
    held_by: tuple[Hold, ...]
    message: str
    waiting_for: str | None
    next_step: str | None
    holdback_gain: float | None
    saved: Saved | None
    stages: tuple[StageLine, ...]
    comparison: Comparison | None
    outcomes: Sides | None
    """Like `comparison`, of the last stage that was entered."""
    checks: tuple[CheckStatus, ...]
    pods: tuple[PodLine, ...]
    adapters: tuple[AdapterStatus, ...] | None = None
    stale: str | None = None
    """Why all this may be out of date."""


def overview_of(snapshot: Snapshot) -> Overview:
    status, current = snapshot.status, snapshot.current
    waiting_for, next_step = _outlook(snapshot)
    stage = status.progress.stages[-1] if status.progress and status.progress.stages else None
    pods = (_pod(snapshot, pod) for pod in snapshot.parts[Kind.Pod])
    return Overview(
        namespace=snapshot.namespace,
        name=snapshot.name,
        phase=status.phase,
        state=status.state,
        attempt=status.attempt,
        release_id=status.release_id,
        bundle=describe(snapshot.spec.bundle),
        serving=snapshot.is_serving,
        serves=_serves(snapshot),
        held_by=status.held_by,
        message=status.message or "",
        waiting_for=waiting_for,
        next_step=next_step,
        holdback_gain=current.holdback.recent_gain if current and current.holdback else None,
        saved=status.saved,
        stages=tuple(_stages(snapshot)),
        comparison=stage.comparison if stage else None,
        outcomes=stage.outcomes if stage else None,
        checks=status.progress.checks if status.progress and status.phase is Phase.CANARY else (),
        adapters=status.adapters,
        pods=tuple(sorted(pods, key=lambda pod: (pod.role, pod.name))),
    )


def _serves(snapshot: Snapshot) -> tuple[ServingLine, ...]:
    status = snapshot.status
    logged = status.ledger.logged and {it.revision for it in status.ledger.logged.serving}
    return tuple(
        ServingLine(**dict(it), role=role, bundle=snapshot.bundle_of(it.revision))
        for role in ("stable", "candidate", "prior")
        if (it := getattr(status, role)) and it.ready_pods
        if logged is None or it.revision in logged
    )


def _outlook(snapshot: Snapshot) -> tuple[str | None, str | None]:
    """What it waits for, and the command that a person would run next."""
    status, why = snapshot.status, snapshot.command("why")
    if not snapshot.is_observed:
        return "the operator to see the latest spec", None
    in_use = [it for it in status.revisions if snapshot.role_of(it.name) in ("stable", "candidate")]
    descents, raised = status.ledger.descents, status.ledger.raised_pods
    if goal := next((it.goal for it in descents.values() if not it.finished), None):
        return f"its pods to confirm {goal}", why
    if status.phase in (Phase.DISABLED, Phase.ROLLED_BACK, Phase.REJECTED):
        return "a person: a retry, or another bundle", why
    if (stall := status.holds("Stalled")) and stall.reason != OperatorReason.STOPPED:
        return f"a person: {stall.message}", None
    if setting := holding_setting(snapshot):
        if status.progress and status.progress.awaits_approval:
            return setting, snapshot.command("approve", f"{status.release_id}/{status.attempt}")
        # Not for a wider stop, whose lifting is no step to take for one release's sake.
        if any(
            it.type is HoldType.STOP and it.release and it.name in setting for it in status.held_by
        ):
            return setting, snapshot.command("start")
        return setting, snapshot.command("resume") if snapshot.spec.canary.paused else None
    comparison = snapshot.running_stage.comparison if snapshot.running_stage else None
    if comparison and comparison.verdict is Verdict.UNAVAILABLE:
        return "a serving revision to compare with, or a person", snapshot.command("promote")
    is_down = any(
        it.name in descents or any(pod.suspended_at for pod in raised.get(it.name, ()))
        for it in in_use
    )
    return _awaited(status, is_down=is_down), why if is_down else None


def holding_setting(snapshot: Snapshot) -> str | None:
    """What a person must change for the release to go on."""
    spec, is_promoted = snapshot.spec, snapshot.status.phase is Phase.PROMOTED
    if spec.replicas == 0:
        return "spec.replicas to be raised from 0"
    if spec.max_state is not Rung.ENABLED and spec.bundle.speculates:
        return f"spec.maxState to be raised from {spec.max_state}"
    for hold in snapshot.status.held_by:
        applies = spec.bundle.speculates if hold.type is HoldType.STOP else not is_promoted
        if applies and hold.type is not HoldType.APPROVAL and not hold.is_in_spec:
            return f"{hold.name} to {'end' if hold.ends else 'be lifted'}"
    if step := snapshot.status.progress and snapshot.status.progress.awaits_approval:
        return f"approval of {step_in_words(step)}"
    return "the canary to be resumed" if spec.canary.paused and not is_promoted else None


def _awaited(status: ReleaseStatus, *, is_down: bool) -> str | None:
    if status.phase is Phase.CANARY:
        return f"the evidence that passes stage {status.stage}"
    if status.phase is not Phase.PROMOTED:
        return "a certified pod" if status.phase is Phase.CERTIFYING else "the bundle to be sealed"
    if is_down:
        return "a suspension to end"
    return "its pods to be replaced" if status.are_pods_changing else None


def _stages(snapshot: Snapshot) -> list[StageLine]:
    status, canary = snapshot.status, snapshot.spec.canary
    limits = {stage.name: stage.exposure for stage in canary.stages}
    outcomes = {it.stage.name: it.outcome for it in status.reports if it.attempt == status.attempt}
    lines = []
    for report in status.progress.stages if status.progress else ():
        running = "Paused" if canary.paused else "Running"
        state = outcomes.get(report.name, "Passed" if report.verdict is Verdict.PASS else running)
        limit = limits.pop(report.name, None)
        lines.append(StageLine(name=report.name, state=state, exposure_limit=limit, report=report))
    promoted_by = snapshot.current.promoted_by if snapshot.current else None
    rest = {"Hand": "Skipped", "Gate": "NotNeeded", None: "NotStarted"}[promoted_by]
    return lines + [StageLine(name=it, state=rest, exposure_limit=limits[it]) for it in limits]


def _pod(snapshot: Snapshot, pod: Json) -> PodLine:
    name, component = pod["metadata"]["name"], label(pod, COMPONENT_LABEL)
    line = PodLine(
        name=name, revision=label(pod, REVISION_LABEL), role=component, state=_state(pod)
    )
    if component != RUNTIME_CONTAINER:
        return line
    raised = snapshot.status.ledger.last_known(line.revision, name)
    line = line.replace(role=snapshot.role_of(line.revision), rung=Rung.UNLOADED)
    if raised is None:
        return line
    if raised.suspended_at:
        return line.replace(rung=raised.suspended_at, state=f"{line.state}, suspended")
    goal = raised.directed if raised.directed is not raised.rung else None
    return line.replace(rung=raised.rung, directed_to=goal)


def _state(pod: Json) -> str:
    status = pod.get("status", {})
    conditions = {it["type"]: it for it in status.get("conditions", [])}
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    troubles = [conditions.get("PodScheduled", {}).get("reason")]
    troubles += [it["state"].get("waiting", {}).get("reason") for it in containers]
    if "deletionTimestamp" in pod["metadata"]:
        return "Stopping"
    if conditions.get("Ready", {}).get("status") == "True":
        return "Ready"
    phase = status.get("phase", "Pending")
    return str(next(filter(None, troubles), "NotReady" if phase == "Running" else phase))
