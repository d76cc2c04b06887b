"""Watches a stock engine for a hang, from outside: by its replies, its health and its counters.

A stock engine that answers but exports no token counters is never taken for hung. One that is slow
to answer `/health` passes its probes while it has requests to generate for and has not hung.
SGLang's `/health` is set to generate no token.
"""

import asyncio
import contextlib
import logging
import re

from specrelease_api.outcomes import RequestOutcome
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.serving.hang import Pulse, until_hung

# The engine's own series, which have a prefix, of tokens and of its cache. Scrapes move the rest.
_OF_WORK = re.compile(r"^\w+:\w*(?:token|decode|usage).*", re.MULTILINE)
_RETRY_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Watchdog:
    def __init__(self, engine: StockEngine, seconds: float) -> None:
        self._engine = engine
        self._seconds = seconds
        self._counters: list[str] = []

    async def run(self) -> None:
        """The kubelet restarts the engine's container alone, so the agent outlives each hang."""
        while True:
            why = await until_hung(self._feel, self._seconds)
            _log.error("%s", why)
            self._engine.give_up(why)
            while not await self._generates():  # noqa: ASYNC110
                await asyncio.sleep(_RETRY_SECONDS)
            _log.info("the engine answers again")
            self._engine.hang = None

    async def _feel(self) -> Pulse:
        engine = self._engine
        if engine.pop_progress():
            return Pulse.PROGRESS
        if not engine.has_work:
            return Pulse.IDLE
        # A reply that is not streamed shows nothing until it is whole.
        paths = engine.driver.health_path, engine.driver.metrics_path
        health, metrics = await asyncio.gather(*(engine.get(it, self._seconds / 3) for it in paths))
        if engine.pop_progress():
            return Pulse.PROGRESS
        if metrics is None:
            # llama.cpp gives its metrics only between two steps.
            return Pulse.IN_A_STEP if health else Pulse.NONE
        before, self._counters = self._counters, _OF_WORK.findall(metrics.text)
        # With no counters, nothing tells a long reply from none.
        return Pulse.ALIVE if before and before == self._counters else Pulse.PROGRESS

    async def _generates(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                request = {"prompt": "Hello", "max_tokens": 1}
                reply, _ = await self._engine.ask("/v1/completions", request)
                return reply.ending.outcome is not RequestOutcome.FAILED
        return False
