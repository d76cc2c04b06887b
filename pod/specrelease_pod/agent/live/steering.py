"""Runs the governor over a shim: permits go one way, and records and faults the other."""

import asyncio
import logging
import math
import time
from pathlib import Path

from specrelease_api.bundle import Bundle, Method, WantedControl
from specrelease_api.control import Directive, LocalDisable, Mode
from specrelease_api.engines.driver import depths_of
from specrelease_api.ladder import Rung, highest
from specrelease_api.logs import log_release
from specrelease_api.receipts import Receipt, refusal_receipt
from specrelease_pod.agent.adapters import Acceptance
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.live.gauges import Gauges
from specrelease_pod.agent.live.port import ShimPort
from specrelease_pod.agent.live.proof import Proof, Unproven, Unswitchable
from specrelease_pod.agent.live.replayed import ReplayedBlocks, ended_now
from specrelease_pod.agent.live.unloading import Unloading
from specrelease_pod.agent.relay import Relay
from specrelease_pod.agent.replay import StockReplay
from specrelease_pod.agent.replies import Reply
from specrelease_pod.control.state import PodState
from specrelease_pod.fault import Fault, FaultKind
from specrelease_pod.governor.exposure import PERMIT_SECONDS
from specrelease_pod.governor.governor import Governor, Record
from specrelease_pod.governor.holds import StoredDisables
from specrelease_pod.permit import Permit, PermitMode
from specrelease_pod.records import Arrival, Departure
from specrelease_pod.serving import background
from specrelease_pod.shim.messages import Hello, Message, Step

_TRY_AGAIN_SECONDS = 30
_log = logging.getLogger(__name__)


