"""The verbs that steer a release: ask, hear the answer, and wait."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import ClassVar, Protocol

import typer

from specrelease_api.commands import given_commands, one_step_back, rung_asked_for, spelt
from specrelease_api.ladder import LADDER, Rung, highest, lowest, parse_rung
from specrelease_api.names import (
    ACKNOWLEDGED,
    COMPONENT_LABEL,
    PROMOTE,
    REASON,
    RESTART,
    RESTARTED_AT,
    RETRY,
    ROLLBACK,
    RUNTIME_CONTAINER,
    SIGNED,
)
from specrelease_api.status import Phase
from specrelease_api.wire import Json
from specrelease_cli.connection import on_cluster, own_name
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.overview import holding_setting
from specrelease_cli.on_call.snapshot import ANSWER_SECONDS, Snapshot
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents
from specrelease_cli.place import Place
from specrelease_cli.text import printable
from specrelease_operator.cluster import Kind, Namespace, label

_UNANSWERED = "the operator has not answered, so nothing has changed; it acts on this once it runs"


class Steering(Protocol):
    kinds: ClassVar[tuple[Kind, ...]] = ()
    """What it reads beside the release."""
    prints_a_file: ClassVar[bool] = False

    def patch(self, before: Snapshot) -> Json: ...

    def spelt(self, before: Snapshot) -> str:
        """As its signature repeats it."""

    def result(self, before: Snapshot) -> Json:
        return {}

    def answer(self, before: Snapshot, now: Snapshot) -> str | None:
        """None until the operator has taken it. Raises CliError if it was refused."""

    def has_effect(self, now: Snapshot) -> bool:
        """What it must have come to before it may succeed, even without --wait."""
        return True

    def is_done(self, answered: Snapshot, now: Snapshot) -> bool:
        """Raises CliError once it never will be."""


@dataclass(frozen=True)
class Pausing(Steering):
    paused: bool

    def patch(self, before: Snapshot) -> Json:
        return {"spec": {"canary": {"paused": self.paused}}}

    def spelt(self, before: Snapshot) -> str:
        return f"paused={json.dumps(self.paused)}"

    def answer(self, before: Snapshot, now: Snapshot) -> str | None:
        if not now.is_observed:
            return None
        if now.spec.canary.paused is not self.paused:
            raise CliError("something else has set spec.canary.paused back; change it in Git")
        if self.paused and now.status.phase is not Phase.CANARY:
            return "paused: no canary is running, and the next will wait for resume"
        return f"paused in stage {now.status.stage}" if self.paused else "resumed"

    def is_done(self, answered: Snapshot, now: Snapshot) -> bool:
        return True


@dataclass(frozen=True)
class _Annotation(Steering):
    key: str

    def value(self, before: Snapshot) -> str:
        if before.status.attempt is None or not before.is_observed:
            raise CliError("the operator has not seen the latest spec; is it running?")
        return str(before.status.attempt)

    def patch(self, before: Snapshot) -> Json:
        return {"metadata": {"annotations": {self.key: self.value(before)}}}

    def spelt(self, before: Snapshot) -> str:
        return spelt(self.key, self.value(before))

    def answer(self, before: Snapshot, now: Snapshot) -> str | None:
        annotations = _annotations(before)
        asked = self.key, given_commands({self.key: self.value(before)})[self.key]
        # The same command may have been recorded just now, and not yet removed.
        is_pending = given_commands(annotations).get(self.key) == asked[1]
        old = {
            it.time
            for it in before.status.commands
            if it.removed or not is_pending or annotations.get(ACKNOWLEDGED) == it.time.isoformat()
        }
        for command in now.status.commands:
            if (command.annotation, command.value) == asked and command.time not in old:
                if not command.accepted:
                    raise CliError(f"refused: {command.message}")
                return command.message
        return None

    def is_done(self, answered: Snapshot, now: Snapshot) -> bool:
        return True


@dataclass(frozen=True)
class Naming(_Annotation):
    """With a value that the person gave."""

    given: str

    def value(self, before: Snapshot) -> str:
        return self.given


@dataclass(frozen=True)
class _Restart(Naming):
    kinds = (Kind.Pod,)

    def is_done(self, answered: Snapshot, now: Snapshot) -> bool:
        stall = now.status.holds("Stalled")
        if stall and stall.reason in ("PodFailing", "PodsNotCreated", "WriteRefused"):
            raise CliError(f"{stall.reason}: {stall.message}")
        times = [it.restarted_at for it in now.status.revisions if it.restarted_at]
        pods = (it["metadata"] for it in now.parts[Kind.Pod] if _is_restartable(it))
        marks = [it.get("annotations", {}).get(RESTARTED_AT) for it in pods]
        counts = (it for it in (now.status.stable, now.status.candidate) if it)
        is_whole = sum(it.ready_pods for it in counts) >= now.spec.replicas
        is_ready = is_whole and not now.status.are_pods_changing
        return is_ready and set(marks) == {max(times).isoformat()}


def _is_restartable(pod: Json) -> bool:
    is_live = "deletionTimestamp" not in pod["metadata"] and pod["status"]["phase"] != "Failed"
    return is_live and label(pod, COMPONENT_LABEL) == RUNTIME_CONTAINER


class _Lowering(_Annotation):
    def has_effect(self, now: Snapshot) -> bool:
        """The pods have confirmed it, though the prior release's may still be starting."""
        descents = now.status.ledger.descents.values()
        return not any(highest(it.goal, Rung.UNLOADED).is_below(it.reached) for it in descents)

    def is_done(self, answered: Snapshot, now: Snapshot) -> bool:
        return not (now.status.ledger.is_descending or now.status.unwritten_events)


