"""The agent: it takes directives, and says what is true of its engine."""

import asyncio
import logging
import time
from pathlib import Path

from specrelease_api.bundle import release_id
from specrelease_api.control import Directive
from specrelease_api.pod import HOOK_FILE
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.live.steering import LiveSteering
from specrelease_pod.agent.metrics import AgentMetrics
from specrelease_pod.agent.relay import Relay
from specrelease_pod.agent.replies import Reply
from specrelease_pod.agent.restart import RestartSteering
from specrelease_pod.agent.watchdog import Watchdog
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.state import PodState
from specrelease_pod.serving import background
from specrelease_pod.serving.config import Config

_TICK_SECONDS = 0.1
_log = logging.getLogger(__name__)


class Agent:
    def __init__(
        self, config: Config, engine: StockEngine, *, speculative: bool, shim: Path | None = None
    ) -> None:
        """`shim` is the folder that it shares with its engine's shim, if that has one."""
        disables = Disables(config.control.state_folder if shim and config.control else None)
        self.engine = engine
        self.state = PodState(release_id(config.bundle), disables)
        self.relay = Relay(config, engine, lambda: self.steering.arrive())
        self.metrics = AgentMetrics()
        parts = config.bundle, engine, self.state, self.relay
        self.steering: LiveSteering | RestartSteering = (
            LiveSteering(*parts, disables.stored, shim)
            if shim
            else RestartSteering(*parts, speculative=speculative)
        )
        self._control = config.control
        self._watchdog = Watchdog(engine, config.hang_seconds)

    @property
    def takes_requests(self) -> bool:
        return self.steering.takes_requests

    def obey(self, directive: Directive) -> None:
        self.steering.obey(directive)
        if directive.seen:
            self.metrics.requests.limit(directive.latency_limits)

    async def run(self) -> None:
        while not await self.engine.is_healthy():  # noqa: ASYNC110
            await asyncio.sleep(2 * _TICK_SECONDS)
        _log.info("the engine has loaded")
        work = {"following orders": self._follow_orders(), "the watchdog": self._watchdog.run()}
        await background.until_one_ends({**self.steering.background_work(), **work})

    async def _follow_orders(self) -> None:
        while True:
            self.state.open_streams = self.relay.open_requests
            self.steering.tick()
            await asyncio.sleep(_TICK_SECONDS)

    async def drained(self) -> None:
        began = time.monotonic()
        while not self.relay.is_quiet(since=began) or self._is_in_hook():  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)

    def _is_in_hook(self) -> bool:
        return self._control is not None and (self._control.state_folder / HOOK_FILE).exists()

    def count(self, reply: Reply) -> None:
        self.engine.note(reply)
        self.state.outcomes[reply.ending.outcome] += 1
        self.metrics.observe(reply)
        self.steering.count(reply)
