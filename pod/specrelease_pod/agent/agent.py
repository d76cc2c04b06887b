"""The agent: it takes directives, and says what is true of its engine."""

import asyncio
import logging
import math
import time

from specrelease_api.agent import AgentReport, Probe
from specrelease_api.bundle import release_id
from specrelease_api.control import Directive, Report
from specrelease_api.ladder import Rung
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.metrics import AgentMetrics
from specrelease_pod.agent.probe import probe
from specrelease_pod.agent.relay import Relay
from specrelease_pod.agent.replay import StockReplay
from specrelease_pod.agent.replies import Reply
from specrelease_pod.agent.watchdog import Watchdog
from specrelease_pod.control.disables import Disables
from specrelease_pod.control.state import PodState
from specrelease_pod.governor import turns
from specrelease_pod.governor.clock_blocks import ClockBlocks
from specrelease_pod.governor.orders import Orders
from specrelease_pod.serving import background
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.listening import QUIET_SECONDS

_TICK_SECONDS = 0.1
_PROBE_AGAIN_SECONDS = 30
_log = logging.getLogger(__name__)


class Agent:
    def __init__(self, config: Config, engine: StockEngine, *, speculative: bool) -> None:
        self.engine = engine
        self.state = PodState(release_id(config.bundle), Disables(None))
        self.relay = Relay(config, engine, self._on_arrival)
        self.metrics = AgentMetrics()
        self.takes_requests = False
        self._speculative = speculative
        self._hardware = config.bundle.runtime.engine
        self._orders = Orders(self.state.boot_id, disable_count=0)
        self._blocks = ClockBlocks(speculative=speculative)
        self._replay = StockReplay(engine, self._may_replay, self._on_replayed)
        self._probing: asyncio.Task[None] | None = None
        self._probed: Probe | None = None
        self._probe_problem: str | None = None
        self._probe_at = 0.0
        self._watchdog = Watchdog(engine, config.hang_seconds)
        self._left_at = -math.inf
        self._last_speculation: float | None = None

    def obey(self, directive: Directive) -> None:
        before, self._orders = self._orders, self._orders.directed(directive, time.monotonic())
        if self._orders.certify != before.certify:
            if self._probing:
                self._probing.cancel()
            self._probing = self._probed = self._probe_problem = None
            self._probe_at = 0.0
        if directive.seen:
            self.metrics.requests.limit(directive.latency_limits)
        self._blocks.regrant(self._orders.grant, time.time())

    async def run(self) -> None:
        while not await self.engine.is_healthy():  # noqa: ASYNC110
            await asyncio.sleep(2 * _TICK_SECONDS)
        _log.info("the engine has loaded")
        await background.until_one_ends(
            {"following orders": self._follow_orders(), "the watchdog": self._watchdog.run()}
        )

    async def _follow_orders(self) -> None:
        while True:
            self._tick()
            await asyncio.sleep(_TICK_SECONDS)

    async def drained(self) -> None:
        began = time.monotonic()
        while not self._is_quiet(since=began):  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)

    def _tick(self) -> None:
        orders, blocks, now = self._orders, self._blocks, time.monotonic()
        goal = orders.goal(now)
        blocks.advance(time.time())
        self._decide_turn(goal, now)
        if orders.certify and not self._probing and now >= self._probe_at:
            self._probing = background.start("the probe", self._probe(), self._probe_later)
        replays = goal is Rung.ENABLED or not self._speculative
        self._replay.follow(orders.grant if replays else None)

        quiet = self._is_quiet(since=self._left_at + turns.LAG_SECONDS)
        self.state.open_streams = self.relay.open_requests
        report = Report(
            release_id=self.state.release_id,
            boot_id=self.state.boot_id,
            hardware=self._hardware,
            rung=turns.rung_of(goal, speculative=self._speculative, quiet=quiet),
            stamp=orders.stamp,
            obstacle=self.engine.hang or self._probe_problem or self._replay.problem,
            last_speculative_round=self._last_speculation,
            meter=blocks.trial.meter,
            pairs=tuple(blocks.trial.pop_pairs()),
            agent=AgentReport(withheld=not self.takes_requests, probe=self._probed),
        )
        self.state.confirm(report)

    async def _probe(self) -> None:
        """An engine that was only restarting must not keep its bundle from being certified."""
        while not self._probed or None in self._probed.answers:
            await asyncio.sleep(_PROBE_AGAIN_SECONDS if self._probed else 0)
            self._probed = await probe(self.engine)
            self._probe_problem = None

    def _probe_later(self, problem: str) -> None:
        self._probing, self._probe_problem = None, problem
        self._probe_at = time.monotonic() + _PROBE_AGAIN_SECONDS

    def _decide_turn(self, goal: Rung, now: float) -> None:
        blocks, was_in = self._blocks, self.takes_requests
        self.takes_requests = not self._speculative or turns.takes_requests(
            self._orders.grant,
            goal,
            in_turn=was_in,
            spent=blocks.trial.meter.speculated_tokens
            + self.relay.open_requests * blocks.mean_tokens,
            washout_seconds=blocks.washout_seconds,
        )
        if self.takes_requests != was_in:
            _log.info("taking requests" if self.takes_requests else "leaving the traffic")
        if self.takes_requests:
            self._left_at = now
        elif not self._orders.grant.replay:
            blocks.interrupt()

    def _is_quiet(self, since: float) -> bool:
        """Proxies cannot be asked whether they have stopped sending, so this waits and sees."""
        latest = max(since, self.relay.last_arrival)
        return not self.relay.open_requests and time.monotonic() >= latest + QUIET_SECONDS

    def _on_arrival(self) -> None:
        if self._orders.grant.replay:
            self._blocks.interrupt()
        else:
            self._blocks.arrive(time.time())

    def count(self, reply: Reply) -> None:
        self.engine.note(reply)
        self.state.outcomes[reply.ending.outcome] += 1
        self.metrics.observe(reply)
        self._blocks.count(reply.record, replayed=False)
        if self._speculative and reply.tokens:
            self._last_speculation = reply.ended
        if not self._orders.grant.replay:
            self._blocks.measure(reply.record, self.relay.open_requests)

    def _may_replay(self) -> bool:
        if may := not self.relay.open_requests and not self.state.terminating:
            self._blocks.arrive(time.time())
        return may

    def _on_replayed(self, reply: Reply) -> None:
        self._blocks.count(reply.record, replayed=True)
        self._blocks.measure(reply.record, self._replay.open_requests)