@dataclass(frozen=True)
class Undo(_Lowering):
    to: str | None
    kinds = (Kind.ControllerRevision,)
    prints_a_file = True

    def value(self, before: Snapshot) -> str:
        """The revision's own name, so that the operator can take it for no other."""
        if self.to:
            return before.revision_named(self.to)
        if goal := one_step_back(before.status):
            return goal.name
        raise CliError(
            "the revision in spec is out of the traffic already, or has none before it; "
            f"give --to one of those in {before.command('history')}"
        )

    def result(self, before: Snapshot) -> Json:
        return {"spec": before.written_as(self.value(before))}


@dataclass(frozen=True)
class _Rollback(_Lowering):
    rung: Rung

    def value(self, before: Snapshot) -> str:
        """It must not weaken one that the operator has yet to take."""
        pending = _annotations(before).get(ROLLBACK, "")
        rung = rung_asked_for(pending)
        return pending if rung and not self.rung.is_below(rung) else self.rung

    def answer(self, before: Snapshot, now: Snapshot) -> str | None:
        """It addresses one revision, which need not be the one that does the harm."""
        try:
            answer = super().answer(before, now)
        except CliError as refusal:
            raise CliError(refusal.args[0] + _what_goes_on(now)) from None
        return answer and answer + _what_goes_on(now)


def _what_goes_on(now: Snapshot) -> str:
    serving = now.status.revision(now.status.stable.revision) if now.status.stable else None
    if (
        not serving
        or serving.name in now.status.ledger.descents
        or serving.state is not Rung.ENABLED
    ):
        return ""
    stop = now.command("stop")
    return f"; stable revision {serving.name} goes on speculating. To stop all: {stop}"


@dataclass(frozen=True)
class _Advance(_Annotation):
    stops_at_canary: bool

    def is_done(self, answered: Snapshot, now: Snapshot) -> bool:
        status, spec = now.status, now.spec
        if status.attempt != answered.status.attempt:
            raise CliError(f"attempt {status.attempt} has taken the place of this one")
        if status.phase in (Phase.DISABLED, Phase.ROLLED_BACK, Phase.REJECTED):
            raise CliError(f"it is {status.phase}: {status.message}", f"see {now.command('why')}")
        is_promoting = status.progress and status.progress.skip_stages and spec.replicas
        is_held = status.phase is Phase.CERTIFYING and not is_promoting
        is_held |= bool(status.progress and status.progress.awaits_approval)
        if is_held and (held := holding_setting(now)):
            raise CliError(f"it will not go on by itself, but waits for {held}")
        rises = spec.bundle.speculates and spec.replicas
        ceiling = lowest(spec.max_state, *(it.rung for it in status.held_by))
        promoted = status.holds("Promoted") and (not rises or status.state is ceiling)
        return bool(promoted or (self.stops_at_canary and status.phase is Phase.CANARY))


BY_VERB: dict[str, Steering] = {
    "promote": _Advance(PROMOTE, stops_at_canary=False),
    "retry": _Advance(RETRY, stops_at_canary=True),
    "restart": _Restart(RESTART, "true"),
    "pause": Pausing(True),
    "resume": Pausing(False),
}


def rollback_to(text: str | None) -> Steering:
    rung = Rung.PRIOR_RELEASE if text is None else parse_rung(text)
    if rung is None or rung is Rung.ENABLED:
        raise typer.BadParameter(f"--to takes one of {', '.join(LADDER[1:])}")
    return _Rollback(ROLLBACK, rung)


def send(
    place: Place,
    name: str,
    order: Steering,
    form: Format | None,
    *,
    reason: str | None,
    wait: bool,
    seconds: float,
) -> None:
    def say(line: str) -> None:
        typer.echo(f"{name}: {printable(line)}", err=form is not None or order.prints_a_file)

    async def steer(cluster: Namespace) -> None:
        read = Snapshot.read(cluster, name, *order.kinds, flags=place.flags)
        before, user = await asyncio.gather(read, own_name(cluster))
        await cluster.merge(Kind.SpeculativeRelease, name, signed(order, before, user, reason))
        last, answer, answered, shown, asked_at = before, None, None, None, time.monotonic()
        async for last in before.follow(cluster, seconds):
            if answered is None and (answer := order.answer(before, last)):
                answered = last
                say(answer)
            if answered is None and not wait and time.monotonic() > asked_at + ANSWER_SECONDS:
                raise CliError(_unanswered(last))
            if answered and wait and last.standing != shown:
                say(shown := last.standing)
            if answered and (order.is_done(answered, last) if wait else order.has_effect(last)):
                break
        else:
            why = f"{last.standing}; it goes on" if answered else _unanswered(last)
            raise CliError(f"timed out after {seconds:g} s: {why}")
        result = order.result(before)
        if form:
            print_documents(form, last.in_brief | {"answer": answer} | result)
        elif result:
            say("put this in Git, in place of its bundle and template:")
            print_documents(Format.YAML, result)

    on_cluster(place, steer)


def signed(order: Steering, before: Snapshot, user: str | None, reason: str | None) -> Json:
    patch, asked = order.patch(before), order.spelt(before)
    notes = {SIGNED: f"{asked} {user}" if user and " " not in asked else None, REASON: reason}
    notes |= patch.get("metadata", {}).get("annotations", {})
    return patch | {"metadata": {"annotations": notes}}


def _unanswered(snapshot: Snapshot) -> str:
    stall = snapshot.status.holds("Stalled")
    if stall and stall.reason in ("Unreadable", "OperatorFailing"):
        return f"it is not confirmed: {stall.message}"
    return _UNANSWERED


def _annotations(snapshot: Snapshot) -> dict[str, str]:
    return dict(snapshot.stored["metadata"].get("annotations", {}))
