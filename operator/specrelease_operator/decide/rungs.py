"""How high a revision may be on the ladder, and how high its pods may in fact be.

Each change of a pod's rung has a stamp that the pod echoes. Until it has, even across a crash of
the operator, the pod counts as at the highest rung that it may yet obey.
"""

from datetime import timedelta

from specrelease_api.ladder import LADDER, Cause, Rung, highest
from specrelease_api.ledger import ReleaseLedger
from specrelease_api.reasons import OperatorReason
from specrelease_api.receipts import lowest_in_place
from specrelease_api.status import Revision, Suspension
from specrelease_operator.decide.state import State
from specrelease_operator.world import Pod


def ceiling(state: State, revision: Revision) -> tuple[Rung, Cause | None]:
    """The highest rung that the revision may be at, and what holds it there."""
    holds: list[tuple[Rung, Cause | None]] = []
    if latch := state.latch_of(revision):
        rung = latch.rung if state.stable else highest(latch.rung, Rung.UNLOADED)
        holds.append((rung, latch.cause))
    if stop := state.stop:
        reason = OperatorReason.MAX_STATE if stop.is_in_spec else OperatorReason.STOPPED
        holds.append((stop.rung, reason.cause(str(stop))))
    if suspension := suspension_of(state, revision):
        holds.append((suspension.rung, suspension.cause))
    return max(holds, key=lambda hold: LADDER.index(hold[0]), default=(Rung.ENABLED, None))


def suspension_of(state: State, revision: Revision) -> Suspension | None:
    """The one in force. It outlasts its time until the pods have confirmed its rung."""
    if (suspension := revision.suspension) is None:
        return None
    # A descent that is ordered long after it has lifted has another cause.
    latest = suspension.until + timedelta(seconds=state.spec.rollout.rung_deadline_seconds)
    descent = state.descent_of(revision)
    is_ours = descent and descent.goal is suspension.rung and descent.stepped_at <= latest
    unconfirmed = descent and is_ours and not descent.finished
    return suspension if state.now < suspension.until or unconfirmed else None


def rung_of(pod: Pod, ledger: ReleaseLedger) -> Rung:
    """The most that it may be doing, or be about to do. A pod boots at UNLOADED."""
    report, known = pod.report, ledger.last_known(pod.revision, pod.name)
    if report is None:
        return known.rung if known and pod.running else Rung.UNLOADED
    if known is None:
        return report.rung
    # A report may have crossed a directive that raises the pod.
    has_answered = report.stamp == known.stamp
    return highest(report.rung, (known.directed if has_answered else None) or known.rung)


def late_pods(state: State, revision: Revision) -> list[Pod]:
    """Those that have not confirmed its descent in time."""
    if (descent := state.descent_of(revision)) is None or descent.finished:
        return []
    sealed = state.seals.get(revision.name)
    floor = lowest_in_place(sealed, state.receipts) if sealed else Rung.UNLOADED
    waited, goal = state.seconds_since(descent.stepped_at), highest(descent.goal, floor)
    return [
        pod
        for pod in state.world.pods_of(revision.name)
        if goal.is_below(rung_of(pod, state.ledger))
        if min(waited, pod.dialled_seconds) > state.spec.rollout.rung_deadline_seconds
        if not pod.speculative  # Its Deployment takes it, as soon as another pod can serve.
    ]
