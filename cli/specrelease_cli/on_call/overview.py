"""Where a release stands: what `status` prints, and the top of the report."""

from specrelease_api.bundle import Bundle, Method
from specrelease_api.checks import CheckStatus
from specrelease_api.ladder import Rung
from specrelease_api.names import COMPONENT_LABEL, REVISION_LABEL, RUNTIME_CONTAINER
from specrelease_api.status import Phase, StageReport, Verdict
from specrelease_api.wire import Json, Value
from specrelease_cli.on_call.snapshot import Snapshot
from specrelease_operator.cluster import Kind
from specrelease_operator.objects import label


class StageLine(Value):
    name: str
    state: str
    """Running, Paused, the outcome that it ended with, Skipped or NotStarted."""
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


class Overview(Value):
    namespace: str
    name: str
    phase: Phase | None
    state: Rung | None
    attempt: int | None
    release_id: str | None
    bundle: str
    serving: bool
    message: str
    waiting_for: str | None
    next_step: str | None
    holdback_gain: float | None
    stages: tuple[StageLine, ...]
    checks: tuple[CheckStatus, ...]
    pods: tuple[PodLine, ...]


def overview_of(snapshot: Snapshot) -> Overview:
    status, current = snapshot.status, snapshot.current
    waiting_for, next_step = _outlook(snapshot)
    pods = (_pod(snapshot, pod) for pod in snapshot.parts[Kind.Pod])
    return Overview(
        namespace=snapshot.namespace,
        name=snapshot.name,
        phase=status.phase,
        state=status.state,
        attempt=status.attempt,
        release_id=status.release_id,
        bundle=describe(snapshot.spec.bundle),
        serving=status.holds("Ready") is not None,
        message=status.message or "",
        waiting_for=waiting_for,
        next_step=next_step,
        holdback_gain=current.holdback.recent_gain if current and current.holdback else None,
        stages=tuple(_stages(snapshot)),
        checks=status.progress.checks if status.progress and status.phase is Phase.CANARY else (),
        pods=tuple(sorted(pods, key=lambda pod: (pod.role, pod.name))),
    )


def describe(bundle: Bundle) -> str:
    proposer, engine = bundle.proposer, bundle.runtime.engine
    drafts = f"{proposer.model or proposer.method}, {bundle.controller.policy}"
    drafts = f"{drafts} up to K={proposer.max_depth}" if proposer.method is not Method.NONE else ""
    return f"{bundle.target.model} with {drafts or 'no proposer'}" + (
        f", on {engine}" * bundle.runtime.is_stock
    )


def _outlook(snapshot: Snapshot) -> tuple[str | None, str | None]:
    """What it waits for, and the command that a person would run next."""
    status, current, why = snapshot.status, snapshot.current, snapshot.command("why")
    if current is None or not snapshot.is_observed:
        return "the operator to see the latest spec", None
    descents = [it.descent for it in status.revisions if it.descent]
    if goal := next((it.goal for it in descents if not it.finished), None):
        return f"its pods to confirm {goal}", why
    if status.phase in (Phase.DISABLED, Phase.ROLLED_BACK, Phase.REJECTED):
        return "a person: a retry, or another bundle", why
    if stall := status.holds("Stalled"):
        return f"a person: {stall.message}", None
    if descents:
        return None, why
    if status.phase is not Phase.PROMOTED and snapshot.spec.canary.paused:
        return "the canary to be resumed", snapshot.command("resume")
    if status.phase is Phase.CANARY and status.progress:
        return f"the evidence that passes stage {status.stage}", None
    awaited = {Phase.PENDING: "the bundle to be sealed", Phase.CERTIFYING: "a certified pod"}
    changing = "its pods to be replaced" if status.holds("Reconciling") else None
    return awaited.get(status.phase or Phase.PENDING, changing), None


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
    rest = "Skipped" if snapshot.current and snapshot.current.promoted_by else "NotStarted"
    return lines + [StageLine(name=it, state=rest, exposure_limit=limits[it]) for it in limits]


def _pod(snapshot: Snapshot, pod: Json) -> PodLine:
    name, component = pod["metadata"]["name"], label(pod, COMPONENT_LABEL)
    revision = snapshot.status.revision(label(pod, REVISION_LABEL))
    line = PodLine(
        name=name, revision=label(pod, REVISION_LABEL), role=component, state=_state(pod)
    )
    if component != RUNTIME_CONTAINER:
        return line
    raised = next((it for it in revision.raised_pods if it.pod == name), None) if revision else None
    return line.replace(
        role=snapshot.role_of(line.revision),
        rung=raised.rung if raised else Rung.UNLOADED,
        directed_to=raised.directed if raised and raised.directed is not raised.rung else None,
    )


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
