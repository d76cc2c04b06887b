"""The agent's process from start to exit."""

import asyncio
import contextlib
import json
import logging
import os
import signal
from dataclasses import replace
from pathlib import Path

import uvloop
from yarl import URL

from specrelease_api import pod
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.routes import kubelet_app, serving_app
from specrelease_pod.control.port import listen_for_operator
from specrelease_pod.serving import background
from specrelease_pod.serving.config import Config
from specrelease_pod.serving.listening import listen, prepare

_log = logging.getLogger(__name__)


def run(config: Config) -> None:
    """Serve until a signal has drained the pod. Raises FatalError."""
    prepare(config)
    assert config.control is not None
    tokens = (config.control.state_folder / pod.SPECIAL_TOKENS_FILE).read_bytes()
    config = replace(config, special_tokens=tuple(json.loads(tokens)))
    engine_url = URL.build(scheme="http", host=pod.ENGINE_HOST, port=pod.ENGINE_PORT)
    speculative, shim = pod.SPECULATIVE_VARIABLE in os.environ, os.environ.get(pod.SHIM_VARIABLE)
    uvloop.run(  # It relays an event with a quarter less CPU.
        serve(config, engine_url, speculative=speculative, shim=Path(shim) if shim else None)
    )


async def serve(
    config: Config, engine_url: URL, *, speculative: bool, shim: Path | None = None
) -> None:
    assert config.control is not None
    engine = StockEngine(config.bundle, config.model_names[0], engine_url)
    agent, stopping = Agent(config, engine, speculative=speculative, shim=shim), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    # An engine whose template has a preStop hook runs that, and then waits for this file to go.
    serving = config.control.state_folder / pod.SERVING_FILE
    serving.touch()

    async def drain() -> None:
        await stopping.wait()
        agent.state.terminate()
        _log.info("draining %d open requests", agent.relay.open_requests)
        await agent.drained()
        serving.unlink(missing_ok=True)

    async with engine.session, contextlib.AsyncExitStack() as stack:
        await listen_for_operator(stack, config.host, config.control, agent.state, agent.obey)
        await listen(stack, kubelet_app(agent), config.host, config.control.kubelet_port)
        await listen(stack, serving_app(config, agent), config.host, config.port)
        await background.until_one_ends({"the agent": agent.run(), "draining": drain()})
