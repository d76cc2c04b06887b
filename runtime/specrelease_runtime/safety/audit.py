"""The live audit: the target alone scores a share of the requests that used drafts.

An audit costs one prefill of the request. It uses only spare pages, and never runs in a baseline
block, which it would slow. The tolerance is 0, unless the promise is `BoundedNumerical` or the
kernels are not row-invariant.
"""

import logging
import random
import time
from collections import Counter, deque
from collections.abc import Generator
from dataclasses import replace

from specrelease_pod.fault import Fault, describe
from specrelease_runtime.engine.request import Output, Request
from specrelease_runtime.engine.rescore import Transcript, rescore
from specrelease_runtime.engine.step import Engine

BUSY_TIME_SHARE = 0.05
"""The most of the engine's time that audits take while requests are waiting for it."""
_MOST_WAITING = 8
_log = logging.getLogger(__name__)


class Audit:
    def __init__(self, engine: Engine, percent: float, tolerance: float) -> None:
        self._engine = engine
        self._share = percent / 100
        self._tolerance = tolerance
        # Not the request's own seed, or a client could choose whether it is audited.
        self._random = random.Random()
        self._open: dict[int, Transcript] = {}
        self._waiting: deque[Transcript] = deque()
        self._scoring: Generator[bool, None, Fault | None] | None = None
        self._rest_until = 0.0
        self.results: Counter[str] = Counter()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    @property
    def pages_wanted(self) -> int:
        """What the next step would take from the pool."""
        if self._scoring or not self._waiting:
            return 0
        transcript = self._waiting[0]
        length = len(transcript.request.prompt) + len(transcript.tokens)
        return self._engine.target.pool.pages_for(length)

    def select(self, request: Request) -> Request:
        chosen = request.audited or self._random.random() < self._share
        if not request.may_speculate or not chosen:
            return request
        request = replace(request, audited=True)
        self._open[request.id] = Transcript(request)
        return request

    def record(self, output: Output) -> None:
        if transcript := self._open.get(output.request_id):
            transcript.extend(output)
            if output.finish:
                self.end(output.request_id)

    def end(self, request_id: int) -> None:
        transcript = self._open.pop(request_id, None)
        if not transcript or not transcript.accepted + transcript.rejected:
            return
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(transcript)
        else:
            self.results["skipped"] += 1

    def make_way(self) -> None:
        """Pause if the next round might need the pages."""
        if self._scoring and self._spare_pages() < 0:
            self.pause()

    def pause(self) -> None:
        """Give the pages back, and start again later."""
        if self._scoring:
            self._scoring.close()
            self._scoring = None

    def step(self) -> Fault | None:
        """At most one forward."""
        started, target = time.monotonic(), self._engine.target
        busy = len(self._engine.scheduler) > 0
        if not self._waiting or (busy and started < self._rest_until):
            return None
        if not self._scoring:
            if self._spare_pages() < self.pages_wanted:
                return None
            self._scoring = rescore(target, self._waiting[0], self._tolerance)
        fault: Fault | None = None
        try:
            next(self._scoring)
        except StopIteration as done:
            fault = done.value
            self._conclude("mismatch" if fault else "match")
        except Exception as error:  # Such as running out of memory, which is no verdict.
            _log.warning("an audit was skipped for %s", describe(error))
            self._conclude("skipped")
        self._rest_until = started + (time.monotonic() - started) / BUSY_TIME_SHARE
        return fault

    def _conclude(self, result: str) -> None:
        self._waiting.popleft()
        self._scoring = None
        self.results[result] += 1

    def _spare_pages(self) -> int:
        target = self._engine.target
        return target.pool.available - self._engine.scheduler.pages_wanted(
            target.settings.max_depth
        )
