import asyncio
from unittest import mock

from yarl import URL

from specrelease_api.bundle import Bundle
from specrelease_api.pod import HOOK_FILE
from specrelease_pod.agent import relay
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.serving.config import Config, ControlPort
from tests.api.samples import BUNDLE

SEALED = Bundle.model_validate(BUNDLE | {"runtime": {"engine": "vllm"}})


async def test_a_drain_outlasts_the_proxys_lag_and_the_users_hook(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(relay, "time", mock.Mock(monotonic=lambda: now[0]))
    config = Config(SEALED, None, 0, ControlPort(0, None, tmp_path, 0), proxy_lag_seconds=30)
    engine = StockEngine(SEALED, "m", URL("http://127.0.0.1"))
    async with engine.session:
        agent = Agent(config, engine, speculative=False)
        now[0] = 29
        assert not agent.relay.is_quiet(since=0)
        now[0] = float("inf")
        (tmp_path / HOOK_FILE).touch()
        draining = asyncio.create_task(agent.drained())
        await asyncio.sleep(0)
        assert not draining.done()
        (tmp_path / HOOK_FILE).unlink()
        await draining
