"""Runs our engine on the governor: it carries permits one way, and records and faults the other."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from specrelease_api.control import Directive, LocalDisable
from specrelease_api.ladder import Rung
from specrelease_api.logs import log_release
from specrelease_api.reasons import Reason
from specrelease_pod.fault import Fault, FaultKind
from specrelease_pod.governor.governor import Governor, Record
from specrelease_pod.governor.requests import RequestRecord
from specrelease_pod.records import Arrival, Departure
from specrelease_runtime import assembly, link
from specrelease_runtime.engine.governed import GovernedEngine
from specrelease_runtime.engine.request import Finish, Output, Request
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.remote.placement import RemotePlacement
from specrelease_runtime.safety.chores import Chores
from specrelease_runtime.safety.injection import DrilledEngine
from specrelease_runtime.safety.reporter import Reporter
from specrelease_runtime.safety.unready import UNCERTIFIED, Unready, unready_in

_LOOK_SECONDS = 0.1
_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, boot: link.EngineStart, target: LoadedTarget, send: Callable[[link.Event], None]
    ) -> None:
        bundle, kind = boot.bundle, DrilledEngine if boot.allows_drills else Engine
        self.engine = engine = kind(target, assembly.policy_of(bundle))
        self._send = send
        self._governor = governor = Governor(boot.boot_id, boot.disables)
        self._governed = GovernedEngine(engine)
        self._remote = remote = RemotePlacement(bundle, target) if bundle.drafts_remotely else None
        colocated = partial(assembly.load_proposer, bundle, target)
        self._ladder = Ladder(engine, remote.load if remote else colocated)
        self.chores = Chores(boot, engine, self._ladder)
        self._reporter = Reporter(governor, engine, self._ladder, self.chores, remote, send)
        self._unready = Unready(engine.scheduler)
        self._looked_at = 0.0

    def turn(self) -> bool:
        """One live round and one of a chore. False if there was nothing to do."""
        self._follow_orders()
        served = self._live_round()
        worked, fault = self.chores.step(in_baseline=self._governor.in_baseline)
        if fault:
            self._fail(fault)
        if not (served or worked) and (round_ := self.chores.replay_round()):
            worked = True
            self._answer_for(round_)
        if (now := time.monotonic()) >= self._looked_at + _LOOK_SECONDS:
            self._looked_at = now
            self._look()
            self._reporter.report()
        return served or worked

    def _live_round(self) -> bool:
        governed, scheduler = self._governed, self.engine.scheduler
        permit = self._governor.permit(batch := governed.batch, governed.depths)
        if not batch:
            governed.rest()
            return False
        self.chores.make_way()
        counts = scheduler.reused_tokens, scheduler.preemptions
        round_, record, departures = governed.step(permit, time.monotonic())
        self._governor.record(record)
        for output in round_.outputs:
            self.chores.audit.record(output)
        if counts != (scheduler.reused_tokens, scheduler.preemptions):
            self._reporter.report()  # A client that has its reply finds these in the metrics.
        self._send(round_)
        self._answer_for(round_)
        for departure in departures:
            self._record(departure)
        for fault in unready_in(round_):
            self._record(fault)
        return True

    def handle(self, command: link.Instruction) -> None:
        match command:
            case link.Submit(requests, arrived):
                for request in requests:
                    self._submit(request, arrived)
            case link.Cancel(request_id):
                self.engine.cancel(request_id)
                self.chores.audit.end(request_id)
                self._record(Departure(request_id, time.monotonic()))
            case RequestRecord():
                self._record(command)
            case link.Ping():
                self._send(command)
            case link.Workload(path):
                self.chores.replay.workloads[path] = command
            case link.Recall(decision_id):
                self._send(link.Recalled(self._reporter.decisions.recall(decision_id)))
            case link.Inject() if isinstance(self.engine, DrilledEngine):
                orders = self._governor.orders
                self.engine.inject(command, orders, self._ladder, self.chores.profiles)
            case link.Direct(directive, received_at):
                self._direct(directive, received_at)

    def _submit(self, request: Request, arrived: float) -> None:
        try:
            self.engine.add(self.chores.audit.select(request))
        except ValueError as error:
            _log.error("the engine refused a request: %s", error)
            self.chores.audit.end(request.id)
            self._send(Round((Output(request.id, finish=Finish.ERROR),)))
            return
        self._record(Arrival(request.id, arrived))
        if self._governor.rung is Rung.ENABLED and not request.may_speculate:
            self._record(UNCERTIFIED)

    def _direct(self, directive: Directive, received_at: float) -> None:
        self._governor.direct(directive, received_at)
        orders = self._governor.orders
        if self._remote:
            self._remote.follow(directive)
        self.engine.slo_seconds = orders.triggers.performance.max_tpot_seconds or math.inf
        self.chores.replay.regrant(orders.grant)
        self.chores.profiles.adopt(orders.profile)
        self._follow_orders()
        self._reporter.report()

    def _follow_orders(self) -> None:
        self.chores.follow(self._governor.goal, self._governor.orders.certify, self._move_to)

    def _move_to(self, goal: Rung) -> None:
        """Never called while a certification moves the ladder, so clients stay at TARGET_ONLY."""
        while self._ladder.step_toward(goal) or self._ladder.rung is not self._governor.rung:
            self._governor.confirm(self._ladder.rung)
            self._reporter.report()

    def _look(self) -> None:
        governor, remote = self._governor, self._remote
        enabled = governor.rung is Rung.ENABLED
        signals = self._reporter.signals = self.engine.signals()
        obstacles = {
            FaultKind.PROFILE_REFUSED: self.chores.refusal,
            FaultKind.PROPOSER_NOT_LOADED: self._ladder.load_error,
        }
        for fault in self._unready.look(obstacles, enabled=enabled):
            self._record(fault)
        if remote:
            self._carry_out(governor.disable(remote.look(self._ladder, enabled=enabled)))
        self._carry_out(governor.look(signals, remote.uneasy if remote else ()))

    def _answer_for(self, round_: Round) -> None:
        if round_.fault:
            self._fail(round_.fault)
        elif round_.failure:
            _log.error("a round failed with %s", round_.failure)
            # What fails at K=0 too may be a request's own doing.
            self._governor.excuse(Reason.VERIFICATION_FAILED)

    def _fail(self, fault: Fault) -> None:
        if fault.kind in (FaultKind.CACHE_INVARIANT, FaultKind.AUDIT_MISMATCH):
            for engine in self._ladder.engines:  # They share pages.
                engine.recompute()
        self._record(fault)

    def _record(self, record: Record) -> None:
        self._carry_out(self._governor.record(record))

    def _carry_out(self, disable: LocalDisable | None) -> None:
        if disable is None:
            return
        self._reporter.add_disable(disable)
        log_release(self.engine.target.settings.release_id, disable.number)
        if self._remote and disable.lowers:
            self._remote.client.enter(disable.number)
        if disable.cause.reason_code == Reason.PROFILE_DRIFTED:
            self.chores.profiles.quarantine()
        self._follow_orders()
        self._reporter.report()
