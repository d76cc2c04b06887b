"""How far down a pod holds itself after its own disables, and for how long. Pure logic."""

from collections.abc import Collection, Iterable

from pydantic import Field, NonNegativeInt

from specrelease_api.backoff import hold_for
from specrelease_api.control import POD_COUNT, Directive, LocalDisable
from specrelease_api.ladder import Cause, Rung, Scope, Trigger, highest, lowest
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_api.wire import Value

_OF_THE_POD = (Reason.PROFILE_REFUSED, Reason.PROPOSER_NOT_LOADED)


class StoredDisables(Value):
    """What a pod remembers of its disables when its container restarts."""

    disable_count: NonNegativeInt = Field(0, alias=POD_COUNT)
    disables: tuple[LocalDisable, ...] = ()
    """Those that the operator has not yet seen."""
    last_of_each_reason: tuple[LocalDisable, ...] = ()
    """Oldest first, whether seen or not."""

    @property
    def unseen_latch(self) -> LocalDisable | None:
        return next((it for it in reversed(self.disables) if it.latches), None)


class Holds:
    def __init__(
        self, boot_id: str, history: Iterable[LocalDisable], latch: LocalDisable | None = None
    ) -> None:
        """`history` is the last disable of each reason, so a restart shortens no back-off."""
        self._boot_id = boot_id
        self._last = {it.cause.reason_code: it for it in history if it.until}
        self._suspensions = dict(self._last)
        self._latch = latch

    @property
    def suspended_for(self) -> str | None:
        return next(iter(self._suspensions), None)

    @property
    def ceiling(self) -> Rung:
        rung = self._latch.state_after if self._latch else Rung.ENABLED
        for suspension in self._suspensions.values():
            rung = lowest(rung, suspension.state_after)
        return rung

    def impose(
        self, cause: Cause, triggers: Triggers, *, number: int, rung: Rung, now: float
    ) -> LocalDisable | None:
        """The disable that follows from a cause. None if the pod already holds itself for it."""
        disable = LocalDisable(
            number=number,
            time=now,
            scope=Scope.REQUEST,
            cause=cause,
            state_before=rung,
            state_after=lowest(rung, Rung.TARGET_ONLY),
        )
        if cause.trigger is Trigger.READINESS:
            is_of_the_pod = cause.reason_code in _OF_THE_POD
            return disable.replace(scope=Scope.POD) if is_of_the_pod else disable
        if cause.trigger is Trigger.CORRECTNESS:
            if self._latch and self._latch.cause.trigger is Trigger.CORRECTNESS:
                return None
            return self._latched(disable)
        if self._latch or cause.reason_code in self._suspensions:
            return None
        return self._suspended(disable, triggers)

    def lift(self, now: float, uneasy: Collection[str]) -> None:
        """A suspension ends once its back-off has, and its reading is well clear of the limit."""
        for code, suspension in list(self._suspensions.items()):
            if now >= (suspension.until or 0) and code not in uneasy:
                del self._suspensions[code]

    def excuse(self, reason: Reason) -> None:
        """It was not speculation's doing, so it does not count toward a latch."""
        self._last.pop(reason, None)

    def hand_over(self, directive: Directive) -> None:
        """A latch is the operator's once it has stored the cause and holds the pod down itself.

        So no directive raises the pod by oversight: only a retry, which comes later, can.
        """
        latch, seen = self._latch, directive.seen
        if not latch or not seen or seen.boot_id != self._boot_id:
            return
        if seen.disable_count >= latch.number and directive.rung.is_below(Rung.DRAINING):
            self._latch = None

    def _suspended(self, disable: LocalDisable, triggers: Triggers) -> LocalDisable:
        code = disable.cause.reason_code
        last = self._last.get(code)
        history = (last.occurrence, disable.time - (last.until or 0)) if last else ()
        hold = hold_for(disable.cause, triggers, *history)
        rung = lowest(disable.state_after, highest(hold.rung, Rung.UNLOADED))
        disable = disable.replace(cause=hold.cause, occurrence=hold.occurrence, state_after=rung)
        if hold.seconds is None:
            return self._latched(disable)
        disable = disable.replace(scope=Scope.POD, until=disable.time + hold.seconds)
        self._last[code] = self._suspensions[code] = disable
        return disable

    def _latched(self, disable: LocalDisable) -> LocalDisable:
        self._last.pop(disable.cause.reason_code, None)
        self._latch = disable.replace(scope=Scope.RELEASE)
        return self._latch
