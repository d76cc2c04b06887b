"""A revision's remote drafters: up the ladder before its pods, and down it after them."""

from specrelease_api.control import Directive, Seen
from specrelease_api.drafter import DRAFTER_PORT, Address, Drafters
from specrelease_api.ladder import Rung, highest, lowest
from specrelease_api.status import Revision
from specrelease_operator.decide.ladder import ceiling, rung_of
from specrelease_operator.decide.plan import Obstacle, Plan
from specrelease_operator.world import Pod, by_age


def tend_drafters(plan: Plan) -> None:
    """It amends the directives of the pods that they draft for."""
    for revision in plan.sealed_revisions:
        if plan.seals[revision.name].drafts_remotely:
            drafters = plan.world.drafters_of(revision.name)
            rung = _rung(plan, revision)
            _place(plan, revision, rung)
            _direct(plan, revision, drafters, rung)
            serving = [it for it in drafters if _is_serving(it)]
            _introduce(plan, revision, serving)
            if rung is Rung.TARGET_ONLY and not serving:
                _report_absence(plan, revision, drafters)
            _enforce_deadline(plan, revision, drafters)


def _rung(plan: Plan, revision: Revision) -> Rung:
    """A drafter answers at TARGET_ONLY, which is its highest."""
    has_pods = plan.replicas.get(revision.name) and not revision.faults
    allowed = ceiling(plan, revision)[0] if has_pods else Rung.UNLOADED
    in_use = (rung_of(pod, revision) for pod in plan.world.pods_of(revision.name))
    return lowest(Rung.TARGET_ONLY, highest(Rung.UNLOADED, allowed, *in_use))


def _place(plan: Plan, revision: Revision, rung: Rung) -> None:
    """At UNLOADED it has no pods, so that their devices are free."""
    replicas = plan.spec.drafter.replicas if plan.spec.drafter else 1
    if revision.name in plan.replicas:
        plan.drafter_replicas[revision.name] = 0 if rung is Rung.UNLOADED else replicas


def _direct(plan: Plan, revision: Revision, drafters: list[Pod], rung: Rung) -> None:
    for pod in drafters:
        if report := pod.report:
            plan.directives[pod.name] = Directive(
                release_id=revision.release_id or "",
                rung=rung,
                seen=Seen(boot_id=report.boot_id, disable_count=report.disable_count),
                drafters=Drafters(),
            )


def _is_serving(pod: Pod) -> bool:
    return pod.serves and pod.report is not None and pod.report.rung is Rung.TARGET_ONLY


def _introduce(plan: Plan, revision: Revision, serving: list[Pod]) -> None:
    """The pods are dealt out among the drafters. With none, no pod is raised or certifies."""
    drafters = plan.world.drafters_of(revision.name)
    # One that only the operator cannot hear, as when it has just started, keeps its targets.
    listed = serving + [it for it in drafters if it.serves and it.report is None]
    addresses = [Address(host=it.address, port=DRAFTER_PORT) for it in by_age(listed)]
    for place, pod in enumerate(by_age(plan.world.pods_of(revision.name))):
        if not (pod.report and (directive := plan.directives.get(pod.name))):
            continue
        first = place % max(len(addresses), 1)
        dealt = (*addresses[first:], *addresses[:first])
        directive = directive.replace(drafters=Drafters(addresses=dealt))
        if not serving:
            directive = directive.replace(
                rung=lowest(directive.rung, pod.report.rung), certify=None
            )
        plan.directives[pod.name] = directive


def _report_absence(plan: Plan, revision: Revision, drafters: list[Pod]) -> None:
    patience = plan.spec.rollout.progress_deadline_seconds
    present = [pod for pod in drafters if not pod.stopping]
    problems = [pod.problem or (pod.report and pod.report.obstacle) for pod in present]
    deployment = plan.world.drafter_deployments.get(revision.name)
    refusal = deployment and deployment.problem
    why = refusal or next(filter(None, problems), "it is starting")
    overdue = any(plan.seconds_since(pod.created_at) > patience for pod in present)
    is_broken = bool(refusal) or (overdue and any(problems))
    message = f"no drafter of revision {revision.name} is serving: {why}"
    plan.obstacles.append(Obstacle("DrafterUnavailable", message, stalls=is_broken))


def _enforce_deadline(plan: Plan, revision: Revision, drafters: list[Pod]) -> None:
    descent, deadline = revision.descent, plan.spec.rollout.rung_deadline_seconds
    if descent is None or descent.finished or descent.goal is not Rung.PROPOSER_QUIESCED:
        return  # Any lower, and scaling to zero deletes them.
    waited = plan.seconds_since(descent.stepped_at)
    plan.evictions += [
        pod.name
        for pod in drafters
        if pod.drafter_rung is Rung.TARGET_ONLY
        and not pod.stopping
        and min(waited, pod.dialled_seconds) > deadline
    ]
