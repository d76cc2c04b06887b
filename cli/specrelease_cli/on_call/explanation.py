"""Why a release is down, and what to do next."""

from specrelease_api.compatibility import Fault
from specrelease_api.ladder import Rung, Scope, Trigger
from specrelease_api.reasons import OperatorReason
from specrelease_api.runbook import RUNBOOK, UNKNOWN
from specrelease_api.status import StageReport
from specrelease_api.wire import Json, Value
from specrelease_cli.on_call.disables import Disable, disables_of
from specrelease_cli.on_call.snapshot import Snapshot

_OTHERS_SHOWN = 3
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
    faults: tuple[Fault, ...] = ()
    """Why the bundle in `spec` is rejected."""
    disable: Disable | None = None
    meaning: str | None = None
    report: StageReport | None = None
    """The last stage of the attempt that was disabled."""
    now: str
    advice: str | None = None
    command: str | None = None
    """What undoes it, once the advice has been followed."""
    others: tuple[Disable, ...] = ()


def explain(snapshot: Snapshot) -> Explanation:
    if snapshot.current and (faults := snapshot.current.faults):
        return Explanation(
            faults=faults,
            now=f"The bundle is rejected. {_traffic(snapshot)}",
            advice="Fix those fields and apply it again. `specrelease validate --models FILE` "
            "checks a file first.",
        )
    if not (disables := disables_of(snapshot)):
        return Explanation(now=f"Nothing has been disabled. {_traffic(snapshot)}")
    # What holds the release now matters more than a later hiccup of one pod or request.
    *rest, last = sorted(
        disables, key=lambda it: (_holds(snapshot, it), it.scope is not Scope.REQUEST)
    )
    entry, (now, command) = RUNBOOK.get(last.reason_code, UNKNOWN), _standing(snapshot, last)
    return Explanation(
        disable=last,
        meaning=entry.meaning,
        report=_last_stage(snapshot, last),
        now=f"{now} {_traffic(snapshot)}".strip(),
        advice=entry.advice,
        command=command,
        others=tuple(sorted(rest[-_OTHERS_SHOWN:], key=lambda it: it.time, reverse=True)),
    )


def in_words(decision: Json) -> str:
    why, demand = decision.get("why"), decision.get("demand")
    shape = f" for a batch of {demand['batch']} at {demand['context']} tokens" if demand else ""
    because = _CHOSEN_BECAUSE.get(str(why), why)
    return f"{decision.get('id')} chose K={decision.get('depth')}{shape}, since {because}"


def _holds(snapshot: Snapshot, disable: Disable) -> bool:
    in_use = snapshot.role_of(disable.revision) in ("stable", "candidate")
    return in_use and any(map(disable.is_of, snapshot.status.latches))


def _standing(snapshot: Snapshot, disable: Disable) -> tuple[str, str | None]:
    """Whether it still applies, and the command that lifts it."""
    status, current = snapshot.status, snapshot.current
    if snapshot.release is None:
        return "The release is deleted.", None
    if latch := next(filter(disable.is_of, status.latches), None):
        held = f"It is latched at {latch.rung}"
        if current is None or current.release_id != latch.release_id:
            return f"{held}. To lift that, put its bundle back in spec and retry.", None
        result = "restores it at once" if current.promoted_by else "starts from the first stage"
        return f"{held}, until another bundle or a retry, which {result}.", snapshot.command(
            "retry", "--wait"
        )
    if (
        disable.reason_code == OperatorReason.MAX_STATE
        and snapshot.spec.max_state is not Rung.ENABLED
    ):
        return f"spec.maxState is still {snapshot.spec.max_state}.", None
    if disable.trigger is Trigger.READINESS:
        return "Nothing is latched.", None
    if disable.scope is Scope.POD:
        return "A pod comes back by itself, after a back-off.", None
    revision = status.revision(disable.revision)
    if revision and revision.descent and (pause := revision.suspension):
        return f"It is suspended, and comes back by itself at {pause.until:%H:%M:%S} UTC.", None
    return "It has since been lifted.", None


def _traffic(snapshot: Snapshot) -> str:
    status = snapshot.status
    if snapshot.release is None:
        return ""
    if not status.holds("Ready"):
        return "No pod is serving."
    serving = [it for it in (status.stable, status.candidate) if it and it.ready_pods]
    each = (f"{it.ready_pods} of revision {it.revision} at {it.state}" for it in serving)
    return f"Ready pods: {', and '.join(each)}." if serving else "Clients are being served."


def _last_stage(snapshot: Snapshot, disable: Disable) -> StageReport | None:
    trial = disable.attempt, disable.revision
    kept = [it for it in snapshot.status.reports if (it.attempt, it.revision) == trial]
    return kept[-1].stage if kept and disable.scope is Scope.RELEASE else None
