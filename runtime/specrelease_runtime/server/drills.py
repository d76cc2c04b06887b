"""Runs one drill: sends requests into an injected fault, and records what the server does.

- `SPECRELEASE_DRILL_TOKEN` (none): Lets `specrelease drill` inject faults into the built-in engine.
  Whoever has it can roll the release back.
"""

import hmac
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from aiohttp import web
from pydantic import ValidationError

from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive, LocalDisable, Mode
from specrelease_api.drill import (
    FAULTS,
    LATE_RESULT,
    TOKEN_VARIABLE,
    DrillAnswer,
    DrillOutcome,
    DrillRequest,
)
from specrelease_api.ladder import Rung
from specrelease_api.pod import token_hash
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_pod.control.state import PodState
from specrelease_runtime.engine.request import Finish, Output, Request, Sampling
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.settings import Limits
from specrelease_runtime.link import Census, Event, Inject, Status
from specrelease_runtime.server.delivery import read_body
from specrelease_runtime.server.process import EngineProcess

# Longer than a holdback's block at K=0, in which no fault of speculation can happen.
_PATIENCE_SECONDS = 120
_TOKENS = 24


@dataclass(slots=True)
class _Sighting:
    """Follows the engine's events, which come in the order in which things happened."""

    fault: str
    unready_before: int
    noticed: bool = False
    lowering: list[LocalDisable] = field(default_factory=list)
    held: list[bool] = field(default_factory=list)
    """For each round published while the pod was to hold itself down, whether it had drafts."""

    @property
    def disable(self) -> LocalDisable | None:
        return next((it for it in self.lowering if it.cause.reason_code == self.fault), None)

    def observe(self, event: Event) -> None:
        if isinstance(event, Status):
            self.lowering += [it for it in event.report.disables if it.lowers]
            counted = event.census.unready.get(self.fault, 0) > self.unready_before
            self.noticed |= counted or self.disable is not None
        elif isinstance(event, Round) and event.rows:
            self.noticed |= self.fault == LATE_RESULT and event.discarded > 0
            if self.disable and time.time() < (self.disable.until or math.inf):
                self.held.append(event.drafts > 0)


