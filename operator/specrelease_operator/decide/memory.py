"""What is remembered of a release whose status is lost, or is another object's."""

from specrelease_api.ladder import Rung, Trigger
from specrelease_api.status import Latch, PodRung, Progress, ReleaseStatus, Revision
from specrelease_operator.decide.latches import BY_HAND, store_latch
from specrelease_operator.decide.plan import Plan
from specrelease_operator.world import Record, World


def recall(world: World) -> ReleaseStatus:
    """The release's status, with a revision for every pod that carries its label."""
    status = world.status if world.has_own_status else _from_records(world)
    known = {revision.name for revision in status.revisions}
    strays = tuple(
        _with_unknown_pods(world, record.standing if record else Revision(name=name))
        for name in sorted({pod.revision for pod in world.pods} - known)
        for record in [world.records.get(name)]
    )
    return status.replace(revisions=status.revisions + strays) if strays else status


def take_stored_latches(plan: Plan) -> None:
    """A latch holds while either status or its own object has it."""
    for revision in list(plan.revisions.values()):
        if rung := revision.rollback_once_sealed:
            _keep(plan, Latch(revision=revision.name, rung=rung, cause=BY_HAND, time=plan.now))
            plan.amend(revision, rollback_once_sealed=None)
    for latch in plan.world.latches:
        # An operator may have stopped between the object and status.
        held = plan.revisions.get(latch.revision)
        is_unfinished = held and held.release_id and not held.descent
        if _keep(plan, latch) and latch.release_id and (plan.world.has_own_status or is_unfinished):
            plan.untold_latches.append(latch)


def write_records(plan: Plan) -> None:
    """A revision's templates follow `spec` for only as long as it is there."""
    spec = plan.spec
    for revision in plan.sealed_revisions:
        record = plan.world.records.get(revision.name)
        is_in_spec = revision.name == plan.world.revision
        if record is None or is_in_spec:
            record = Record(
                standing=revision,
                template=spec.template,
                drafter_template=spec.drafter.template if spec.drafter else None,
                attempt=plan.attempt if is_in_spec else 0,
                failure_epoch=plan.failure_epoch,
            )
        plan.records[revision.name] = record.replace(standing=_standing(revision))


def _keep(plan: Plan, latch: Latch) -> bool:
    """Whether it holds anything lower than was known."""
    held = plan.latches.get(latch.key)
    if latch != held:
        store_latch(plan, latch)
    if held is not None and not latch.rung.is_below(held.rung):
        return False
    if latch.cause.trigger is not Trigger.MANUAL:
        for revision in [it for it in plan.revisions.values() if latch.holds(it)]:
            plan.amend(revision, promoted_by=None)
    return True


def _from_records(world: World) -> ReleaseStatus:
    """Evidence and grants are left behind, since the pods have moved on from a backup's."""
    backup, records = world.status, world.records.values()
    standings = {it.name: _standing(it) for it in backup.revisions}
    standings |= {it.standing.name: it.standing for it in records}
    # A backup's numbers and those of surviving objects may have been counted apart.
    line = [it for it in standings.values() if it.succession]
    line.sort(key=lambda it: (it.took_over_at.timestamp() if it.took_over_at else 0, it.succession))
    standings |= {it.name: it.replace(succession=place) for place, it in enumerate(line, 1)}
    latest = max(records, key=lambda record: record.attempt, default=None)
    last_in_spec = latest.standing.name if latest else backup.progress and backup.progress.revision
    return ReleaseStatus(
        attempt=max([backup.attempt or 0, *(it.attempt for it in records)]),
        failure_epoch=max([backup.failure_epoch or 0, *(it.failure_epoch for it in records)]),
        progress=Progress(revision=last_in_spec, rules="") if last_in_spec else None,
        revisions=tuple(_with_unknown_pods(world, it) for it in standings.values()),
        latches=backup.latches,
    )


def _standing(revision: Revision) -> Revision:
    descent = revision.descent
    return Revision(
        name=revision.name,
        bundle=revision.bundle,
        template=revision.template,
        release_id=revision.release_id,
        parent_release_id=revision.parent_release_id,
        faults=revision.faults,
        promoted_by=revision.promoted_by,
        succession=revision.succession,
        took_over_at=revision.took_over_at,
        rollback_once_sealed=revision.rollback_once_sealed,
        descent=descent if descent and descent.finished else None,
    )


def _with_unknown_pods(world: World, revision: Revision) -> Revision:
    """Until it says otherwise, a pod that was there before us may be speculating."""
    pods = (pod for pod in world.pods_of(revision.name) if pod.running)
    raised = tuple(PodRung(pod=pod.name, rung=Rung.ENABLED) for pod in pods)
    return revision.replace(raised_pods=raised)
