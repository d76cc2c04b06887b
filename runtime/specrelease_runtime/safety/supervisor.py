"""Runs the engine's rounds under the pod's orders, and says what is true of it."""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from specrelease_api.control import LocalDisable, Mode, Report
from specrelease_api.ladder import Cause, Rung, lowest
from specrelease_api.logs import log_release
from specrelease_api.reasons import REASONS, Reason
from specrelease_api.receipts import Profile
from specrelease_pod.fault import Fault
from specrelease_pod.governor.blocks import Blocks
from specrelease_pod.governor.holds import Holds
from specrelease_pod.governor.orders import Orders
from specrelease_runtime import assembly
from specrelease_runtime.certify.certification import Certification
from specrelease_runtime.certify.keeper import ProfileKeeper
from specrelease_runtime.certify.replay import Replay
from specrelease_runtime.certify.surface import measurements_of
from specrelease_runtime.engine.request import Finish, Output
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import Target
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.link import (
    Boot,
    Cancel,
    Census,
    Command,
    Direct,
    Ended,
    Event,
    Inject,
    Ping,
    Recall,
    Recalled,
    Status,
    Submit,
    Workload,
)
from specrelease_runtime.remote.placement import RemotePlacement
from specrelease_runtime.safety.audit import Audit
from specrelease_runtime.safety.decisions import Decisions
from specrelease_runtime.safety.exposure import Exposure
from specrelease_runtime.safety.injection import DrilledEngine
from specrelease_runtime.safety.watch import Watch

