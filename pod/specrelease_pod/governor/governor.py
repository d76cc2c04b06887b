"""The governor: directives and an engine's records go in; permits, disables and reports come out.

It does no I/O and knows no engine. Whoever runs it asks for a permit, hands it each record, lets it
look at the signals now and then, and moves the engine toward its goal.

It owns the pod's goal on the ladder, grants and fencing, blocks and pairs, the token budget, the
triggers and the holdback. What passes between it and an engine is frozen data with no prompt or
output in it: see `permit`, `records` and `fault`. The built-in engine's supervisor runs it, and for
vLLM the agent does (`agent.live.steering`). Under Restart an engine takes no permits, and
`agent.restart` uses only the orders and the meter.
"""

import random
import time
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from specrelease_api.control import Directive, LocalDisable, Mode, Report
from specrelease_api.ladder import Cause, Rung, Trigger, lowest
from specrelease_api.reasons import REASONS, Reason
from specrelease_pod.depth.signals import Signals
from specrelease_pod.fault import Fault
from specrelease_pod.governor.exposure import Exposure
from specrelease_pod.governor.holds import Holds, StoredDisables
from specrelease_pod.governor.orders import Orders
from specrelease_pod.governor.requests import RequestRecord
from specrelease_pod.governor.triggers import ArmedTriggers
from specrelease_pod.governor.triggers.readiness import ReadinessCounts
from specrelease_pod.permit import Permit
from specrelease_pod.records import Arrival, Departure, RoundRecord

Record = RoundRecord | Arrival | Departure | RequestRecord | Fault


class Clock(Protocol):
    """As the module `time` is. Back-offs are on the wall clock, so that they outlast a restart."""

    def monotonic(self) -> float: ...

    def time(self) -> float: ...


def toss() -> bool:
    return random.random() < 0.5


class Governor:
    def __init__(
        self,
        boot_id: str,
        stored: StoredDisables,
        clock: Clock = time,
        coin: Callable[[], bool] = toss,
        *,
        is_sliced: bool = True,
    ) -> None:
        """Blocks are sliced unless the proposer guesses worse for tokens that it has missed."""
        self.orders = Orders(boot_id, stored.disable_count)
        self.rung = Rung.UNLOADED
        """What the engine has confirmed of live requests."""
        self._clock = clock
        self._holds = Holds(boot_id, stored.last_of_each_reason, stored.unseen_latch)
        self._exposure = Exposure(coin, self._epoch_time, is_sliced=is_sliced)
        self._triggers = ArmedTriggers(self.orders.triggers)
        self._readiness = ReadinessCounts()
        self._last_speculation: float | None = None

    def permit(self, batch: int, depths: tuple[int, ...]) -> Permit:
        """For the next round. `depths` are the most that the engine would draft, by batch size."""
        now, until = self._clock.monotonic(), self.orders.expires_at
        enabled = self.rung is self.orders.rung is self._holds.ceiling is Rung.ENABLED
        enabled = enabled and (until is None or now < until)
        return self._exposure.permit(now, batch, depths, enabled=enabled, until=until)

    def record(self, record: Record) -> LocalDisable | None:
        match record:
            case RoundRecord():
                self._exposure.record_round(record)
                self._triggers.record_round(record)
                if any(it.drafted for it in record.requests):
                    self._last_speculation = self._epoch_time(record.end)
            case Arrival():
                self._exposure.requests.arrive(record)
                self._triggers.arrive(record)
            case Departure():
                request = self._exposure.requests.depart(record)
                return self.disable(self._triggers.depart(record, request))
            case RequestRecord():
                self._exposure.record_request(record)
            case Fault(kind, message, observed, threshold):
                return self.disable(REASONS[kind].cause(message, observed, threshold))
        return None

    def look(self, signals: Signals, uneasy: Collection[Reason] = ()) -> LocalDisable | None:
        """At what changes too slowly for every round. `uneasy` suspensions do not lift yet."""
        disable = None
        if self.rung is Rung.ENABLED:
            on_trial = self.orders.grant.mode is not Mode.ON
            disable = self.disable(self._triggers.read(signals, on_trial=on_trial))
        self._holds.lift(self._clock.time(), {*uneasy, *self._triggers.uneasy(signals)})
        return disable

    def disable(self, cause: Cause | None) -> LocalDisable | None:
        """Every disable is made here. None if the pod already holds itself for the cause."""
        orders = self.orders
        if cause and cause.trigger is Trigger.READINESS:
            window = orders.triggers.readiness.window_seconds
            cause = self._readiness.count(cause, now=self._clock.monotonic(), window=window)
        if cause is None:
            return None
        number, now = orders.disable_count + 1, self._clock.time()
        disable = self._holds.impose(cause, orders.triggers, number=number, rung=self.rung, now=now)
        if disable and disable.lowers:
            self.orders = orders.disabled()
            self._start_afresh()
        elif disable:
            self.orders = orders.noted()
        return disable

    def excuse(self, reason: Reason) -> None:
        """It was not speculation's doing, so it does not count toward a latch."""
        self._holds.excuse(reason)

    def direct(self, directive: Directive, received_at: float) -> None:
        self.orders = orders = self.orders.directed(directive, received_at)
        self._holds.hand_over(directive)
        if orders.triggers != self._triggers.settings:
            self._triggers = ArmedTriggers(orders.triggers)
        grant = orders.grant
        spares_clients = grant.replay is not None and grant.mode is not Mode.ON
        self._exposure.regrant(grant.replace(mode=Mode.OFF) if spares_clients else grant)

    @property
    def goal(self) -> Rung:
        """Where the engine should be. Permits are OFF from the moment that this is lower."""
        return lowest(self.orders.goal(self._clock.monotonic()), self._holds.ceiling)

    def confirm(self, rung: Rung) -> None:
        if rung is not self.rung:
            self.rung = rung
            self._start_afresh()

    @property
    def in_baseline(self) -> bool:
        return self._exposure.in_baseline

    @property
    def unready(self) -> Mapping[str, int]:
        """How often each reason of readiness has come, whether or not it was told."""
        return dict(self._readiness.counts)

    def report(self, release_id: str) -> Report:
        """The governor's part of it, with the pairs that are new."""
        return Report(
            release_id=release_id,
            boot_id=self.orders.boot_id,
            rung=self.rung,
            stamp=self.orders.stamp,
            disable_count=self.orders.disable_count,
            suspended_for=self._holds.suspended_for,
            last_speculative_round=self._last_speculation,
            meter=self._exposure.trial.meter,
            pairs=tuple(self._exposure.trial.pop_pairs()),
        )

    def _start_afresh(self) -> None:
        """What a pod saw at another rung, or what led to one disable, is no evidence."""
        self._exposure.interrupt()
        self._triggers = ArmedTriggers(self.orders.triggers)

    def _epoch_time(self, monotonic: float) -> float:
        return self._clock.time() - (self._clock.monotonic() - monotonic)
