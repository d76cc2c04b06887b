"""The state that a judgement starts from: status, or what outlasts it where it is lost."""

from datetime import datetime

from specrelease_api.ladder import Rung
from specrelease_api.ledger import PodRung, RevisionLedger
from specrelease_api.status import AttemptProgress, ReleaseStatus, Revision
from specrelease_operator.decide.judge.latches import restore_latch
from specrelease_operator.decide.state import State
from specrelease_operator.world import SealRecord, World


def recall(world: World, now: datetime) -> State:
    """It has a revision for every pod, and a latch while either status or its object does."""
    status = world.status if world.has_own_status else _from_records(world)
    for name in sorted({pod.revision for pod in world.pods}):
        if status.revision(name) is None:
            record = world.records.get(name) or SealRecord(standing=Revision(name=name))
            status = _with_revision(world, status, record)
    state = State(
        world=world,
        now=now,
        before=status,
        attempt=status.attempt or 0,
        failure_epoch=status.failure_epoch or 0,
        progress=status.progress or AttemptProgress(revision="", rules=""),
        revisions={revision.name: revision for revision in status.revisions},
        latches={latch.key: latch for latch in status.latches},
        commands=status.commands,
        ledger=status.ledger,
        seals=world.seals,
        receipts=world.receipts,
    )
    for latch in world.latches:
        state = restore_latch(state, latch)
    return state


def _from_records(world: World) -> ReleaseStatus:
    """Evidence and grants are left behind, since the pods have moved on from a backup's."""
    backup, records = world.status, world.records.values()
    known = {it.name: SealRecord.of(it, backup.ledger) for it in backup.revisions}
    known |= world.records
    # A backup's numbers and those of surviving objects may have been counted apart.
    line = [it.standing for it in known.values() if it.standing.succession]
    line.sort(key=lambda it: (it.took_over_at.timestamp() if it.took_over_at else 0, it.succession))
    for place, it in enumerate(line, 1):
        known[it.name] = known[it.name].replace(standing=it.replace(succession=place))
    latest = max(records, key=lambda record: record.attempt, default=None)
    last_in_spec = latest.standing.name if latest else backup.progress and backup.progress.revision
    status = ReleaseStatus(
        attempt=max([backup.attempt or 0, *(it.attempt for it in records)]),
        failure_epoch=max([backup.failure_epoch or 0, *(it.failure_epoch for it in records)]),
        progress=AttemptProgress(revision=last_in_spec, rules="") if last_in_spec else None,
        latches=backup.latches,
    )
    for record in known.values():
        status = _with_revision(world, status, record)
    return status


def _with_revision(world: World, status: ReleaseStatus, record: SealRecord) -> ReleaseStatus:
    """Until it says otherwise, a pod that was there before us may be speculating."""
    name, ledger = record.standing.name, status.ledger
    pods = (PodRung(pod=pod.name, rung=Rung.ENABLED) for pod in world.pods_of(name) if pod.running)
    ledger = ledger.replace(
        revisions=ledger.revisions | {name: RevisionLedger(descent=record.descent)},
        raised_pods=ledger.raised_pods | {name: tuple(pods)},
    )
    return status.replace(revisions=(*status.revisions, record.standing), ledger=ledger)
