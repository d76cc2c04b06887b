"""What the engine process does between live rounds: certify, profile, audit and replay.

All of them share the target's pages with clients, and give way to them.
"""

from collections.abc import Callable

from specrelease_api.ladder import Rung, lowest
from specrelease_api.receipts import Profile
from specrelease_pod.fault import Fault
from specrelease_runtime import assembly
from specrelease_runtime.certify.certification import Certifier
from specrelease_runtime.certify.keeper import ProfileKeeper
from specrelease_runtime.certify.replay import Replayer
from specrelease_runtime.certify.surface import measurements_of
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.link import EngineStart
from specrelease_runtime.safety.audit import Audit


class Chores:
    def __init__(self, boot: EngineStart, engine: Engine, ladder: Ladder) -> None:
        self._boot = boot
        self._engine = engine
        self._ladder = ladder
        self._tolerance = assembly.tolerance_of(boot.bundle, engine.target)
        self.audit = Audit(engine, assembly.audit_percent_of(boot.bundle), self._tolerance)
        self.profiles = ProfileKeeper(engine, ladder)
        self.replay = Replayer(ladder, self._spare_engine)
        self.certification: Certifier | None = None
        self._certifying: str | None = None
        self._is_profiling = False
        self._wrong_hardware = self._check_hardware()

    @property
    def is_certifying(self) -> bool:
        return self.certification is not None and self.certification.is_running

    @property
    def refusal(self) -> str | None:
        """Why this pod may not speculate at all."""
        return self._wrong_hardware or self.profiles.refusal

    @property
    def obstacle(self) -> str | None:
        stopped = self.certification.obstacle if self.certification else None
        return stopped or self.refusal or self.replay.obstacle

    def follow(self, goal: Rung, certify: str | None, move_to: Callable[[Rung], None]) -> None:
        """Moves toward the goal, but no higher than TARGET_ONLY while measuring is due."""
        cut_short = self.is_certifying and goal.is_below(Rung.TARGET_ONLY)
        if self.certification and (certify != self._certifying or cut_short):
            self.certification.close()
            self.certification = self._certifying = None
        if self.is_certifying:
            return
        due = certify is not None and not self.certification
        unprofiled = self.profiles.is_due and not (due or self.refusal)
        profiling = unprofiled and (goal is Rung.ENABLED or self.profiles.is_quarantined)
        if due or self.refusal or unprofiled:
            goal = lowest(goal, Rung.TARGET_ONLY)
        move_to(goal)
        is_there = goal is self._ladder.rung is Rung.TARGET_ONLY
        self._is_profiling = profiling and is_there
        if not self._is_profiling:
            self.profiles.stop()
        if due and is_there:
            self.certification, self._certifying = self._begin_certification(), certify
        if self._is_profiling or self.is_certifying:
            # Neither gets a turn until the measuring is over, so neither may keep its pages.
            self.replay.stop()
            self.audit.pause()

    def make_way(self) -> None:
        """For a live round."""
        self.replay.make_way(self._engine)
        self.audit.make_way()

    def step(self, *, in_baseline: bool) -> tuple[bool, Fault | None]:
        """At most one round of the most pressing chore. Whether it worked, and what it found."""
        if self.certification and self.certification.is_running:
            return self.certification.step(), None
        if self._is_profiling:
            return self.profiles.step(), self.profiles.pop_fault()
        # An audit is one of speculation's costs, so it must not slow the baseline.
        if self.audit.has_work and not in_baseline:
            self.replay.make_way(self._engine, self.audit.pages_wanted)
            return True, self.audit.step()
        return False, None

    def replay_round(self) -> Round | None:
        """For when there is nothing else to do."""
        if self.is_certifying:
            return None
        return self.replay.step(self._ladder.rung, self.profiles.profile)

    def _begin_certification(self) -> Certifier:
        target, prompts = self._engine.target, self._boot.certification_prompts
        peak = self.replay.built_in_loop if self._boot.bundle.speculates else None
        return Certifier(target, self._ladder, prompts, self._tolerance, peak)

    def _spare_engine(self, profile: Profile | None) -> Engine:
        """With a controller of its own, so that what it replays teaches the live one nothing."""
        engine = Engine(self._engine.target, assembly.policy_of(self._boot.bundle))
        if profile is not None:
            engine.policy.seed(cell.point for cell in measurements_of(profile).rounds)
        return engine

    def _check_hardware(self) -> str | None:
        pinned = self._boot.bundle.runtime.hardware
        found = self._engine.target.model.kernels.hardware_class
        if pinned in (None, found):
            return None
        return f"the bundle is pinned to hardware {pinned}, and this is {found}"
