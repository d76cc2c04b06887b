"""What each pod is told: never more than its revision, its hardware and the stage allow."""

from specrelease_api.control import Directive, Grant, Mode, Replayed, Report, Seen
from specrelease_api.ladder import Rung, highest, lowest
from specrelease_api.status import PodRung, Revision
from specrelease_operator.decide.certification import passing_receipts
from specrelease_operator.decide.checks import latency_limits
from specrelease_operator.decide.comparison import yardstick
from specrelease_operator.decide.holdback import holdback_percent
from specrelease_operator.decide.ladder import ceiling, remembered, rung_of
from specrelease_operator.decide.plan import Plan
from specrelease_operator.decide.stages import awaited_concurrency, current_stage, has_looks_left
from specrelease_operator.decide.stock.directives import for_its_kind
from specrelease_operator.world import Pod

CANARY_GRANT_SECONDS = 30


def direct_pods(plan: Plan) -> None:
    for revision in list(plan.revisions.values()):
        if not (pods := plan.world.pods_of(revision.name)):
            plan.amend(revision, raised_pods=())
            continue
        is_sealed = plan.is_sealed(revision)
        receipts = passing_receipts(plan, revision) if is_sealed else {}
        for pod in pods:
            if (report := pod.report) is None:
                continue
            if not is_sealed or report.release_id != revision.release_id:
                _only_lower(plan, revision, pod, report)
                continue
            receipt = receipts.get(report.hardware or "")
            grant = _grant(plan, revision, report)
            if receipt is None:  # It serves at K=0, and a yardstick is timed as it serves.
                is_timed = (
                    grant.timed
                    and plan.is_stable(revision)
                    and pod.name not in plan.certifying_pods
                )
                grant = grant.replace(mode=Mode.OFF) if is_timed else Grant(trial=plan.trial)
            directive = Directive(
                release_id=revision.release_id or "",
                rung=_rung(plan, revision, grant),
                seen=Seen(boot_id=report.boot_id, disable_count=report.disable_count),
                grant=grant,
                certify=str(plan.attempt) if pod.name in plan.certifying_pods else None,
                profile=receipt.profile if receipt else None,
                triggers=plan.spec.triggers,
                latency_limits=latency_limits(plan),
            )
            plan.directives[pod.name] = for_its_kind(plan, pod, directive)
        _remember_raised_pods(plan, revision)


def _only_lower(plan: Plan, revision: Revision, pod: Pod, report: Report) -> None:
    """What it runs is not a seal that we hold. It goes on only if it is known to be proven."""
    if pod.speculative:
        return  # That would take it out of the traffic, which is for placement to do.
    is_proven = revision.promoted_by and report.release_id == revision.release_id
    earned = report.rung if is_proven else lowest(report.rung, Rung.TARGET_ONLY)
    allowed = (
        ceiling(plan, it)[0] for it in (revision, revision.replace(release_id=report.release_id))
    )
    rung = highest(lowest(earned, *allowed), Rung.UNLOADED)
    plan.directives[pod.name] = Directive(release_id=report.release_id, rung=rung)


def _remember_raised_pods(plan: Plan, revision: Revision) -> None:
    """Stored before the directives go out, since a pod may obey and then fall silent."""
    raised = []
    for pod in plan.world.pods_of(revision.name):
        rung = rung_of(pod, revision)
        known = remembered(pod, revision) or PodRung(pod=pod.name, rung=rung)
        if directive := plan.directives.get(pod.name):
            if directive.rung is not known.directed:
                stamp = round(1000 * plan.now.timestamp())
                known = known.replace(directed=directive.rung, stamp=stamp)
            rung = highest(rung, directive.rung)
            if rung is not Rung.UNLOADED:
                plan.directives[pod.name] = directive.replace(stamp=known.stamp)
        if rung is not Rung.UNLOADED:
            held = pod.report.rung if pod.report and pod.report.suspended_for else None
            raised.append(known.replace(rung=rung, suspended_at=held))
    plan.amend(revision, raised_pods=tuple(raised))


def _rung(plan: Plan, revision: Revision, grant: Grant) -> Rung:
    if revision.faults:
        return Rung.UNLOADED
    allowed, _ = ceiling(plan, revision)
    # A rollback to DRAINING stops there, although it leaves the pod nothing to do.
    stays = grant.mode is not Mode.OFF or allowed is Rung.DRAINING
    earned = Rung.ENABLED if stays else Rung.TARGET_ONLY
    return highest(lowest(earned, allowed), Rung.UNLOADED)


def _grant(plan: Plan, revision: Revision, report: Report) -> Grant:
    stage, canary = current_stage(plan), plan.spec.canary
    tested = stage is not None and revision.name == plan.current.name
    timed = yardstick(plan) is not None and (tested or plan.is_stable(revision))
    grant = Grant(
        trial=plan.trial,
        block_seconds=canary.gate.block_seconds,
        block_decode_times=canary.gate.block_decode_times,
        replay=_replayed(plan) if tested or timed else None,
        timed=timed,
    )
    # Replay waits for ENABLED unless the mode is Off, and a yardstick must run as it serves.
    is_held_yardstick = grant.replay and not tested and ceiling(plan, revision)[1]
    if not plan.seals[revision.name].speculates or is_held_yardstick:
        return grant
    if revision.promoted_by:
        return grant.replace(mode=Mode.ON, holdback_percent=holdback_percent(plan, revision))
    if stage is None or not tested:
        return grant
    awaited = awaited_concurrency(plan)
    least = canary.gate.min_concurrency if stage is canary.stages[-1] else None
    if not (has_looks_left(plan) or awaited):
        return Grant(trial=plan.trial)
    return grant.replace(
        mode=Mode.BLOCKS if stage.exposure else Mode.SHADOW,
        allowance=sum(t.allowance for t in plan.progress.tallies if t.boot_id == report.boot_id),
        least_concurrency=max(awaited or 0, least or 0),
        expires_in=CANARY_GRANT_SECONDS,
    )


def _replayed(plan: Plan) -> Replayed | None:
    replay = plan.spec.canary.replay
    return Replayed(**dict(replay)) if replay else None
