"""Replayed traffic, for a release whose own is too thin to judge it by.

It runs only while no client waits, and by a clock of its own that stops while one does.
"""

import sys
import time
from collections.abc import Callable

from specrelease_api.blocks import Pair
from specrelease_api.control import Grant, Meter, Mode
from specrelease_api.ladder import Rung
from specrelease_api.outcomes import RequestOutcome
from specrelease_api.receipts import Profile
from specrelease_pod.fault import describe
from specrelease_pod.governor.exposure import Exposure
from specrelease_pod.governor.governor import toss
from specrelease_pod.governor.requests import RequestRecord
from specrelease_pod.records import Arrival
from specrelease_runtime.certify.closed_loop import ClosedLoop
from specrelease_runtime.engine.governed import GovernedEngine
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.link import Workload

_OF_CLIENTS = ("tokens", "speculated_tokens")


class GovernedLoop:
    """A closed loop under a grant of its own. No client waits, so a finish is an outcome."""

    def __init__(self, loop: ClosedLoop, exposure: Exposure) -> None:
        self.engine = loop.engine
        self._loop = loop
        self._exposure = exposure
        self._governed = GovernedEngine(loop.engine)

    def step(self, now: float, concurrency: int, *, enabled: bool) -> tuple[Round, float]:
        """One round, and when it ended."""
        exposure, governed = self._exposure, self._governed
        for request_id in self._loop.fill(concurrency):
            exposure.requests.arrive(Arrival(request_id, now))
        permit = exposure.permit(now, governed.batch, governed.depths, enabled=enabled)
        round_, record, departures = governed.step(permit, now)
        exposure.record_round(record)
        for departure in departures:
            if request := exposure.requests.depart(departure):
                outcome = RequestOutcome.FAILED if departure.failed else RequestOutcome.SERVED
                exposure.record_request(RequestRecord(outcome, request.arrived, record.end))
                exposure.trial.counts["replayed_requests"] += not departure.failed
        return round_, record.end


class Replayer:
    def __init__(self, ladder: Ladder, make_engine: Callable[[Profile | None], Engine]) -> None:
        self.workloads: dict[str | None, Workload] = {}
        """By path; the built-in one has none."""
        self._ladder = ladder
        self._make_engine = make_engine
        self._grant = Grant()
        self._loop: GovernedLoop | None = None
        self._exposure = _fresh_exposure()
        self._clock = 0.0
        self._failure: str | None = None

    @property
    def obstacle(self) -> str | None:
        return self._failure or (self._workload.problem if self._workload else None)

    def built_in_loop(self, profile: Profile) -> ClosedLoop | None:
        requests = self.workloads.get(None, Workload(None)).requests
        return ClosedLoop(self._make_engine(profile), requests) if requests else None

    def regrant(self, grant: Grant) -> None:
        if (grant.trial, grant.replay) != (self._grant.trial, self._grant.replay):
            self.stop()
            self._exposure, self._failure = _fresh_exposure(), None
        self._grant = grant
        if grant.replay:  # No client receives these tokens, so no exposure bounds them.
            self._exposure.regrant(grant.replace(allowance=sys.maxsize, holdback_percent=0))

    def step(self, rung: Rung, profile: Profile | None) -> Round | None:
        """One round, unless there is nothing to replay."""
        try:
            return None if self._failure else self._step(rung, profile)
        except Exception as error:  # The pod must outlive any fault in measuring.
            self._failure = f"the replay stopped with {describe(error)}"
            self.stop()
            return None

    def _step(self, rung: Rung, profile: Profile | None) -> Round | None:
        replay, workload = self._grant.replay, self._workload
        is_withheld = self._grant.mode is not Mode.OFF and rung is not Rung.ENABLED
        if replay is None or workload is None or not workload.requests or is_withheld:
            self.stop()
            return None
        if self._loop is None:
            loop = ClosedLoop(self._make_engine(profile), workload.requests)
            self._loop = GovernedLoop(loop, self._exposure)
            self._ladder.join(self._loop.engine)
        enabled = rung is Rung.ENABLED
        round_, self._clock = self._loop.step(self._clock, replay.concurrency, enabled=enabled)
        return round_

    def make_way(self, live: Engine, more_pages: int = 0) -> None:
        """Stop if the next live round might need its pages, or leave too few for an audit."""
        if self._loop is None:
            return
        wanted = live.scheduler.pages_wanted(live.target.settings.max_depth) + more_pages
        if wanted > live.target.pool.available:
            self.stop()

    def stop(self) -> None:
        """Give up every page. The next step starts with new requests."""
        if (loop := self._loop) is None:
            return
        self._loop = None
        self._exposure.interrupt()
        self._exposure.requests.forget()
        loop.engine.cancel_all()
        self._ladder.leave(loop.engine)

    def meter(self, live: Meter) -> Meter:
        """What clients sent and received stays as it was; the measurements are the replay's."""
        if self._grant.replay is None:
            return live
        counts = {name: getattr(live, name) for name in _OF_CLIENTS}
        return self._exposure.trial.meter.replace(**counts)

    def pop_pairs(self) -> list[Pair]:
        return self._exposure.trial.pop_pairs()

    @property
    def _workload(self) -> Workload | None:
        return self.workloads.get(self._grant.replay.workload) if self._grant.replay else None


def _fresh_exposure() -> Exposure:
    return Exposure(toss, lambda _: time.time())
