"""How the revision in `spec` comes by its seal."""

from dataclasses import replace

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.compatibility import Facts, check, check_credentials
from specrelease_operator.decide.judge.latches import extend_latches
from specrelease_operator.decide.judge.revisions import start_attempt
from specrelease_operator.decide.state import State

_SEAL_RETRY_SECONDS = 30
_SEAL_START_SECONDS = 30


def seal(state: State) -> State:
    """Accept a stored seal or the sealing Job's answer, or wait for one."""
    current, job = state.current, state.world.seal_job
    record = state.world.records.get(current.name)
    is_as_recorded = record is None or record.standing.release_id == current.release_id
    if current.faults or (state.is_sealed(current) and is_as_recorded):
        return state
    if is_discarding(state):
        return _without_seal(state)
    if stored := state.seals.get(current.name) or _seal_under_another_template(state):
        return _accept(state, stored)
    if current.release_id is None and (faults := check_credentials(state.spec.bundle)):
        return state.with_revision(current, faults=faults)
    if job is None or job.result is None:
        return _note_trouble(replace(state, awaits_seal_job=True))
    if job.result.faults:
        return state.with_revision(current, faults=job.result.faults)
    if job.result.bundle is not None:
        return _accept(state, job.result.bundle)
    # Dropping the Job makes the next plan ask for a fresh one.
    waited = state.seconds_since(job.finished_at or state.now)
    return _note_trouble(replace(state, awaits_seal_job=waited < _SEAL_RETRY_SECONDS))


def discard_seal(state: State) -> State:
    """Its pods could not start, perhaps for a fault in the seal. They go before it is made anew."""
    state = state.with_revision(state.current, release_id=None, state=None)
    return _without_seal(
        state.with_ledger_of(state.current, descent=None).with_ledger(reseals=True)
    )


def is_discarding(state: State) -> bool:
    """Whether the seal and pods of the revision in `spec` must go, for it to be sealed again."""
    world, name = state.world, state.world.revision
    is_left = name in world.seals or name in world.deployments or world.pods_of(name)
    return bool(state.ledger.reseals and state.current.release_id is None and is_left)


def _without_seal(state: State) -> State:
    others = {name: it for name, it in state.seals.items() if name != state.world.revision}
    return replace(state, seals=others)


def _seal_under_another_template(state: State) -> Bundle | None:
    """An edit of the template alone must not move a tag or take up a new image."""
    current = state.current
    if state.ledger.reseals or not state.world.can_store_seals:
        return None
    return next(
        (
            state.seals[it.name]
            for it in (*state.line, *reversed([*state.revisions.values()]))
            if it.bundle == current.bundle and state.is_sealed(it) and not it.faults
            if current.release_id in (None, it.release_id)
        ),
        None,
    )


def _accept(state: State, sealed: Bundle) -> State:
    current, identity = state.current, release_id(sealed)
    reachable = tuple(r.release_id for r in state.line if r.release_id and r.release_id != identity)
    if faults := check(sealed, Facts(promoted_release_ids=reachable)):
        return state.with_revision(current, faults=faults)
    if current.release_id not in (None, identity):
        # Its seal was lost and a tag has moved since, so what was proven was something else.
        state = state.with_revision(current, promoted_by=None, succession=None, holdback=None)
        state = start_attempt(state.with_ledger_of(current, descent=None, wealth=(), counted=()))
    state = replace(state, seals={**state.seals, current.name: sealed})
    if current.release_id == identity:
        return state
    parent = sealed.parent_release_id or next(iter(reachable), None)
    state = state.with_revision(current, release_id=identity, parent_release_id=parent)
    state = state.with_notice("Sealed", f"Revision {current.name} is sealed as {identity}")
    return _inherit_promotion(extend_latches(state, state.current))


def _inherit_promotion(state: State) -> State:
    """The same release, spelt another way, has nothing new to prove."""
    current = state.current
    twins = (it for it in state.line if it.promoted_by and it.release_id == current.release_id)
    if twin := next((it for it in twins if it.template == current.template), None):
        return state.with_revision(
            current, promoted_by=twin.promoted_by, succession=twin.succession
        )
    return state


def _note_trouble(state: State) -> State:
    """The trouble is remembered across the retries, so that status does not flicker."""
    job, progress = state.world.seal_job, state.progress
    trouble = job and (job.result.unavailable if job.result else job.problem)
    slow = (
        job and job.waiting_since and state.seconds_since(job.waiting_since) > _SEAL_START_SECONDS
    )
    if slow and not trouble:
        name = f"{state.world.name}-seal-{state.world.revision}"
        trouble = f"its pod has not started; `kubectl describe job,pod` on {name} says why"
    if not trouble:
        has_started = job and not job.waiting_since
        if has_started and (progress.sealing_trouble or "").startswith("FailedCreate"):
            return state.with_progress(sealing_trouble=None, sealing_trouble_since=None)
        return state
    since = progress.sealing_trouble_since or state.now
    return state.with_progress(sealing_trouble=trouble, sealing_trouble_since=since)
