"""The verbs that steer a release: ask, hear the answer, and wait."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import typer

from specrelease_api.commands import rung_asked_for
from specrelease_api.ladder import LADDER, Rung, highest, parse_rung
from specrelease_api.names import ACKNOWLEDGED, PROMOTE, RETRY, ROLLBACK
from specrelease_api.status import Phase
from specrelease_api.wire import Json
from specrelease_cli.connection import on_cluster
from specrelease_cli.errors import CliError
from specrelease_cli.on_call.overview import holding_setting
from specrelease_cli.on_call.snapshot import Snapshot
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents
from specrelease_cli.place import Place
from specrelease_cli.text import printable
from specrelease_operator.cluster import Kind, Namespace

_POLL_SECONDS = 0.2
_LONGEST_POLL_SECONDS = 2
_ANSWER_SECONDS = 20  # Long enough for another replica of the operator to take over.
_NO_SPECULATION = {"spec": {"maxState": Rung.TARGET_ONLY}}
_UNANSWERED = "the operator has not answered, so nothing has changed; it acts on this once it runs"


class Steering(Protocol):
    def patch(self, before: Snapshot) -> Json: ...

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

    def answer(self, before: Snapshot, now: Snapshot) -> str | None:
        asked, annotations = (self.key, self.value(before)), _annotations(before)
        # The same command may have been recorded just now, and not yet removed.
        is_pending = annotations.get(self.key) == asked[1]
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
class Forgetting(_Annotation):
    latch: str

    def value(self, before: Snapshot) -> str:
        return self.latch


@dataclass(frozen=True)
class _Rollback(_Annotation):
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

    def has_effect(self, now: Snapshot) -> bool:
        """The pods have confirmed it, though the prior release's may still be starting."""
        descents = now.status.ledger.descents.values()
        return not any(highest(it.goal, Rung.UNLOADED).is_below(it.reached) for it in descents)

    def is_done(self, answered: Snapshot, now: Snapshot) -> bool:
        return not (now.status.ledger.is_descending or now.status.unwritten_events)


def _what_goes_on(now: Snapshot) -> str:
    serving = now.status.revision(now.status.stable.revision) if now.status.stable else None
    if (
        not serving
        or serving.name in now.status.ledger.descents
        or serving.state is not Rung.ENABLED
    ):
        return ""
    stop = now.kubectl("patch specrel", f"--type=merge -p '{json.dumps(_NO_SPECULATION)}'")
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
        if status.phase is Phase.CERTIFYING and not is_promoting and (held := holding_setting(now)):
            raise CliError(f"it will not go on by itself, but waits for {held}")
        rises = spec.bundle.speculates and spec.replicas
        promoted = status.holds("Promoted") and (not rises or status.state is spec.max_state)
        return bool(promoted or (self.stops_at_canary and status.phase is Phase.CANARY))


BY_VERB: dict[str, Steering] = {
    "promote": _Advance(PROMOTE, stops_at_canary=False),
    "retry": _Advance(RETRY, stops_at_canary=True),
    "pause": Pausing(True),
    "resume": Pausing(False),
}


def rollback_to(text: str | None) -> Steering:
    rung = Rung.PRIOR_RELEASE if text is None else parse_rung(text)
    if rung is None or rung is Rung.ENABLED:
        raise typer.BadParameter(f"--to takes one of {', '.join(LADDER[1:])}")
    return _Rollback(ROLLBACK, rung)


def send(
    place: Place, name: str, order: Steering, form: Format | None, *, wait: bool, seconds: float
) -> None:
    def say(line: str) -> None:
        typer.echo(f"{name}: {printable(line)}", err=form is not None)

    async def steer(cluster: Namespace) -> None:
        before = last = await Snapshot.read(cluster, name, flags=place.flags)
        await cluster.merge(Kind.SpeculativeRelease, name, order.patch(before))
        answer, answered, shown, asked_at = None, None, None, time.monotonic()
        async for last in _follow(cluster, before, seconds):
            if answered is None and (answer := order.answer(before, last)):
                answered = last
                say(answer)
            if answered is None and not wait and time.monotonic() > asked_at + _ANSWER_SECONDS:
                raise CliError(_unanswered(last))
            if answered and wait and _standing(last) != shown:
                say(shown := _standing(last))
            if answered and (order.is_done(answered, last) if wait else order.has_effect(last)):
                break
        else:
            why = f"{_standing(last)}; it goes on" if answered else _unanswered(last)
            raise CliError(f"timed out after {seconds:g} s: {why}")
        if form:
            known = {"phase", "state", "stage", "attempt", "releaseId", "message"}
            status = {key: it for key, it in last.status.to_json().items() if key in known}
            print_documents(form, {"name": name, "answer": answer} | status)

    on_cluster(place, steer)


async def _follow(cluster: Namespace, start: Snapshot, seconds: float) -> AsyncIterator[Snapshot]:
    deadline, pause = time.monotonic() + seconds, _POLL_SECONDS
    while True:
        if snapshot := await start.again(cluster):
            yield snapshot
        if (left := deadline - time.monotonic()) <= 0:
            return
        await asyncio.sleep(min(pause, left))
        pause = min(1.1 * pause, _LONGEST_POLL_SECONDS)


def _unanswered(snapshot: Snapshot) -> str:
    stall = snapshot.status.holds("Stalled")
    if stall and stall.reason in ("Unreadable", "OperatorFailing"):
        return f"it is not confirmed: {stall.message}"
    return _UNANSWERED


def _standing(snapshot: Snapshot) -> str:
    status = snapshot.status
    return f"{status.phase}{f' at {status.state}' if status.state else ''}: {status.message}"


def _annotations(snapshot: Snapshot) -> dict[str, str]:
    return dict(snapshot.stored["metadata"].get("annotations", {}))
