"""How the revision in `spec` comes by its seal."""

from specrelease_api.bundle import Bundle, release_id
from specrelease_api.compatibility import Facts, check, check_credentials
from specrelease_operator.decide.latches import extend_latches
from specrelease_operator.decide.plan import Notice, Obstacle, Plan
from specrelease_operator.decide.revisions import start_attempt

_SEAL_RETRY_SECONDS = 30
_SEAL_START_SECONDS = 30


def seal(plan: Plan) -> None:
    """Take a stored seal or the sealing Job's answer, or ask for one."""
    current, job = plan.current, plan.world.seal_job
    record = plan.world.records.get(current.name)
    is_as_recorded = record is None or record.standing.release_id == current.release_id
    if current.faults or (plan.is_sealed(current) and is_as_recorded) or _is_discarding(plan):
        return
    if stored := plan.seals.get(current.name) or _seal_under_another_template(plan):
        _accept(plan, stored)
    elif current.release_id is None and (faults := check_credentials(plan.spec.bundle)):
        plan.amend(current, faults=faults)
    elif job is None or job.result is None:
        plan.wants_seal_job = True
    elif job.result.faults:
        plan.amend(current, faults=job.result.faults)
    elif job.result.bundle is not None:
        _accept(plan, job.result.bundle)
    else:
        # Dropping the Job makes the next plan ask for a fresh one.
        waited = plan.seconds_since(job.finished_at or plan.now)
        plan.wants_seal_job = waited < _SEAL_RETRY_SECONDS
    if not plan.is_sealed(plan.current) and not plan.current.faults:
        _report_sealing_trouble(plan)


def discard_seal(plan: Plan) -> None:
    """Its pods could not start, perhaps for a fault in the seal. They go before it is made anew."""
    plan.amend(plan.current, release_id=None, state=None, descent=None)
    plan.progress = plan.progress.replace(reseals=True)
    _is_discarding(plan)


def _is_discarding(plan: Plan) -> bool:
    world, name = plan.world, plan.world.revision
    is_left = name in plan.seals or name in world.deployments or world.pods_of(name)
    if not (plan.progress.reseals and plan.current.release_id is None and is_left):
        return False
    plan.seals.pop(name, None)
    plan.discarded = name
    return True


def _seal_under_another_template(plan: Plan) -> Bundle | None:
    """An edit of the template alone must not move a tag or take up a new image."""
    current = plan.current
    if plan.progress.reseals or not plan.world.can_store_seals:
        return None
    return next(
        (
            plan.seals[it.name]
            for it in (*plan.line, *reversed(plan.revisions.values()))
            if it.bundle == current.bundle and plan.is_sealed(it) and not it.faults
            if current.release_id in (None, it.release_id)
        ),
        None,
    )


def _accept(plan: Plan, sealed: Bundle) -> None:
    current, identity = plan.current, release_id(sealed)
    reachable = tuple(r.release_id for r in plan.line if r.release_id and r.release_id != identity)
    if faults := check(sealed, Facts(promoted_release_ids=reachable)):
        plan.amend(current, faults=faults)
        return
    if current.release_id not in (None, identity):
        # Its seal was lost and a tag has moved since, so what was proven was something else.
        plan.amend(current, promoted_by=None, succession=None, descent=None, holdback=None)
        start_attempt(plan)
    plan.seals[current.name] = sealed
    plan.only_scaled.discard(current.name)
    if current.release_id == identity:
        return
    parent = sealed.parent_release_id or next(iter(reachable), None)
    plan.amend(current, release_id=identity, parent_release_id=parent)
    plan.notices.append(Notice("Sealed", f"Revision {current.name} is sealed as {identity}"))
    extend_latches(plan, plan.current)
    _inherit_promotion(plan)


def _inherit_promotion(plan: Plan) -> None:
    """The same release, spelt another way, has nothing new to prove."""
    current = plan.current
    twins = (it for it in plan.line if it.promoted_by and it.release_id == current.release_id)
    if twin := next((it for it in twins if it.template == current.template), None):
        plan.amend(current, promoted_by=twin.promoted_by, succession=twin.succession)


def _report_sealing_trouble(plan: Plan) -> None:
    """The trouble is remembered across the retries, so that status does not flicker."""
    job, progress = plan.world.seal_job, plan.progress
    trouble = job and (job.result.unavailable if job.result else job.problem)
    slow = job and job.waiting_since and plan.seconds_since(job.waiting_since) > _SEAL_START_SECONDS
    if slow and not trouble:
        name = f"{plan.world.name}-seal-{plan.world.revision}"
        trouble = f"its pod has not started; `kubectl describe job,pod` on {name} says why"
    if trouble:
        since = progress.sealing_trouble_since or plan.now
        plan.progress = progress.replace(sealing_trouble=trouble, sealing_trouble_since=since)
    if (since_first := plan.progress.sealing_trouble_since) is not None:
        overdue = plan.seconds_since(since_first) > plan.spec.rollout.progress_deadline_seconds
        message = f"sealing is held up, and keeps trying: {plan.progress.sealing_trouble}"
        plan.obstacles.append(Obstacle("SealingFailed", message, stalls=overdue))
