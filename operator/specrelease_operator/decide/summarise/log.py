"""What this decision adds to the release's log, from how the new status differs from the last."""

from collections.abc import Iterator
from typing import Any

from specrelease_api.bundle import abbreviate, digest_of
from specrelease_api.commands import signature_of, spelt
from specrelease_api.findings import StageOutcome
from specrelease_api.holds import LONGEST_REASON, Signature, step_in_words
from specrelease_api.ladder import Rung
from specrelease_api.ledger import Logged
from specrelease_api.log_entry import SERVING, LogEntrySpec, Serving
from specrelease_api.names import CHANGE_CAUSE
from specrelease_api.revisions import describe
from specrelease_api.status import Phase, ReleaseStatus, Revision
from specrelease_operator.decide.state import State

MOST_UNWRITTEN = 200  # Status must stay small enough to store, however long its log is refused.
_STEERED: Any = {"replicas": True, "max_state": True, "canary": {"paused"}}
_Entries = Iterator[LogEntrySpec]


def with_log(state: State, status: ReleaseStatus) -> ReleaseStatus:
    before, logged = state.before, state.ledger.logged
    now = Logged(
        parts=_parts(state), cause=_cause(state), serving=_serving(state, logged or Logged())
    )
    if logged is None and state.world.has_own_status:
        # An operator that kept no log wrote it, so the log begins with what it remembers.
        is_seen = before.observed_generation == state.world.generation
        logged = now.replace(serving=()) if is_seen else None
        unsealed = tuple(it.replace(took_over_at=None) for it in before.revisions)
        before = before.replace(commands=(), reports=(), progress=None, revisions=unsealed)
    logged = logged or Logged()
    cause = now.cause if now.cause != logged.cause else None  # An old one is of an old change.
    found = (
        *_applies(state, logged, now, cause),
        *_holds(state, before, cause),
        *_commands(state, before, cause),
        *_seals(state, before, status),
        *_stages(state, before, status),
        *_takeovers(state, before),
        *_stalls(state, before, status),
    )
    if now.serving != logged.serving:
        words = ", ".join(map(str, now.serving)) or "nothing"
        found += (_entry(state, SERVING, words, state.stable, serving=now.serving),)
    numbered = (it.replace(sequence=at) for at, it in enumerate(found, logged.count + 1))
    ledger = status.ledger.replace(
        logged=now.replace(count=logged.count + len(found)),
        unwritten=(*status.ledger.unwritten, *numbered)[:MOST_UNWRITTEN],
    )
    return status.replace(ledger=ledger)


def _entry(
    state: State, event: str, message: str, of: Revision | None = None, **more: Any
) -> LogEntrySpec:
    revision = of or state.current
    known = {"time": state.now, "revision": revision.name, "release_id": revision.release_id}
    return LogEntrySpec(event=event, message=message, **known | more)


def _named(state: State, name: str) -> Revision:
    return state.revisions.get(name) or state.before.revision(name) or Revision(name=name)


def _parts(state: State) -> dict[str, str]:
    """Without defaults, so that an operator with new ones takes nothing for an edit."""
    spec = state.spec.model_dump(mode="json", exclude=_STEERED, exclude_defaults=True)
    return {part: abbreviate(digest_of(it)) for part, it in spec.items() if it}


def _cause(state: State) -> str | None:
    return state.world.annotations.get(CHANGE_CAUSE, "")[:LONGEST_REASON] or None


def _serving(state: State, logged: Logged) -> tuple[Serving, ...]:
    """One pod's own suspension is left to its DisableEvent, and a stock canary's turns to none."""
    world, known = state.world, {it.revision: it.held_at for it in logged.serving}
    pods = world.behind_service
    pods += [it for it in world.pods if it.is_between_turns and it.revision in known]
    serving = []
    for name in sorted({pod.revision for pod in pods}):
        revision = _named(state, name)
        descent = state.descent_of(revision)
        # Only the last step of a rollback is slow, and those before it get no entry each.
        has_paused = descent and (descent.finished or descent.reached is Rung.UNLOADED)
        rung = descent and (descent.reached if has_paused else known.get(name))
        facts = {"release_id": revision.release_id, "promoted": bool(revision.promoted_by)}
        serving.append(Serving(revision=name, held_at=rung, **facts))
    return tuple(serving)


