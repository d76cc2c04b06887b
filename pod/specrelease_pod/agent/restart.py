"""The agent under the control Restart: its engine always speculates, or never does."""

import asyncio
import logging
import math
import time

from specrelease_api.agent import AgentReport, Probe
from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive, Report
from specrelease_api.ladder import Rung
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.probe import probe
from specrelease_pod.agent.relay import Relay
from specrelease_pod.agent.replay import StockReplay
from specrelease_pod.agent.replies import Reply
from specrelease_pod.control.state import PodState
from specrelease_pod.governor import turns
from specrelease_pod.governor.clock_blocks import ClockBlocks
from specrelease_pod.governor.orders import Orders
from specrelease_pod.serving import background

_PROBE_AGAIN_SECONDS = 30
_log = logging.getLogger(__name__)


class RestartSteering:
    def __init__(
        self,
        sealed: Bundle,
        engine: StockEngine,
        state: PodState,
        relay: Relay,
        *,
        speculative: bool,
    ) -> None:
        self._engine, self._state, self._relay = engine, state, relay
        self.takes_requests = False
        self._speculative = speculative
        self._hardware = sealed.runtime.engine
        self._most_batch = sealed.runtime.max_batch
        self._orders = Orders(self._state.boot_id, disable_count=0)
        self._blocks = ClockBlocks(speculative=speculative)
        self._replay = StockReplay(engine, self._may_replay, self._on_replayed)
        self._probing: asyncio.Task[None] | None = None
        self._probed: Probe | None = None
        self._probe_problem: str | None = None
        self._probe_at = 0.0
        self._left_at = -math.inf
        self._last_speculation: float | None = None

    def background_work(self) -> dict[str, background.Work]:
        return {}

    def obey(self, directive: Directive) -> None:
        before, self._orders = self._orders, self._orders.directed(directive, time.monotonic())
        if self._orders.certify != before.certify:
            if self._probing:
                self._probing.cancel()
            self._probing = self._probed = self._probe_problem = None
            self._probe_at = 0.0
        self._blocks.regrant(self._orders.grant, time.time())

    def tick(self) -> None:
        orders, blocks, now = self._orders, self._blocks, time.monotonic()
        goal = orders.goal(now)
        blocks.advance(time.time())
        requests = self._relay.open_requests
        blocks.sample_load(now, min(requests, self._most_batch or requests))
        self._decide_turn(goal, now)
        if orders.certify and not self._probing and now >= self._probe_at:
            self._probing = background.start("the probe", self._probe(), self._probe_later)
        replays = goal is Rung.ENABLED or not self._speculative
        self._replay.follow(orders.grant if replays else None)

        quiet = self._relay.is_quiet(since=self._left_at + turns.LAG_SECONDS)
        report = Report(
            release_id=self._state.release_id,
            boot_id=self._state.boot_id,
            hardware=self._hardware,
            rung=turns.rung_of(goal, speculative=self._speculative, quiet=quiet),
            stamp=orders.stamp,
            obstacle=self._engine.hang or self._probe_problem or self._replay.problem,
            last_speculative_round=self._last_speculation,
            meter=blocks.trial.meter,
            pairs=tuple(blocks.trial.pop_pairs()),
            agent=AgentReport(withheld=not self.takes_requests, probe=self._probed),
        )
        self._state.confirm(report)

    async def _probe(self) -> None:
        """An engine that was only restarting must not keep its bundle from being certified."""
        while not self._probed or None in self._probed.answers:
            await asyncio.sleep(_PROBE_AGAIN_SECONDS if self._probed else 0)
            self._probed = await probe(self._engine)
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
            + self._relay.open_requests * blocks.mean_tokens,
            washout_seconds=blocks.washout_seconds,
        )
        if self.takes_requests != was_in:
            _log.info("taking requests" if self.takes_requests else "leaving the traffic")
        if self.takes_requests:
            self._left_at = now
        elif not self._orders.grant.replay:
            blocks.interrupt()

    def arrive(self) -> None:
        if self._orders.grant.replay:
            self._blocks.interrupt()
        else:
            self._blocks.arrive(time.time())

    def count(self, reply: Reply) -> None:
        self._blocks.count(reply.record, replayed=False)
        if self._speculative and reply.tokens:
            self._last_speculation = reply.ended
        if not self._orders.grant.replay:
            self._blocks.measure(reply.record, self._relay.open_requests)

    def _may_replay(self) -> bool:
        if may := not self._relay.open_requests and not self._state.terminating:
            self._blocks.arrive(time.time())
        return may

    def _on_replayed(self, reply: Reply) -> None:
        self._blocks.count(reply.record, replayed=True)
        self._blocks.measure(reply.record, self._replay.open_requests)
