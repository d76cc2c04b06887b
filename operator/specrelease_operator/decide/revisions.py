"""The life of a revision: entered in `spec`, sealed, retained and forgotten."""

from specrelease_api.bundle import Bundle, abbreviate, digest_of, release_id
from specrelease_api.compatibility import Facts, check
from specrelease_api.status import Progress, Revision
from specrelease_operator.decide.latches import BY_HAND, set_latch
from specrelease_operator.decide.plan import Notice, Obstacle, Plan

_SEAL_RETRY_SECONDS = 30
_SEAL_START_SECONDS = 30
# Latches outlive their revisions, but status must stay far below what the API server stores.
_MOST_LOOSE_LATCHES = 100


def follow_spec(plan: Plan) -> None:
    """A new bundle, or new rules for one that is not promoted, starts a new attempt."""
    name = plan.world.revision
    revision = plan.revisions.setdefault(name, Revision(name=name))
    if plan.progress.revision != name:
        start_attempt(plan)
        if revision.promoted_by and not plan.is_withdrawn(revision):
            plan.hand_over(revision)
    elif plan.on_trial and plan.progress.rules != _rules(plan):
        start_attempt(plan)


def start_attempt(plan: Plan) -> None:
    plan.attempt += 1
    plan.progress = Progress(revision=plan.world.revision, rules=_rules(plan))


def seal(plan: Plan) -> None:
    """Take the sealing Job's answer for the revision in `spec`, or ask for one."""
    current, job = plan.current, plan.world.seal_job
    if current.faults or current in plan.sealed_revisions:
        return
    if current.name in plan.seals:
        _accept(plan, plan.seals[current.name])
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
    if plan.current not in plan.sealed_revisions and not plan.current.faults:
        _report_sealing_trouble(plan)


def forget_old_revisions(plan: Plan) -> None:
    limit = plan.spec.rollout.history_limit
    held = [r for r in plan.revisions.values() if plan.latch_of(r) or r.rollback_once_sealed]
    history = plan.line[: limit + 1] + held[-limit:]
    kept = {plan.world.revision, *(revision.name for revision in history)}
    kept |= {pod.revision for pod in plan.world.pods}
    kept |= {name for name, replicas in plan.replicas.items() if replicas}
    kept |= {r.name for r in plan.revisions.values() if r.descent and not r.descent.finished}
    plan.revisions = {name: r for name, r in plan.revisions.items() if name in kept}
    retained = {revision.release_id for revision in plan.revisions.values()}
    loose = sorted(
        (it for it in plan.latches.values() if it.release_id not in retained),
        key=lambda latch: latch.time,
    )
    for latch in loose[:-_MOST_LOOSE_LATCHES]:
        del plan.latches[latch.release_id]
    plan.seals = {name: bundle for name, bundle in plan.seals.items() if name in kept}
    plan.replicas = {name: count for name, count in plan.replicas.items() if name in kept}


def _rules(plan: Plan) -> str:
    canary = plan.spec.canary.to_json()
    judged_by = ("stages", "gate", "prometheus", "replay")
    return abbreviate(digest_of([canary[part] for part in judged_by if part in canary]))


def _accept(plan: Plan, sealed: Bundle) -> None:
    current, identity = plan.current, release_id(sealed)
    reachable = tuple(r.release_id for r in plan.line if r.release_id and r.release_id != identity)
    if faults := check(sealed, Facts(promoted_release_ids=reachable)):
        plan.amend(current, faults=faults)
        return
    # The same release, spelt another way, has nothing new to prove.
    twin = next((r for r in plan.line if r.release_id == identity and r.promoted_by), None)
    if current.release_id not in (None, identity):
        # Its seal was lost and a tag has moved since, so what was proven was something else.
        plan.amend(current, promoted_by=None, succession=None, descent=None)
        start_attempt(plan)
    plan.seals[current.name] = sealed
    plan.amend(
        current,
        release_id=identity,
        parent_release_id=sealed.parent_release_id or next(iter(reachable), None),
    )
    if twin is not None:
        plan.amend(current, promoted_by=twin.promoted_by)
        plan.hand_over(current)
    plan.notices.append(Notice("Sealed", f"Revision {current.name} is sealed as {identity}"))

    for latch in [latch for latch in plan.latches.values() if latch.revision == current.name]:
        set_latch(plan, plan.current, latch.rung, latch.cause)
    if current.rollback_once_sealed is not None:
        set_latch(plan, plan.current, current.rollback_once_sealed, BY_HAND)
        plan.amend(current, rollback_once_sealed=None)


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
