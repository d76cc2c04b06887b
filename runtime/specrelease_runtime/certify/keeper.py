"""Which profile a pod runs on: the one that it was given, or else one that it measures."""

import logging

from specrelease_api.bundle import abbreviate, digest_of
from specrelease_api.ladder import Trigger
from specrelease_api.reasons import REASONS
from specrelease_api.receipts import Profile
from specrelease_pod.fault import Fault, describe
from specrelease_runtime.certify.bench import Steps
from specrelease_runtime.certify.profiler import Grid, Profiler
from specrelease_runtime.certify.surface import ProfileError, Samples, read_profile
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.kernels.build import kernel_build
from specrelease_runtime.ladder import Ladder

_log = logging.getLogger(__name__)


class ProfileKeeper:
    def __init__(self, engine: Engine, ladder: Ladder) -> None:
        self.profile: Profile | None = None
        """The one in use."""
        self.generation: str | None = None
        """Names the profile in use, or the quarantined one until it has been replaced."""
        self.refusal: str | None = None
        self.is_quarantined = False
        self._engine = engine
        self._ladder = ladder
        target = engine.target
        self._key = target.model.kernels.hardware_class, kernel_build(), target.settings.identity
        self._given: Profile | None = None
        self._measuring: tuple[Profiler, Steps[Samples]] | None = None
        self._fault: Fault | None = None

    @property
    def is_due(self) -> bool:
        """Whether a profile must be measured before the pod speculates."""
        lacking = self._engine.policy.needs_profile and self.generation is None
        return (lacking or self.is_quarantined) and not self.refusal

    def adopt(self, profile: Profile | None) -> None:
        """Being given the same one again does not lift its quarantine."""
        if profile == self._given:
            return
        self.stop()
        self._given, self.generation, self.refusal = profile, None, None
        self.profile, self.is_quarantined = None, False
        self._engine.policy.seed(None)
        try:
            if profile:
                self._install(profile)
        except ProfileError as error:
            self.refusal = str(error)

    def quarantine(self) -> None:
        """The profile no longer describes this pod, so it decides nothing more."""
        self.profile, self.is_quarantined = None, True
        self._engine.policy.seed(None)

    def step(self) -> bool:
        """One round of measuring. Call it while one is due and the proposer is loaded."""
        if self._measuring is None:
            profiler = Profiler(self._engine.target, Grid.short(self._engine.target))
            self._measuring = profiler, profiler.beside(self._ladder)
        profiler, steps = self._measuring
        try:
            is_running = next(steps, None) is not None
            # Running out of memory at some shape only ends the support there.
            if profiler.fault and REASONS[profiler.fault.kind].trigger is Trigger.CORRECTNESS:
                self._fault = profiler.fault
                steps.close()
            elif is_running:
                return True
        except Exception as error:  # Live requests must outlive any fault in measuring.
            profiler.failure = describe(error)
        self._measuring = None
        if profiler.failure:
            _log.error("profiling stopped early: %s", profiler.failure)
        # Live requests held every page, so try again when they have moved on.
        elif not profiler.samples and len(self._engine.scheduler):
            return False
        self._install(profiler.profile())
        return True

    def pop_fault(self) -> Fault | None:
        """A correctness fault that measuring met, which counts as one on live traffic does."""
        fault, self._fault = self._fault, None
        return fault

    def stop(self) -> None:
        """Give up a measurement under way, and its pages."""
        if self._measuring:
            self._measuring[1].close()
            self._measuring = None

    def _install(self, profile: Profile) -> None:
        points = read_profile(profile, *self._key)
        self.generation, self.is_quarantined = abbreviate(digest_of(profile.to_json())), False
        self.profile = profile
        self._engine.policy.seed(points, self.generation)
