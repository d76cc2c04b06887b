"""What the annotations ask for: which of them wait, and which revision a rollback means.

It reads the release alone, so that the emergency stop, the decision and the CLI agree.
"""

from collections.abc import Iterable, Mapping, Sequence

from specrelease_api.holds import LONGEST_REASON, Signature
from specrelease_api.ladder import Rung, parse_rung
from specrelease_api.names import ACKNOWLEDGED, COMMANDS, GROUP, REASON, SIGNED
from specrelease_api.revisions import is_withdrawn, latch_on, line_of
from specrelease_api.status import Command, ReleaseStatus, Revision

_VALUE_LIMIT = 96  # A whole release ID and an attempt fit.


def given_commands(annotations: Mapping[str, str]) -> dict[str, str]:
    return {key: annotations[key][:_VALUE_LIMIT] for key in COMMANDS if key in annotations}


def waiting_commands(commands: Iterable[Command], annotations: Mapping[str, str]) -> dict[str, str]:
    """Without those that were recorded by an operator that stopped before it removed them."""
    recorded = {it.annotation for it in with_removals(commands, annotations) if not it.removed}
    return {key: value for key, value in given_commands(annotations).items() if key not in recorded}


def with_removals(
    commands: Iterable[Command], annotations: Mapping[str, str]
) -> tuple[Command, ...]:
    given, acknowledged = given_commands(annotations), annotations.get(ACKNOWLEDGED)
    return tuple(
        it
        if given.get(it.annotation) == it.value and acknowledged != it.time.isoformat()
        else it.replace(removed=True)
        for it in commands
    )


def acknowledgement(
    commands: Sequence[Command], annotations: Mapping[str, str]
) -> dict[str, str | None]:
    """The patch that removes what was asked and what came with it, once status holds them."""
    given = given_commands(annotations)
    present = (key for key in (*given, SIGNED, REASON) if key in annotations)
    removals: dict[str, str | None] = dict.fromkeys(present)
    return removals | ({ACKNOWLEDGED: commands[-1].time.isoformat()} if given else {})


def spelt(annotation: str, value: str) -> str:
    return f"{annotation.removeprefix(f'{GROUP}/')}={value}"


def signature_of(annotations: Mapping[str, str], asked: str, *, is_vouched: bool) -> Signature:
    """The admission policy has checked the name, and here it is checked what it was given for."""
    what, _, name = annotations.get(SIGNED, "").partition(" ")
    is_signed = is_vouched and what == asked and 0 < len(name) <= LONGEST_REASON
    reason = annotations.get(REASON, "")[:LONGEST_REASON]
    return Signature(by=name if is_signed else None, reason=reason or None)


def rung_asked_for(value: str) -> Rung | None:
    rung = Rung.PRIOR_RELEASE if value.strip().lower() == "true" else parse_rung(value)
    return None if rung is Rung.ENABLED else rung


def addressee(
    status: ReleaseStatus, in_spec: Revision, rung: Rung, *, follows_edit: bool
) -> Revision | None:
    """What was running when the rollback was asked for.

    During a canary, or after a new bundle was applied, that is the candidate. In the same apply
    as another bundle, it is the revision that was in `spec` before. After a revert, it is the one
    that still serves, until a pod of the earlier one is ready. Otherwise it is the serving one.

    Once the revision in `spec` is out of the traffic, a state above PRIOR_RELEASE addresses the
    serving one. `true` never goes past the revision in `spec`.
    """
    meant = status.revision(in_spec.name) or in_spec
    last_seen = status.revision(status.progress.revision) if status.progress else None
    # Only a rollback that comes after a new bundle can be about that bundle.
    if last_seen is not None and (meant.promoted_by or not follows_edit):
        meant = last_seen
    stable = next(iter(line_of(status.revisions, status.latches)), None)
    if meant.faults or is_withdrawn(meant, status.latches):
        return None if rung is Rung.PRIOR_RELEASE else stable
    if stable is not None and rung is not Rung.PRIOR_RELEASE and _is_set_aside(status, meant):
        return stable
    if meant.promoted_by and stable is not None:
        return _still_serving(status) or stable
    return meant


def _is_set_aside(status: ReleaseStatus, revision: Revision) -> bool:
    """A candidate that is latched or cannot be judged, and whose pods have left."""
    candidate, progress = status.candidate, status.progress
    if candidate is None or progress is None or candidate.revision != revision.name:
        return False
    return not candidate.pods and bool(progress.inconclusive or latch_on(revision, status.latches))


def _still_serving(status: ReleaseStatus) -> Revision | None:
    """The revision that `spec` has gone back from, until a pod of the earlier one is ready."""
    if status.stable is None or status.stable.ready_pods:
        return None
    passed_over = (it for it in status.revisions if it.promoted_by and not it.succession)
    descending = {name for name, it in status.ledger.descents.items() if not it.finished}
    running = (
        it for it in passed_over if status.ledger.raised_pods.get(it.name) or it.name in descending
    )
    return next(running, None)


def one_step_back(status: ReleaseStatus) -> Revision | None:
    """From the revision in `spec`. None if that is out already, so that a script's `undo` after a
    rejection does not take the sound revision with it."""
    last_seen = status.revision(status.progress.revision) if status.progress else None
    if last_seen is None or last_seen.faults or is_withdrawn(last_seen, status.latches):
        return None
    line = line_of(status.revisions, status.latches)
    return next((it for it in line if not it.is_twin_of(last_seen)), None)
