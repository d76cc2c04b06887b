"""`history`: the revisions that are kept, and the log of what happened to them."""

import re
from collections.abc import Iterator
from datetime import datetime

from rich.console import Group

from specrelease_api.bundle import abbreviate
from specrelease_api.ladder import Rung, Scope, Trigger
from specrelease_api.log_entry import SERVING, LogEntrySpec, Serving
from specrelease_api.names import SEALED_AT
from specrelease_api.revisions import latch_on
from specrelease_api.status import Revision
from specrelease_api.wire import Value
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.disables import Disable
from specrelease_cli.on_call.snapshot import Snapshot, read_snapshot
from specrelease_cli.options import Format
from specrelease_cli.output import fields, print_documents, print_view, table, toned
from specrelease_cli.place import Place
from specrelease_cli.text import moment
from specrelease_operator.cluster import Kind, annotation

KINDS = (Kind.ControllerRevision, Kind.DisableEvent, Kind.LogEntry)
_CHANGES = ("Applied", "Command", "Held", "Lifted", "Disabled")


class RevisionLine(Value):
    revision: str
    release_id: str | None
    role: str
    state: Rung | None
    promoted_by: str | None
    latched_for: str | None
    bundle: str | None


class Served(Serving):
    """With the entry by which it came into `spec`, if that is still kept."""

    applied: LogEntrySpec | None = None


class Moment(Value):
    time: datetime
    serving: tuple[Served, ...]
    since: datetime
    last_change: LogEntrySpec | None
    """The last thing that a person or a trigger had done by `since`."""


class History(Value):
    revisions: tuple[RevisionLine, ...]
    timeline: tuple[LogEntrySpec, ...]
    at: Moment | None = None


def show(place: Place, name: str, form: Format | None, at: datetime | None) -> None:
    history = history_of(read_snapshot(place, name, *KINDS), at)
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
        (moment(it.time), it.revision, toned(it.event), it.by, said(it)) for it in history.timeline
    )
    print_view(
        Group(
            fields(facts_at(history.at) if history.at else ()),
            table(("Revision", "Release ID", "Role", "State", "Latched for", "Bundle"), revisions),
            table(("Time", "Revision", "Event", "By", "Message"), entries),
        )
    )


def history_of(snapshot: Snapshot, at: datetime | None = None) -> History:
    log = snapshot.log
    entries = sorted(log, key=lambda it: (it.time, it.sequence))
    entries += [*_older_seals(snapshot, log), *map(_disabled, snapshot.disables)]
    timeline = tuple(sorted(entries, key=lambda it: (it.time, it.event == SERVING)))
    return History(
        revisions=tuple(_line(snapshot, it) for it in snapshot.status.revisions),
        timeline=timeline,
        at=at and _moment(snapshot, timeline, at),
    )


def said(entry: LogEntrySpec) -> str:
    return f'{entry.message}; "{entry.reason}"' if entry.reason else entry.message


def facts_at(it: Moment) -> Iterator[tuple[str, str]]:
    def told(entry: LogEntrySpec) -> str:
        return f"{moment(entry.time)}{f', by {entry.by}' if entry.by else ''}: {said(entry)}"

    yield "At", f"{moment(it.time)}, and since {moment(it.since)}"
    yield "Serving", "" if it.serving else "nothing"
    for served in it.serving:
        yield "Serving", f"{served}, release ID {abbreviate(served.release_id or '')}"
        yield "Applied", told(served.applied) if served.applied else ""
    yield "Last change", told(it.last_change) if it.last_change else ""


def _moment(snapshot: Snapshot, timeline: tuple[LogEntrySpec, ...], at: datetime) -> Moment:
    past = [it for it in reversed(timeline) if it.time <= at]
    if (last := next((it for it in past if it.serving is not None), None)) is None:
        raise CliError(f"the log does not say what served as early as {moment(at)}")
    if snapshot.release is None and at > timeline[-1].time:
        raise CliError(f"{snapshot.name} was deleted at some time after {moment(past[0].time)}")
    earlier = past[past.index(last) :]
    applies = {
        it.revision: it
        for it in reversed(earlier)
        if it.event == "Applied" and re.search(r"\b(first|bundle|template)\b", it.message)
    }
    serving = (Served(**dict(it), applied=applies.get(it.revision)) for it in last.serving or ())
    # A disable that a person asked for follows their own entry, which has their name.
    minor = {
        it.time
        for it in snapshot.disables
        if it.trigger is Trigger.MANUAL or it.scope is not Scope.RELEASE
    }
    changes = (it for it in earlier if it.event in _CHANGES)
    change = next((it for it in changes if it.event != "Disabled" or it.time not in minor), None)
    return Moment(time=at, serving=tuple(serving), since=last.time, last_change=change)


def _line(snapshot: Snapshot, revision: Revision) -> RevisionLine:
    latch = latch_on(revision, snapshot.status.latches)
    return RevisionLine(
        revision=revision.name,
        release_id=revision.release_id,
        role=snapshot.role_of(revision.name),
        state=revision.state,
        promoted_by=revision.promoted_by,
        latched_for=latch.cause.reason_code if latch else None,
        bundle=snapshot.bundle_of(revision.name),
    )


def _disabled(it: Disable) -> LogEntrySpec:
    message = f"{it.reach}, {it.path}: {it.reason}: {it.message}"
    return LogEntrySpec(
        time=it.time,
        event="Disabled",
        revision=it.revision,
        release_id=it.release_id or None,
        message=message,
    )


def _older_seals(snapshot: Snapshot, log: list[LogEntrySpec]) -> Iterator[LogEntrySpec]:
    """Those from before the log."""
    logged = {it.revision for it in log if it.event == "Sealed"}
    for name, seal in snapshot.seals.items():
        if name not in logged:
            made = annotation(seal, SEALED_AT) or seal["metadata"]["creationTimestamp"]
            time, words = datetime.fromisoformat(made), snapshot.bundle_of(name) or ""
            yield LogEntrySpec(time=time, event="Sealed", revision=name, message=words)
