"""A pod that has freed its proposer for good is replaced, once its revision may speculate again."""

from specrelease_api.ladder import Rung
from specrelease_api.status import Revision
from specrelease_operator.decide.rungs import ceiling
from specrelease_operator.decide.state import State
from specrelease_operator.world import Pod


def reload_proposers(state: State) -> State:
    for revision in state.sealed_revisions:
        is_needed = any(_is_spent(pod, revision) for pod in state.world.pods_of(revision.name))
        if is_needed and not revision.faults and ceiling(state, revision)[0] is Rung.ENABLED:
            message = f"The pods of revision {revision.name} are replaced, to load its proposer"
            state = state.with_revision(revision, restarted_at=state.now)
            state = state.with_notice("Reloading", message)
    return state


def _is_spent(pod: Pod, revision: Revision) -> bool:
    """One that is older than the last restart is being replaced already."""
    report, restarted_at = pod.report, revision.restarted_at
    if pod.stopping or not (report and report.proposer_is_gone):
        return False
    is_latest = restarted_at is None or pod.restart_mark == restarted_at.isoformat()
    return is_latest and report.release_id == revision.release_id
