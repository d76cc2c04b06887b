"""What each pod is told: never more than its revision, its hardware and the stage allow."""

from collections.abc import Collection

from specrelease_api.control import Directive, Grant, Mode, Replayed, Report, Seen
from specrelease_api.ladder import Rung, highest, lowest
from specrelease_api.ledger import PodRung, ReleaseLedger
from specrelease_api.receipts import Receipt
from specrelease_api.status import Revision
from specrelease_operator.decide.control import control_of
from specrelease_operator.decide.judge.checks import latency_limits
from specrelease_operator.decide.judge.comparison import yardstick
from specrelease_operator.decide.judge.holdback import holdback_percent
from specrelease_operator.decide.judge.stages import (
    awaited_concurrency,
    current_stage,
    has_looks_left,
)
from specrelease_operator.decide.placement import Placement
from specrelease_operator.decide.receipts import passing_receipts
from specrelease_operator.decide.rungs import ceiling, rung_of
from specrelease_operator.decide.state import State

CANARY_GRANT_SECONDS = 30


def direct_pods(
    state: State, placed: Placement, certifying: Collection[str]
) -> dict[str, Directive]:
    directives = {}
    running = {pod.revision for pod in state.world.pods}
    receipts = {
        it.name: passing_receipts(state, it) for it in state.sealed_revisions if it.name in running
    }
    for pod in state.world.pods:
        if (report := pod.report) is None:
            continue
        revision = state.revisions[pod.revision]
        if state.is_sealed(revision) and report.release_id == revision.release_id:
            receipt = receipts[revision.name].get(report.hardware or "")
            directive = _directive(
                state, revision, report, receipt, certifies=pod.name in certifying
            )
            control = control_of(state, state.seals[revision.name])
            directives[pod.name] = control.direct(state, placed, pod, directive)
        elif not pod.speculative:  # It would leave the traffic, which is for placement to do.
            directives[pod.name] = _only_lowering(state, revision, report)
    return directives


def stamp(
    state: State, directives: dict[str, Directive]
) -> tuple[dict[str, Directive], ReleaseLedger]:
    """The ledger must be stored before they go out, since a pod may obey and then fall silent."""
    stamped, raised = dict(directives), dict[str, tuple[PodRung, ...]]()
    for pod in state.world.pods:
        rung = rung_of(pod, state.ledger)
        known = state.ledger.last_known(pod.revision, pod.name) or PodRung(pod=pod.name, rung=rung)
        if directive := directives.get(pod.name):
            if directive.rung is not known.directed:
                now = round(1000 * state.now.timestamp())
                known = known.replace(directed=directive.rung, stamp=now)
            rung = highest(rung, directive.rung)
            if rung is not Rung.UNLOADED:
                stamped[pod.name] = directive.replace(stamp=known.stamp)
        if rung is not Rung.UNLOADED:
            held = pod.report.rung if pod.report and pod.report.suspended_for else None
            known = known.replace(rung=rung, suspended_at=held)
            raised[pod.revision] = (*raised.get(pod.revision, ()), known)
    return stamped, state.ledger.replace(raised_pods=raised)


def _directive(
    state: State, revision: Revision, report: Report, receipt: Receipt | None, *, certifies: bool
) -> Directive:
    grant = _grant(state, revision, report)
    if receipt is None:  # It serves at K=0, and a yardstick is timed as it serves.
        is_timed = grant.timed and state.is_stable(revision) and not certifies
        grant = grant.replace(mode=Mode.OFF) if is_timed else Grant(trial=state.trial)
    return Directive(
        release_id=report.release_id,
        rung=_rung(state, revision, grant),
        seen=Seen(boot_id=report.boot_id, disable_count=report.disable_count),
        grant=grant,
        certify=str(state.attempt) if certifies else None,
        profile=receipt.profile if receipt else None,
        triggers=state.spec.triggers,
        latency_limits=latency_limits(state),
    )


def _only_lowering(state: State, revision: Revision, report: Report) -> Directive:
    """What it runs is not a seal that we hold. It goes on only if it is known to be proven."""
    is_proven = revision.promoted_by and report.release_id == revision.release_id
    earned = report.rung if is_proven else lowest(report.rung, Rung.TARGET_ONLY)
    allowed = (
        ceiling(state, it)[0] for it in (revision, revision.replace(release_id=report.release_id))
    )
    rung = highest(lowest(earned, *allowed), Rung.UNLOADED)
    return Directive(release_id=report.release_id, rung=rung)


def _rung(state: State, revision: Revision, grant: Grant) -> Rung:
    if revision.faults:
        return Rung.UNLOADED
    allowed, _ = ceiling(state, revision)
    # A rollback to DRAINING stops there, although it leaves the pod nothing to do.
    stays = grant.mode is not Mode.OFF or allowed is Rung.DRAINING
    earned = Rung.ENABLED if stays else Rung.TARGET_ONLY
    return highest(lowest(earned, allowed), Rung.UNLOADED)


def _grant(state: State, revision: Revision, report: Report) -> Grant:
    stage, canary = current_stage(state), state.spec.canary
    tested = stage is not None and revision.name == state.current.name
    timed = yardstick(state) is not None and (tested or state.is_stable(revision))
    grant = Grant(
        trial=state.trial,
        block_seconds=canary.gate.block_seconds,
        block_decode_times=canary.gate.block_decode_times,
        replay=_replayed(state) if tested or timed else None,
        timed=timed,
    )
    # Replay waits for ENABLED unless the mode is Off, and a yardstick must run as it serves.
    is_held_yardstick = grant.replay and not tested and ceiling(state, revision)[1]
    if not state.seals[revision.name].speculates or is_held_yardstick:
        return grant
    if revision.promoted_by:
        return grant.replace(mode=Mode.ON, holdback_percent=holdback_percent(state, revision))
    if stage is None or not tested:
        return grant
    awaited = awaited_concurrency(state)
    least = canary.gate.min_concurrency if stage is canary.stages[-1] else None
    if not (has_looks_left(state) or awaited):
        return Grant(trial=state.trial)
    return grant.replace(
        mode=Mode.BLOCKS if stage.exposure else Mode.SHADOW,
        allowance=sum(t.allowance for t in state.ledger.tallies if t.boot_id == report.boot_id),
        least_concurrency=max(awaited or 0, least or 0),
        expires_in=CANARY_GRANT_SECONDS,
    )


def _replayed(state: State) -> Replayed | None:
    replay = state.spec.canary.replay
    return Replayed(**dict(replay)) if replay else None
