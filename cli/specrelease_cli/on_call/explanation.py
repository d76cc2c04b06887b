"""Why a release is down, and what to do next."""

from specrelease_api.compatibility import Flaw
from specrelease_api.findings import StageOutcome, StageReport
from specrelease_api.holds import HoldType
from specrelease_api.ladder import Scope, Trigger
from specrelease_api.reasons import OperatorReason
from specrelease_api.runbook import RUNBOOK, UNKNOWN
from specrelease_api.status import Latch
from specrelease_api.wire import Json, Value
from specrelease_cli.on_call.disables import Disable
from specrelease_cli.on_call.snapshot import Snapshot

_OTHERS_SHOWN = 3
_AFTER_A_REJECTION = (
    "Fix those fields and apply it again. `specrelease validate --models FILE` checks a file first."
)
_AFTER_A_DRILL = "A drill injected this fault, so it needs no mending. If it had been real:"
_CHOSEN_BECAUSE = {
    "configured": "the policy names it",
    "best": "it scored best",
    "held": "no other was better by enough, or for long enough",
    "probe": "it was a probe",
    "crowded": "the pod was crowded",
    "memory": "memory was short",
    "unsupported": "the profile does not cover that shape",
    "no_profile": "there was no profile",
    "start": "no round had been offered drafts yet",
}


class Explanation(Value):
    faults: tuple[Flaw, ...] = ()
    """Why the bundle in `spec` is rejected."""
    disable: Disable | None = None
    meaning: str | None = None
    report: StageReport | None = None
    """The stage that the disable ended."""
    now: str
    advice: str | None = None
    command: str | None = None
    """What undoes it, once the advice has been followed."""
    others: tuple[Disable, ...] = ()


def explain(snapshot: Snapshot) -> Explanation:
    faults = snapshot.current.faults if snapshot.current else ()
    disables = sorted(snapshot.disables, key=lambda it: _weight(snapshot, it))
    if faults and not (disables and _holds(snapshot, disables[-1])):
        now = f"The bundle is rejected. {_traffic(snapshot)}"
        return Explanation(faults=faults, now=now, advice=_AFTER_A_REJECTION)
    if not disables:
        return Explanation(now=f"Nothing has been disabled. {_traffic(snapshot)}")
    *rest, last = disables
    entry, (now, command) = RUNBOOK.get(last.reason_code, UNKNOWN), _standing(snapshot, last)
    # Whoever stopped it as well would otherwise retry, and wonder why nothing comes back.
    stops = _stops(snapshot)
    held = f"{stops}, until `start`." if stops and stops not in now else ""
    return Explanation(
        faults=faults,
        disable=last,
        meaning=entry.meaning,
        report=_stage_ended_by(snapshot, last),
        now=" ".join(filter(None, (now, held, _traffic(snapshot)))),
        advice=f"{_AFTER_A_DRILL} {entry.advice}" if last.drill else entry.advice,
        command=command,
        others=tuple(sorted(rest[-_OTHERS_SHOWN:], key=lambda it: it.time, reverse=True)),
    )


def in_words(decision: Json) -> str:
    why, demand = decision.get("why"), decision.get("demand")
    shape = f" for a batch of {demand['batch']} at {demand['context']} tokens" if demand else ""
    because = _CHOSEN_BECAUSE.get(str(why), why)
    return f"{decision.get('id')} chose K={decision.get('depth')}{shape}, since {because}"


def _weight(snapshot: Snapshot, disable: Disable) -> tuple[object, ...]:
    """What holds the release now matters more than a later hiccup of one pod or request, and a
    fault more than the rollback by hand that followed it."""
    holds, trigger = _holds(snapshot, disable), disable.trigger
    gravity = (trigger is Trigger.CORRECTNESS, trigger is not Trigger.MANUAL) if holds else ()
    return holds, gravity, disable.scope is not Scope.REQUEST


def _holds(snapshot: Snapshot, disable: Disable) -> bool:
    in_use = snapshot.role_of(disable.revision) in ("stable", "candidate")
    return in_use and bool(_latch_of(snapshot, disable) or _other_hold(snapshot, disable))


def _latch_of(snapshot: Snapshot, disable: Disable) -> Latch | None:
    """Its own, or the lower one that took its place within the same attempt."""
    same = (it for it in snapshot.status.latches if it.release_id == disable.release_id)
    if (latch := next(same, None)) is None or disable.is_of(latch):
        return latch
    last = next(it for it in snapshot.disables if it.is_of(latch))
    is_fault = disable.trigger in (Trigger.CORRECTNESS, Trigger.GATE)
    return (
        latch
        if is_fault and (disable.scope, disable.attempt) == (Scope.RELEASE, last.attempt)
        else None
    )


def _other_hold(snapshot: Snapshot, disable: Disable) -> str | None:
    revision = snapshot.status.revision(disable.revision)
    is_wide = disable.scope is Scope.RELEASE
    descent = snapshot.status.ledger.descents.get(disable.revision) if is_wide else None
    if revision is None or descent is None or descent.failure_epoch != disable.failure_epoch:
        return None
    if disable.reason_code == OperatorReason.MAX_STATE:
        return f"spec.maxState is still {snapshot.spec.max_state}."
    if disable.reason_code == OperatorReason.STOPPED:
        return f"{_stops(snapshot)}."
    if (pause := revision.suspension) is None:
        return None
    return f"It is suspended, and comes back by itself at {pause.until:%H:%M:%S} UTC."


def _stops(snapshot: Snapshot) -> str:
    holds = (it for it in snapshot.status.held_by if not it.is_in_spec)
    return "; ".join(str(it) for it in holds if it.type is HoldType.STOP)


def _standing(snapshot: Snapshot, disable: Disable) -> tuple[str, str | None]:
    """Whether it still applies, and the command that lifts it."""
    if snapshot.release is None:
        return "The release is deleted.", None
    if latch := _latch_of(snapshot, disable):
        held, current = f"It is latched at {latch.rung}", snapshot.current
        if current is None or current.release_id != latch.release_id:
            return f"{held}. To lift that, put its bundle back in spec and retry.", None
        result = "restores it at once" if current.promoted_by else "starts from the first stage"
        retry = snapshot.command("retry", "--wait")
        return f"{held}, until another bundle or a retry, which {result}.", retry
    if disable.trigger is Trigger.READINESS:
        return "It held back only what was not ready.", None
    if disable.scope is Scope.POD:
        return "A pod comes back by itself, after a back-off.", None
    return _other_hold(snapshot, disable) or "It has since been lifted.", None


def _traffic(snapshot: Snapshot) -> str:
    status = snapshot.status
    if snapshot.is_serving is None:
        return ""
    if not snapshot.is_serving:
        return "No pod is serving."
    serving = [it for it in (status.stable, status.candidate) if it and it.ready_pods]
    each = (f"{it.ready_pods} of revision {it.revision} at {it.state}" for it in serving)
    return f"Ready pods: {', and '.join(each)}." if serving else "Clients are being served."


def _stage_ended_by(snapshot: Snapshot, disable: Disable) -> StageReport | None:
    """A stage that led to a promotion says nothing of what went wrong later."""
    trial = disable.attempt, disable.revision, Scope.RELEASE
    for kept in snapshot.status.reports:
        ended = kept.outcome in (
            StageOutcome.FAILED,
            StageOutcome.INCONCLUSIVE,
            StageOutcome.DISABLED,
        )
        if ended and (kept.attempt, kept.revision, disable.scope) == trial:
            return kept.stage
    return None
