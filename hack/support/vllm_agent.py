"""An agent in this process, beside real vLLM, with the caller as its operator and its clients."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import ClientSession, ClientTimeout
from aiohttp.test_utils import TestServer
from yarl import URL

from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive, Grant, Report, Seen
from specrelease_api.ladder import Rung
from specrelease_api.triggers import Triggers
from specrelease_api.wire import Json
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.probe import TEXTS
from specrelease_pod.agent.routes import serving_app
from specrelease_pod.records import RoundRecord
from specrelease_pod.serving.config import Config
from specrelease_pod.shim.messages import Step


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(600):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def body(text: int = 0, tokens: int = 48) -> Json:
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"model": "chat", "prompt": f"{TEXTS[text]}\n" * 3, **options}


def client_of(url: str | URL) -> ClientSession:
    return ClientSession(url, timeout=ClientTimeout())


async def stream(
    client: ClientSession,
    text: int = 0,
    tokens: int = 48,
    on_event: Callable[[], None] | None = None,
) -> str:
    """A greedy reply, which must be whole."""
    events = []
    async with client.post("/v1/completions", json=body(text, tokens) | {"stream": True}) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                events.append(json.loads(line[6:])["choices"][0])
                if on_event:
                    on_event()
    assert events and events[-1]["finish_reason"] == "length", "a stream was cut short"
    return "".join(it["text"] for it in events)


@dataclass
class LivePod:
    agent: Agent
    client: ClientSession
    running: asyncio.Task[None]
    rounds: list[RoundRecord]
    """All that the shim has told of."""

    @property
    def report(self) -> Report:
        return self.agent.state.report

    def direct(
        self,
        rung: Rung = Rung.ENABLED,
        certify: str | None = None,
        triggers: Json | None = None,
        **grant: Any,
    ) -> None:
        state = self.agent.state
        directive = Directive(
            release_id=state.release_id,
            rung=rung,
            seen=Seen(boot_id=state.boot_id, disable_count=self.report.disable_count),
            grant=Grant(**grant),
            certify=certify,
            triggers=Triggers.model_validate(triggers or {}),
        )
        self.agent.obey(directive)

    async def drafted(self) -> int:
        """By vLLM's own counter."""
        return self.agent.engine.drafts(await self.agent.engine.metrics()).proposed

    @contextlib.asynccontextmanager
    async def load(self, clients: int = 2, tokens: int = 48) -> AsyncIterator[None]:
        async def keep_asking(text: int) -> None:
            while not stopping:
                await stream(self.client, text, tokens)

        stopping = False
        async with asyncio.TaskGroup() as tasks:
            for text in range(clients):
                tasks.create_task(keep_asking(text))
            yield
            stopping = True


def _overhear(agent: Agent) -> list[RoundRecord]:
    steering: Any = agent.steering
    record_step, rounds = steering._record_step, []

    def overhear(step: Step) -> None:
        rounds.append(step.record)
        record_step(step)

    steering._record_step = overhear
    return rounds


@contextlib.asynccontextmanager
async def live_pod(bundle: Bundle, url: str, shim: Path) -> AsyncIterator[LivePod]:
    config, engine = (
        Config(bundle, None, 0, hang_seconds=600),
        StockEngine(bundle, "chat", URL(url)),
    )
    agent = Agent(config, engine, speculative=False, shim=shim)
    rounds, running = _overhear(agent), asyncio.create_task(agent.run())
    front = TestServer(serving_app(config, agent), handler_cancellation=True)
    async with engine.session, front, client_of(front.make_url("")) as client:
        try:
            await until(
                lambda: agent.takes_requests or agent.state.report.obstacle or running.done()
            )
            assert agent.takes_requests, agent.state.report.obstacle
            yield LivePod(agent, client, running, rounds)
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running