class LiveSteering:
    def __init__(
        self,
        sealed: Bundle,
        engine: StockEngine,
        state: PodState,
        relay: Relay,
        stored: StoredDisables,
        folder: Path,
    ) -> None:
        self.takes_requests = False
        """Not until the shim is shown to hold the engine at K=0."""
        self._sealed, self._engine, self._state, self._relay = sealed, engine, state, relay
        self._depths = depths_of(sealed)
        self._governor = Governor(state.boot_id, stored, is_sliced=sealed.resumes_at_once)
        self._port = ShimPort(folder, self._hear, self._lose_engine)
        self._proof = Proof(sealed, engine, self._port, self._steer)
        self._replayed = ReplayedBlocks(is_sliced=sealed.resumes_at_once)
        self._replay = StockReplay(engine, self._may_replay, self._replayed.count)
        self._unloading = Unloading(engine)
        self._has_weights = sealed.proposer.method is not Method.NGRAM
        self._gauges = Gauges(time.monotonic())
        self._acceptance = Acceptance(sealed)
        self._open: set[int] = set()
        self._was_drafting = False
        self._lowest = Rung.UNLOADED
        self._disables: list[LocalDisable] = []
        self._proving: asyncio.Task[None] | None = None
        self._prove_at = 0.0
        self._problem: str | None = None
        self._refusal: str | None = None
        self._receipt: Receipt | None = None
        engine.mark = self._port.mark

    def background_work(self) -> dict[str, background.Work]:
        return {"the link to the shim": self._port.serve()}

    def obey(self, directive: Directive) -> None:
        governor, asked = self._governor, self._governor.orders.certify
        governor.direct(directive, time.monotonic())
        self._replayed.regrant(governor.orders.grant)
        self._unloading.obey(directive.rung, governor.orders.rung)
        if governor.orders.certify != asked and self.takes_requests:
            self._stop_certifying()
            self._receipt, self._problem, self._prove_at = None, None, 0.0
        self._steer()

    def tick(self) -> None:
        governor, now = self._governor, time.monotonic()
        if self._has_weights and self._port.hello:
            is_idle = self.takes_requests and not self._open
            self._unloading.follow(self._port.notes(), now, is_idle=is_idle)
        self._prove_if_due(now)
        self._keep(governor.look(self._gauges.signals(now)))
        grant = governor.orders.grant
        replays = governor.rung is Rung.ENABLED or grant.mode is Mode.OFF
        self._replay.follow(grant if replays and self.takes_requests else None)
        self._steer()
        self._report()

    def arrive(self) -> None:
        self._replayed.exposure.interrupt()

    def count(self, reply: Reply) -> None:
        self._record(ended_now(reply))

    def _steer(self) -> None:
        """Sends the permit, and confirms a lower rung once no step is left that ran above it."""
        governor, port, proof = self._governor, self._port, self._proof
        goal = self._goal()
        if self.takes_requests and goal is Rung.ENABLED:
            self._confirm(goal)
        permit = governor.permit(self._batch(own=False), self._depths)
        for_own, quiet = False, goal.is_below(Rung.TARGET_ONLY)
        if proof.mode is not None:
            expiry = math.floor(time.monotonic()) + PERMIT_SECONDS
            permit = Permit(1, proof.mode, (max(self._depths),), None, 0, expiry)
            for_own, quiet = True, proof.quiet
        elif self._replayed.has_the_permits:
            enabled = goal is governor.rung is Rung.ENABLED and self._may_replay()
            batch, for_own = self._batch(own=True), True
            exposure = self._replayed.exposure
            permit = exposure.permit(time.monotonic(), batch, self._depths, enabled=enabled)
        port.offer(permit, for_own=for_own, quiet=quiet, unload=self._unloading.is_due)
        if governor.rung is Rung.ENABLED and goal is not Rung.ENABLED:
            self._confirm(Rung.DRAINING)
        # A higher rung claims less, so it waits for no step.
        is_true = port.is_settled or governor.rung.is_below(goal)
        if goal is not Rung.ENABLED and is_true and self._is_loaded:
            self._confirm(goal)

    def _goal(self) -> Rung:
        goal = highest(self._governor.goal, self._lowest)
        if not (self._has_weights and self.takes_requests):
            return goal
        return self._unloading.bound(goal, self._governor.rung, has_engine=bool(self._port.hello))

    def _confirm(self, rung: Rung) -> None:
        if rung is not self._governor.rung:
            self._governor.confirm(rung)
            self._report()

    def _batch(self, *, own: bool) -> int:
        requests = self._replayed.exposure.requests
        waiting = len(requests) if own else len(self._open) - len(requests)
        return min(waiting, self._sealed.runtime.max_batch or waiting)

    def _hear(self, message: Message) -> None:
        match message:
            case Hello() if self._refusal:  # The engine has started anew, and gets a new chance.
                self._refusal = self._receipt = self._proving = None
            case Step():
                self._record_step(message)
            case Arrival() | Departure():
                self._follow_request(message)
            case Fault() if self._proof.mode is not None:
                self._proof.fault = message.message
            case Fault():
                self._record(message)
        self._steer()

    def _record_step(self, step: Step) -> None:
        record = step.record
        self._proof.count(record)
        self._acceptance.record(record)
        self._was_drafting = any(it.drafted for it in record.requests)
        own = tuple(it for it in record.requests if it.request_id < 0)
        if own:
            self._replayed.exposure.record_round(record._replace(requests=own))
            record = record._replace(
                requests=tuple(it for it in record.requests if it.request_id > 0)
            )
        if step.for_own:
            record = record._replace(mode=PermitMode.OFF, depth=0)
        elif not own:
            self._gauges.record(record)
        self._gauges.waiting = step.waiting
        if record.requests or not own:
            self._record(record)

    def _follow_request(self, event: Arrival | Departure) -> None:
        own, tick = self._replayed.exposure.requests, self._gauges.load.tick
        is_arrival = isinstance(event, Arrival)
        (self._open.add if is_arrival else self._open.discard)(event.request_id)
        if event.request_id > 0:
            self._acceptance.follow(event)
            tick.arrivals += is_arrival
            tick.departures += not is_arrival
            self._record(event)
        elif isinstance(event, Arrival):
            own.arrive(event)
        else:
            own.depart(event)

    def _lose_engine(self) -> None:
        is_unplanned = not self._state.terminating
        if is_unplanned and self._proof.mode is not None:
            self._proof.fault = "it stopped while its shim was being tried"
        elif is_unplanned and self._was_drafting and self._open:
            message = "the engine went away while it was speculating"
            self._record(Fault(FaultKind.VERIFICATION_FAILED, message))
        for request_id in list(self._open):
            self._follow_request(Departure(request_id, time.monotonic(), failed=True))
        self._was_drafting = False
        self._steer()

    def _record(self, record: Record) -> None:
        self._keep(self._governor.record(record))

    def _keep(self, disable: LocalDisable | None) -> None:
        if disable:
            log_release(self._state.release_id, disable.number)
            self._disables.append(disable)

    def _may_replay(self) -> bool:
        return not self._relay.open_requests and not self._state.terminating

    @property
    def _is_loaded(self) -> bool:
        return self.takes_requests or self._refusal is not None

    def _prove_if_due(self, now: float) -> None:
        governor = self._governor
        certifies = governor.orders.certify and not governor.goal.is_below(Rung.TARGET_ONLY)
        certifies = certifies and not self._unloading.has_begun
        if self.takes_requests and not certifies:
            self._stop_certifying()
        elif not (self._proving or self._refusal or self._receipt) and now >= self._prove_at:
            self._proving = background.start("the proof", self._prove(), self._try_again)

    async def _prove(self) -> None:
        try:
            if self.takes_requests:
                self._receipt = await self._proof.certify()
            else:
                await self._proof.check()
                self._lowest, self.takes_requests = self._proof.lowest_rung, True
                _log.info("the shim holds the engine at K=0; taking requests")
            self._proving = self._problem = None
        except Unproven as error:
            self._try_again(str(error))
        except Unswitchable as error:
            _log.error("the engine cannot be switched live: %s", error)
            self._refusal, self.takes_requests = str(error), False
            self._problem = f"the engine cannot be switched live: {error}"
            if self._sealed.runtime.control is not WantedControl.LIVE:
                self._receipt = refusal_receipt(self._sealed, str(error))

    def _try_again(self, problem: str) -> None:
        self._proving, self._problem = None, problem
        self._prove_at = time.monotonic() + _TRY_AGAIN_SECONDS

    def _stop_certifying(self) -> None:
        if self._proving:
            self._proving.cancel()
        self._proving = None

    def _report(self) -> None:
        governor, state = self._governor, self._state
        problem = self._problem or self._unloading.problem or self._replay.problem
        report = self._replayed.measured(governor.report(state.release_id)).replace(
            hardware=self._sealed.runtime.engine if self._is_loaded else None,
            obstacle=self._engine.hang or problem,
            proposer_is_gone=self._unloading.has_begun or None,
            disables=tuple(self._disables),
            adapters=self._acceptance.so_far(),
            receipt=self._receipt if governor.orders.certify else None,
        )
        self._disables.clear()
        state.confirm(report)
