"""Whether speculation harms at peak: pairs of short blocks with the batch kept full."""

import random
import time

from specrelease_api.blocks import Block, Pair
from specrelease_api.receipts import Saturation
from specrelease_evidence.saturation import LEAST_PAIRS, is_enough
from specrelease_pod.permit import PermitMode
from specrelease_runtime.certify.bench import Steps
from specrelease_runtime.certify.closed_loop import ClosedLoop
from specrelease_runtime.engine.ledger import DECODING

_BLOCK_ROUNDS = 3
_MOST_SECONDS = 60.0
"""A noisy replay ends then, if it has the least pairs: every new release waits for it."""


class SaturationRun:
    def __init__(self, loop: ClosedLoop, give_up_at: float) -> None:
        self.failed_rounds = 0
        self._loop = loop
        self._give_up_at = give_up_at
        self._concurrency = loop.engine.target.limits.max_batch

    def measure(self) -> Steps[Saturation | None]:
        pairs: list[Pair] = []
        ends_at = time.monotonic() + _MOST_SECONDS
        while len(pairs) < LEAST_PAIRS or (time.monotonic() < ends_at and not is_enough(pairs)):
            blocks = {}
            for mode in random.sample((PermitMode.ON, PermitMode.OFF), 2):
                blocks[mode] = yield from self._block(mode)
            if self._must_stop:
                break
            speculative, baseline = blocks[PermitMode.ON], blocks[PermitMode.OFF]
            pairs.append(Pair(ended_at=time.time(), speculative=speculative, baseline=baseline))
        if len(pairs) < LEAST_PAIRS:
            return None
        return Saturation(concurrency=self._concurrency, pairs=tuple(pairs))

    @property
    def _must_stop(self) -> bool:
        return bool(self.failed_rounds) or time.monotonic() > self._give_up_at

    def _block(self, mode: PermitMode) -> Steps[Block]:
        """Prompts are read first and off the clock: in so short a block one would swamp it."""
        self._loop.fill(self._concurrency)
        while self._is_reading_prompts() and not self._must_stop:
            yield from self._round(PermitMode.OFF)
        yield from self._round(mode)  # The washout, in which a draft model catches up.
        seconds, tokens, request_seconds = 0.0, 0, 0.0
        for _ in range(_BLOCK_ROUNDS):
            requests, made, took = yield from self._round(mode)
            seconds, tokens = seconds + took, tokens + made
            request_seconds += requests * took
        return Block(seconds=seconds, tokens=tokens, request_seconds=request_seconds)

    def _is_reading_prompts(self) -> bool:
        """A request that finds no pages waits for another to end, and is not waited for here."""
        engine = self._loop.engine
        waiting = [it for it in engine.scheduler if it.state not in DECODING]
        has_room = engine.scheduler.pages_wanted(0) <= engine.target.pool.available
        return any(has_room or it.table.pages for it in waiting)

    def _round(self, mode: PermitMode) -> Steps[tuple[int, int, float]]:
        """The requests that it served, their tokens and its time."""
        if self._must_stop:
            return 0, 0, 0.0
        round_ = self._loop.engine.step(mode)
        self.failed_rounds += round_.failure is not None
        yield round_.rows > 0
        return len(round_.outputs), round_.tokens, round_.seconds
