"""`history`: the revisions that are kept, and one timeline of what happened to them."""

from collections.abc import Iterator
from datetime import datetime

from rich.console import Group

from specrelease_api.bundle import Bundle, abbreviate
from specrelease_api.ladder import Rung
from specrelease_api.names import GROUP, SEALED_AT
from specrelease_api.revisions import latch_on
from specrelease_api.status import Revision
from specrelease_api.wire import Value
from specrelease_cli.on_call.overview import describe
from specrelease_cli.on_call.snapshot import Snapshot, read_snapshot
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents, print_view, table, toned
from specrelease_cli.place import Place
from specrelease_cli.text import moment
from specrelease_operator.cluster import Kind, annotation

KINDS = (Kind.ControllerRevision, Kind.DisableEvent)


class RevisionLine(Value):
    revision: str
    release_id: str | None
    role: str
    state: Rung | None
    promoted_by: str | None
    latched_for: str | None
    bundle: str | None


class HistoryLine(Value):
    time: datetime
    revision: str
    event: str
    message: str


class History(Value):
    revisions: tuple[RevisionLine, ...]
    timeline: tuple[HistoryLine, ...]


def show(place: Place, name: str, form: Format | None) -> None:
    history = history_of(read_snapshot(place, name, *KINDS))
    if form:
        print_documents(form, history.to_json())
        return
    revisions = (
        (
            it.revision,
            it.release_id and abbreviate(it.release_id),
            it.role,
            it.state,
            it.latched_for,
            it.bundle,
        )
        for it in history.revisions
    )
    entries = (
        (moment(it.time), it.revision, toned(it.event), it.message) for it in history.timeline
    )
    print_view(
        Group(
            table(("Revision", "Release ID", "Role", "Rung", "Latched for", "Bundle"), revisions),
            table(("Time", "Revision", "Event", "Message"), entries),
        )
    )


def history_of(snapshot: Snapshot) -> History:
    entries = (
        HistoryLine(time=time, revision=revision, event=event, message=message)
        for time, revision, event, message in _happenings(snapshot)
    )
    return History(
        revisions=tuple(_line(snapshot, it) for it in snapshot.status.revisions),
        timeline=tuple(sorted(entries, key=lambda entry: entry.time)),
    )


def _line(snapshot: Snapshot, revision: Revision) -> RevisionLine:
    latch = latch_on(revision, snapshot.status.latches)
    return RevisionLine(
        revision=revision.name,
        release_id=revision.release_id,
        role=snapshot.role_of(revision.name),
        state=revision.state,
        promoted_by=revision.promoted_by,
        latched_for=latch.cause.reason_code if latch else None,
        bundle=_described(snapshot, revision.name),
    )


def _described(snapshot: Snapshot, revision: str) -> str | None:
    if seal := snapshot.seals.get(revision):
        return describe(Bundle.model_validate(seal["data"]["sealed"], extra="ignore"))
    is_current = snapshot.current is not None and snapshot.current.name == revision
    return describe(snapshot.spec.bundle) if is_current else None


def _happenings(snapshot: Snapshot) -> Iterator[tuple[datetime, str, str, str]]:
    """Those of one moment come in the order of cause and effect."""
    status = snapshot.status
    for name, seal in snapshot.seals.items():
        made = datetime.fromisoformat(
            annotation(seal, SEALED_AT) or seal["metadata"]["creationTimestamp"]
        )
        yield made, name, "Sealed", _described(snapshot, name) or ""
    for command in status.commands:
        asked = f"{command.annotation.removeprefix(f'{GROUP}/')}={command.value}"
        event = "Command" if command.accepted else "Refused"
        yield command.time, command.revision, event, f"{asked}: {command.message}"
    for kept in status.reports:
        stage = f"stage {kept.stage.name} of attempt {kept.attempt}"
        yield kept.stage.started_at, kept.revision, "Started", stage
        event = "Stopped" if kept.outcome == "Disabled" else kept.outcome
        yield kept.ended_at, kept.revision, event, f"{stage}: {kept.stage.message}"
    if status.progress and (running := snapshot.running_stage):
        stage = f"stage {running.name} of attempt {status.attempt}"
        yield running.started_at, status.progress.revision, "Started", stage
    for revision in status.revisions:
        if revision.took_over_at:
            yield revision.took_over_at, revision.name, "TookOver", "it became the stable revision"
    for it in snapshot.disables:
        yield (
            it.time,
            it.revision,
            "Disabled",
            f"{it.reach}, {it.path}: {it.reason_code}: {it.message}",
        )