_LOOK_SECONDS = 0.1
_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, boot: Boot, target: Target, send: Callable[[Event], None]) -> None:
        bundle = boot.bundle
        self._boot = boot
        self._send = send
        self._hardware = target.model.kernels.hardware_class
        self._tolerance = assembly.tolerance_of(bundle, target)
        self.engine = (DrilledEngine if boot.allows_drills else Engine)(
            target, assembly.policy_of(bundle)
        )
        self._remote = RemotePlacement(bundle, target) if bundle.drafts_remotely else None
        colocated = partial(assembly.load_proposer, bundle, target)
        self._ladder = Ladder(self.engine, self._remote.load if self._remote else colocated)
        self._audit = Audit(self.engine, assembly.audit_percent_of(bundle), self._tolerance)
        self._exposure = Exposure(Blocks(lambda: random.random() < 0.5, _epoch_time))
        self._replay = Replay(self._ladder, self._spare_engine)
        self._orders = Orders(boot.boot_id, boot.disable_count)
        self._holds = Holds(boot.boot_id, boot.last_disables, boot.unseen_latch)
        self._watch = Watch(self.engine, self._disable)
        self._decisions = Decisions(self.engine)
        self._certification: Certification | None = None
        self._certifying: str | None = None
        self._profiles = ProfileKeeper(self.engine, self._ladder)
        self._is_profiling = False
        self._disables: list[LocalDisable] = []
        self._last_speculative_round: float | None = None
        self._last_round_end: float | None = None
        self._status: Status | None = None
        self._looked_at = 0.0

    def handle(self, command: Command) -> None:
        match command:
            case Submit():
                self._submit(command)
            case Cancel(request_id):
                self.engine.cancel(request_id)
                self._audit.end(request_id)
                self._exposure.leave(request_id, time.monotonic())
                self._watch.leave(request_id)
            case Ended(outcome):
                self._exposure.count(outcome, time.monotonic())
            case Ping():
                self._send(command)
            case Workload(path):
                self._replay.workloads[path] = command
            case Recall(decision_id):
                self._send(Recalled(self._decisions.recall(decision_id)))
            case Inject() if isinstance(self.engine, DrilledEngine):
                self.engine.inject(command, self._orders, self._ladder, self._profiles)
            case Direct(directive, received_at):
                self._orders = self._orders.directed(directive, received_at)
                self._holds.hand_over(directive)
                if self._remote:
                    self._remote.follow(directive)
                self._watch.arm(self._orders.triggers)
                self._exposure.regrant(self._replay.regrant(self._orders.grant))
                self._profiles.use(self._orders.profile)
                self._follow_orders()
                self._report()

    def turn(self) -> bool:
        """One live round and one of background work. False if there was nothing to do."""
        self._follow_orders()
        worked = self._live_round()
        if self._certification and self._certification.is_running:
            worked |= self._certification.step()
        elif self._is_profiling:
            worked |= self._profiles.step()
            if fault := self._profiles.take_fault():
                self._fail(fault)
        # An audit is one of speculation's costs, so it must not slow the baseline.
        elif self._audit.has_work and not self._exposure.in_baseline:
            worked = True
            self._replay.make_way(self.engine, self._audit.pages_wanted)
            if fault := self._audit.step():
                self._fail(fault)
        worked = worked or self._replayed_round()
        if (now := time.monotonic()) >= self._looked_at + _LOOK_SECONDS:
            self._looked_at = now
            self._look()
            self._report()
        return worked

    @property
    def _is_certifying(self) -> bool:
        return self._certification is not None and self._certification.is_running

    @property
    def _rung(self) -> Rung:
        """What is true of live requests."""
        return Rung.TARGET_ONLY if self._is_certifying else self._ladder.rung

    @property
    def _refusal(self) -> str | None:
        return self._check_hardware() or self._profiles.refusal

    def _live_round(self) -> bool:
        engine, started = self.engine, time.monotonic()
        batch = min(len(engine.scheduler), engine.target.limits.max_batch)
        most_tokens = batch * (engine.target.settings.max_depth + 1)
        enabled = self._rung is Rung.ENABLED
        permit = self._exposure.permit(started, enabled=enabled, round_tokens=most_tokens)
        if not batch:
            self._last_round_end = None
            return False
        self._replay.make_way(engine)
        self._audit.make_way()
        counts = engine.scheduler.reused_tokens, engine.scheduler.preemptions
        round_ = engine.step(permit)
        ended = time.monotonic()
        if round_.drafts:
            self._last_speculative_round = _epoch_time(ended)
        self._exposure.record(round_, permit, self._last_round_end or started, ended)
        self._last_round_end = ended
        for output in round_.outputs:
            self._audit.record(output)
        if counts != (engine.scheduler.reused_tokens, engine.scheduler.preemptions):
            self._report()  # A client that has its reply finds these in the metrics.
        self._send(round_)
        self._answer_for(round_)
        self._watch.record(round_, ended)
        return True

    def _replayed_round(self) -> bool:
        profile = self._profiles.profile
        round_ = None if self._is_certifying else self._replay.step(self._rung, profile)
        if round_:
            self._answer_for(round_)
        return round_ is not None

    def _answer_for(self, round_: Round) -> None:
        if round_.fault:
            self._fail(round_.fault)
        elif round_.failure:
            _log.error("a round failed with %s", round_.failure)
            # What fails at K=0 too may be a request's own doing.
            self._holds.excuse(Reason.VERIFICATION_FAILED)

    def _submit(self, submit: Submit) -> None:
        for request in submit.requests:
            self._exposure.arrive(request.id, submit.arrived)
            try:
                self.engine.add(self._audit.select(request))
            except ValueError as error:
                _log.error("the engine refused a request: %s", error)
                self._audit.end(request.id)
                self._exposure.leave(request.id, time.monotonic())
                self._send(Round((Output(request.id, finish=Finish.ERROR),)))
            else:
                self._watch.arrive(request, submit.arrived, enabled=self._rung is Rung.ENABLED)

    def _follow_orders(self) -> None:
        goal = lowest(self._orders.goal(time.monotonic()), self._holds.ceiling)
        certify = self._orders.certify
        cut_short = self._is_certifying and goal.is_below(Rung.TARGET_ONLY)
        if self._certification and (certify != self._certifying or cut_short):
            self._certification.close()
            self._certification = self._certifying = None
        if self._is_certifying:
            return
        due = certify is not None and not self._certification
        unprofiled = self._profiles.is_due and not (due or self._refusal)
        profiling = unprofiled and (goal is Rung.ENABLED or self._profiles.is_quarantined)
        if due or self._refusal or unprofiled:
            goal = lowest(goal, Rung.TARGET_ONLY)
        while self._ladder.step_toward(goal):
            self._exposure.interrupt()
            self._watch.start_afresh()
            self._report()
        self._is_profiling = profiling and goal is self._ladder.rung is Rung.TARGET_ONLY
        if not self._is_profiling:
            self._profiles.stop()
        if due and goal is self._ladder.rung is Rung.TARGET_ONLY:
            target, prompts = self.engine.target, self._boot.certification_prompts
            peak = self._replay.built_in_loop if self._boot.bundle.speculates else None
            self._certification = Certification(
                target, self._ladder, prompts, self._tolerance, peak
            )
            self._certifying = certify
        if self._is_profiling or self._is_certifying:
            # Neither gets a turn until the measuring is over, so neither may keep its pages.
            self._replay.stop()
            self._audit.pause()

    def _look(self) -> None:
        obstacles = {
            Reason.PROFILE_REFUSED: self._refusal,
            Reason.PROPOSER_NOT_LOADED: self._ladder.load_error,
        }
        on_trial = self._orders.grant.mode is not Mode.ON
        self._watch.look(obstacles, enabled=self._rung is Rung.ENABLED, on_trial=on_trial)
        uneasy = self._watch.uneasy
        if remote := self._remote:
            if cause := remote.look(self._ladder, enabled=self._rung is Rung.ENABLED):
                self._disable(cause)
            uneasy |= remote.uneasy
        self._holds.lift(time.time(), uneasy)

    def _fail(self, fault: Fault) -> None:
        reason = REASONS[fault.kind]
        if reason in (Reason.CACHE_INVARIANT, Reason.AUDIT_MISMATCH):
            for engine in self._ladder.engines:  # They share pages.
                engine.recompute()
        self._disable(reason.cause(fault.message, fault.observed, fault.threshold))

    def _disable(self, cause: Cause) -> None:
        orders, engine, decision = self._orders, self.engine, self._decisions.cite()
        is_drill = isinstance(engine, DrilledEngine) and engine.fault == cause.reason_code
        cause = cause.replace(
            profile_generation=self._profiles.generation,
            controller_decision_id=decision["id"],
            controller_decision=decision,
            drill=is_drill or None,
        )
        number = orders.disable_count + 1
        disable = self._holds.take(
            cause, orders.triggers, number=number, rung=self._rung, now=time.time()
        )
        if disable is None:
            return
        self._disables.append(disable)
        log_release(engine.target.settings.release_id, number)
        self._orders = orders.disabled() if disable.lowers else orders.noted()
        if self._remote and disable.lowers:
            self._remote.client.enter(number)
        if cause.reason_code == Reason.PROFILE_DRIFTED:
            self._profiles.quarantine()
        self._follow_orders()
        self._report()

    def _spare_engine(self, profile: Profile | None) -> Engine:
        """With a controller of its own, so that what it replays teaches the live one nothing."""
        engine = Engine(self.engine.target, assembly.policy_of(self._boot.bundle))
        if profile is not None:
            engine.policy.seed(cell.point for cell in measurements_of(profile).rounds)
        return engine

    def _check_hardware(self) -> str | None:
        pinned = self._boot.bundle.runtime.hardware
        if pinned in (None, self._hardware):
            return None
        return f"the bundle is pinned to hardware {pinned}, and this is {self._hardware}"

    def _report(self) -> None:
        certification, scheduler = self._certification, self.engine.scheduler
        stopped = certification.obstacle if certification else None
        decision = self._decisions.latest()
        report = Report(
            release_id=self.engine.target.settings.release_id,
            boot_id=self._boot.boot_id,
            hardware=self._hardware,
            rung=self._rung,
            obstacle=self._ladder.obstacle or stopped or self._refusal or self._replay.obstacle,
            stamp=self._orders.stamp,
            disable_count=self._orders.disable_count,
            disables=tuple(self._disables),
            suspended_for=self._holds.suspended_for,
            last_speculative_round=self._last_speculative_round,
            profile_generation=self._profiles.generation,
            controller_decision_id=decision["id"],
            controller_decision=decision,
            meter=self._replay.meter(self._exposure.meter),
            pairs=(*self._exposure.take_pairs(), *self._replay.take_pairs()),
            receipt=certification.receipt if certification else None,
        )
        census = Census(
            free_pages=self.engine.target.pool.available,
            pages=self.engine.target.pool.size,
            cache_states=Counter(ledger.state.value for ledger in scheduler),
            preemptions=scheduler.preemptions,
            reused_tokens=scheduler.reused_tokens,
            audits=dict(self._audit.results),
            unready=dict(self._watch.readiness.counts),
            signals=self._watch.signals,
            remote=self._remote.tally if self._remote else None,
        )
        self._disables.clear()
        if (status := Status(report, census)) != self._status:
            self._status = status
            self._send(status)


def _epoch_time(monotonic: float) -> float:
    return time.time() - (time.monotonic() - monotonic)
