"""The operator's part, for a server that has none: it enables speculation and keeps latches."""

from collections.abc import Callable

from specrelease_api.control import Directive, Grant, Mode, Report, Seen
from specrelease_api.ladder import Rung, highest, lowest
from specrelease_pod.control.state import PodState
from specrelease_pod.serving.config import Config


class Standalone:
    def __init__(self, state: PodState, obey: Callable[[Directive], None], config: Config) -> None:
        self._state = state
        self._obey = obey
        self._triggers = config.triggers
        self._profile = config.profile
        self._drafters = config.drafters
        self._rung = Rung.ENABLED
        self._is_latched_for_real = False
        self._sequence = 0

    def enable(self) -> None:
        self._rung = Rung.ENABLED
        self._direct()

    def end_drill(self) -> None:
        """There is no retry without a cluster, so a latch that only a drill set goes with it."""
        if self._rung is not Rung.ENABLED and not self._is_latched_for_real:
            self.enable()

    def keep_latches(self, report: Report) -> None:
        for disable in report.disables:
            if disable.latches:
                rung = highest(self._triggers.rung_for(disable.cause), Rung.UNLOADED)
                self._rung = lowest(self._rung, rung)
                self._is_latched_for_real |= not disable.cause.drill
        if report.disables:
            self._direct()

    def _direct(self) -> None:
        state = self._state
        self._sequence += 1
        directive = Directive(
            sequence=self._sequence,
            release_id=state.release_id,
            rung=self._rung,
            seen=Seen(boot_id=state.boot_id, disable_count=state.report.disable_count),
            grant=Grant(mode=Mode.ON),
            triggers=self._triggers,
            profile=self._profile,
            drafters=self._drafters,
        )
        state.admit(directive)
        self._obey(directive)