class Drills:
    def __init__(
        self,
        token: str | None,
        bundle: Bundle,
        state: PodState,
        engine: EngineProcess,
        clean_up: Callable[[], None],
    ) -> None:
        self.directive: Directive | None = None
        """The latest that could raise the pod."""
        self._token_hash = token_hash(token) if token else None
        self._bundle = bundle
        self._state = state
        self._engine = engine
        self._clean_up = clean_up
        self._census = Census()
        self._sighting: _Sighting | None = None

    def observe(self, event: Event) -> None:
        if isinstance(event, Status):
            self._census = event.census
        if self._sighting:
            self._sighting.observe(event)

    async def answer(self, http: web.Request) -> web.Response:
        """Injects a fault for `specrelease drill`. It needs the drill token."""
        # Refusals are plain text, which is what kubectl shows of a pod's answer.
        if self._token_hash is None:
            return _refusal(
                403, f"drills are off: this server was started with no {TOKEN_VARIABLE}"
            )
        try:
            request = DrillRequest.model_validate_json(await read_body(http))
        except ValidationError:
            return _refusal(400, "send JSON with a token, and perhaps a fault")
        if not hmac.compare_digest(token_hash(request.token), self._token_hash):
            return _refusal(403, "that is not this server's drill token")
        outcome = None
        if request.fault is not None:
            if request.fault not in FAULTS:
                return _refusal(400, f"this server can inject {', '.join(FAULTS)}")
            if obstacle := self._obstacle():
                return _refusal(409, obstacle)
            outcome = await self._drill(request.fault)
        report = self._state.report
        answer = DrillAnswer(
            release_id=report.release_id, rung=report.rung, time=time.time(), outcome=outcome
        )
        return web.json_response(answer.to_json())

    def _obstacle(self) -> str | None:
        rung = self._state.report.rung
        if self._sighting:
            return "another drill is running"
        if not self._bundle.speculates:
            return "this bundle never speculates, so there is nothing to disable"
        if rung is not Rung.ENABLED or not self._engine.ready:
            return f"a drill needs a server at ENABLED, and this one is at {rung}"
        if self.directive is None or self.directive.grant.mode is not Mode.ON:
            return "this pod is in a canary, whose evidence a drill would spoil"
        return None

    async def _drill(self, fault: str) -> DrillOutcome:
        assert self.directive and self._engine.ready
        triggers, ready = self.directive.triggers, self._engine.ready
        if why := _why_unarmed(fault, triggers):
            return DrillOutcome(skipped=why)
        sighting = self._sighting = _Sighting(fault, self._census.unready.get(fault, 0))
        self._state.open_streams += 1  # A rollback that the drill causes must not cut it short.
        try:
            request, replies = await self._provoke(sighting, triggers, ready.limits)
            again = await self._complete(replace(request, id=next(self._engine.request_ids)))
        finally:
            self._state.open_streams -= 1
            self._sighting = None
            self._clean_up()
        # An audit finds out only afterwards that a request was sent wrong output.
        is_promised = ready.row_invariant and fault != Reason.AUDIT_MISMATCH
        told = (it for it in self._state.last_disables if it.cause.reason_code == fault)
        return DrillOutcome(
            noticed=sighting.noticed,
            disable=sighting.disable or next((it for it in told if not it.lowers), None),
            lowering_disables=len(sighting.lowering),
            failed_requests=sum(it[-1].finish is Finish.ERROR for it in (*replies, again)),
            rounds_held=len(sighting.held),
            speculative_rounds_held=sum(sighting.held),
            same_output=_content(replies[-1]) == _content(again) if is_promised else None,
        )

    async def _provoke(
        self, sighting: _Sighting, triggers: Triggers, limits: Limits
    ) -> tuple[Request, list[list[Output]]]:
        """Requests, one after another, until the fault is noticed. Returns the last of them too."""
        fault, performance, replies = sighting.fault, triggers.performance, []
        deadline = time.monotonic() + _PATIENCE_SECONDS + 3 * performance.dwell_seconds
        deadline += 10 * _TOKENS * (performance.max_tpot_seconds or 0)
        is_late = fault == Reason.DURATION_ABOVE_OBJECTIVE
        waited = (performance.max_request_seconds or 0) if is_late else 0
        try:
            while True:
                request = self._request(fault, limits)
                self._engine.send(Inject(fault, request.id))
                replies.append(await self._complete(request, waited))
                if sighting.noticed or sighting.lowering or time.monotonic() > deadline:
                    return replace(request, may_speculate=True, audited=False), replies
        finally:
            self._engine.send(Inject(None))

    def _request(self, fault: str, limits: Limits) -> Request:
        """No client shares its prefix, and its output repeats, so any proposer has drafts."""
        length = min(_TOKENS, limits.max_context // 2)
        prompt = random.choices(range(limits.vocabulary), k=length)
        favoured = tuple((token, 100.0) for token in set(prompt[-2:]))
        return Request(
            id=next(self._engine.request_ids),
            prompt=tuple(prompt),
            max_tokens=length,
            sampling=Sampling(logit_bias=favoured, logprobs=0),
            may_speculate=fault != Reason.SAMPLER_NOT_CERTIFIED,
            audited=fault == Reason.AUDIT_MISMATCH,
            release_id=self._state.release_id,
        )

    async def _complete(self, request: Request, waited: float = 0) -> list[Output]:
        if not self._engine.ready:
            raise web.HTTPServiceUnavailable
        with self._engine.submit([request], time.monotonic() - waited) as inbox:
            outputs = [await inbox.get()]
            while not outputs[-1].finish:
                outputs.append(await inbox.get())
        return outputs


def _why_unarmed(fault: str, triggers: Triggers) -> str | None:
    performance = triggers.performance
    match fault:
        case Reason.TPOT_ABOVE_OBJECTIVE if not performance.max_tpot_seconds:
            name = "maxTpotSeconds"
        case Reason.DURATION_ABOVE_OBJECTIVE if not performance.max_request_seconds:
            name = "maxRequestSeconds"
        case Reason.STABILITY_MARGIN_LOW if not performance.min_stability_margin:
            name = "minStabilityMargin"
        case Reason.GOODPUT_BELOW_BASELINE if performance.max_goodput_loss_percent == 100:
            name = "maxGoodputLossPercent"
        case _:
            return None
    return f"performance.{name} leaves it off"


def _content(outputs: Sequence[Output]) -> list[object]:
    return [pair for it in outputs for pair in zip(it.tokens, it.logprobs, strict=True)]


def _refusal(status: int, why: str) -> web.Response:
    return web.Response(status=status, text=why)