def _applies(state: State, was: Logged, now: Logged, cause: str | None) -> _Entries:
    if now.parts == was.parts:
        return
    edited = sorted(it for it in now.parts | was.parts if now.parts.get(it) != was.parts.get(it))
    what = f"changed {', '.join(edited)}" if was.parts else "is the first"
    message = f"generation {state.world.generation} {what}"
    message += f": {describe(state.spec.bundle)}" * ("bundle" in edited)
    yield _entry(state, "Applied", message, by=state.world.applied_by, reason=cause)


def _holds(state: State, before: ReleaseStatus, cause: str | None) -> _Entries:
    world, names = state.world, {it.name for it in state.holds}

    def signed(name: str, paused: str) -> Signature:
        what = f"paused={paused}" if name == "spec.canary.paused" else name
        given = signature_of(world.annotations, what, is_vouched=world.vouches)
        return given.replace(reason=given.reason or cause)

    for hold in state.holds:
        if hold not in before.held_by:
            who = signed(hold.name, "true") if hold.is_in_spec else hold
            yield _entry(state, "Held", hold.effect, by=who.by, reason=who.reason)
    for hold in before.held_by:
        if hold.name not in names:
            lifted = next((it.lifted for it in world.holds if it.name == hold.name), None)
            who = signed(hold.name, "false") if hold.is_in_spec else lifted or Signature()
            yield _entry(state, "Lifted", f"{hold.name} no longer holds it", **dict(who))


def _commands(state: State, before: ReleaseStatus, cause: str | None) -> _Entries:
    known = {(it.annotation, it.time) for it in before.commands}
    for it in state.commands:
        if (it.annotation, it.time) not in known:
            event, asked = "Command" if it.accepted else "Refused", spelt(it.annotation, it.value)
            said = {"time": it.time, "by": it.by, "reason": it.reason or cause}
            yield _entry(state, event, f"{asked}: {it.message}", _named(state, it.revision), **said)


def _seals(state: State, before: ReleaseStatus, status: ReleaseStatus) -> _Entries:
    current = state.current
    was = before.revision(current.name) or Revision(name=current.name)
    if state.is_sealed(current) and was.release_id != current.release_id:
        yield _entry(state, "Sealed", describe(state.bundle))
    if current.faults and (not was.faults or before.attempt != state.attempt):
        yield _entry(state, Phase.REJECTED, status.message or "")


def _stages(state: State, before: ReleaseStatus, status: ReleaseStatus) -> _Entries:
    ended = {(it.attempt, it.stage.name) for it in before.reports}
    running = before.progress.stages if before.progress else ()
    begun = ended | {(before.attempt or 0, it.name) for it in running}
    stages = {(it.attempt, it.stage.name): (it.revision, it.stage, it) for it in status.reports}
    entered = {(state.attempt, it.name): it for it in state.progress.stages}
    for key in stages | entered:
        name, stage, kept = stages.get(key) or (state.current.name, entered[key], None)
        revision, words = _named(state, name), f"stage {stage.name} of attempt {key[0]}"
        if key not in begun:
            yield _entry(state, "Started", words, revision, time=stage.started_at)
        if kept and key not in ended:
            event = "Stopped" if kept.outcome is StageOutcome.DISABLED else kept.outcome
            message = f"{words}: {stage.message}"
            yield _entry(state, event, message, revision, time=kept.ended_at, report=kept)
    step = state.progress.awaits_approval
    if step and (before.progress is None or before.progress.awaits_approval != step):
        yield _entry(state, "AwaitingApproval", f"{step_in_words(step)} waits for a person")


def _takeovers(state: State, before: ReleaseStatus) -> _Entries:
    for it in state.revisions.values():
        was = before.revision(it.name)
        if it.took_over_at and it.took_over_at != (was and was.took_over_at):
            message = "it became the stable revision"
            yield _entry(state, "TookOver", message, it, time=it.took_over_at)


def _stalls(state: State, before: ReleaseStatus, status: ReleaseStatus) -> _Entries:
    """A rejection, a latch and a stop have entries of their own."""
    stall, was = status.holds("Stalled"), before.holds("Stalled")
    is_told = state.current.faults or state.latch_of(state.current) or state.stop
    if stall and not is_told and stall.reason != (was and was.reason):
        yield _entry(state, "Stalled", f"{stall.reason}: {stall.message}")
