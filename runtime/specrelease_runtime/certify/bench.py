"""An engine for certification's own requests. It shares the target with live traffic.

Everything here is a generator that yields after each round, so that live rounds go on in between:
True if it did some work, and False if it is waiting.
"""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TypeVar

from specrelease_pod.depth.policies import Fixed
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.rescore import Transcript
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.engine.target import LoadedTarget

_T = TypeVar("_T")
Steps = Generator[bool, None, _T]

# Far below any live request's, since the two share a proposer.
REQUEST_IDS = itertools.count(-(2**62))


class Bench:
    def __init__(self, target: LoadedTarget) -> None:
        self._policy = Fixed(0)
        self.engine = Engine(target, self._policy)
        self.seconds = 0.0
        """The time of its own rounds alone."""
        self.failed_rounds = 0
        self._transcripts: dict[int, Transcript] = {}

    @property
    def is_busy(self) -> bool:
        return len(self.engine.scheduler) > 0

    def start(self, requests: Sequence[Request]) -> list[Transcript]:
        transcripts = [Transcript(replace(it, id=next(REQUEST_IDS))) for it in requests]
        for transcript in transcripts:
            self._transcripts[transcript.request.id] = transcript
            self.engine.add(transcript.request)
        return transcripts

    def round(self, depth: int) -> Steps[None]:
        self._policy.depth = depth
        # As on live traffic, nothing speculates after a fault.
        speculates = depth and not self.failed_rounds
        round_ = self.engine.step(PermitMode.ON if speculates else PermitMode.OFF)
        self.seconds += round_.seconds
        self.failed_rounds += round_.failure is not None
        for output in round_.outputs:
            self._transcripts[output.request_id].extend(output)
        yield round_.rows > 0

    def finish(self, depth: int) -> Steps[None]:
        while self.is_busy:
            yield from self.round(depth)

    def clear(self) -> None:
        self.engine.cancel_all()
        self._transcripts.clear()
