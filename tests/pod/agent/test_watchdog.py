"""A stock engine that hangs, and one that is only slow."""

import asyncio
import contextlib
import itertools
import signal
import subprocess

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from yarl import URL

from specrelease_api.bundle import Bundle
from specrelease_pod.agent import watchdog
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.routes import serving_app
from specrelease_pod.sealing.convert import write_gguf
from specrelease_pod.serving import hang
from specrelease_pod.serving.config import Config
from specrelease_sandbox import programs
from tests.api.samples import BUNDLE
from tests.pod.agent.models import write_ascii_checkpoint
from tests.runtime.pods import eventually, free_ports

PATH = "/v1/completions"


@contextlib.asynccontextmanager
async def agent_before(url, name, seconds):
    bundle = Bundle.model_validate(BUNDLE | {"runtime": {"engine": name}})
    config, engine = Config(bundle, None, 0, hang_seconds=seconds), StockEngine(bundle, "m", url)
    agent = Agent(config, engine, speculative=False)
    running = asyncio.create_task(agent.run())

    async def has_loaded():
        return agent.state.report.agent

    async with engine.session, TestClient(TestServer(serving_app(config, agent))) as client:
        await eventually(has_loaded)
        yield agent, client
        running.cancel()


async def until_health(client, status):
    async def is_so():
        return (await client.get("/health")).status == status

    await eventually(is_so)


async def test_a_stopped_llama_server_fails_its_requests_and_its_health_until_it_is_replaced(
    tmp_path, caplog
):
    folder = write_ascii_checkpoint(tmp_path / "target", max_position_embeddings=32768)
    write_gguf(folder, tmp_path / "m.gguf", "float16")
    (port,) = free_ports(1)
    program = programs.ensure(programs.LLAMA_CPP) / "llama-server"
    command = [program, "-m", tmp_path / "m.gguf", "--port", str(port), "--metrics", "-t", "1"]
    endless = {"prompt": "a", "ignore_eos": True, "temperature": 0, "max_tokens": 30_000}
    with contextlib.ExitStack() as stack:

        def start():
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            return process

        first = start()
        async with agent_before(URL(f"http://127.0.0.1:{port}"), "llama.cpp", 1) as (agent, client):
            stream = await client.post(PATH, json=endless | {"stream": True})
            await stream.content.readline()

            async def counters():
                return watchdog._OF_WORK.findall(await agent.engine.metrics())

            async def have_moved():
                return [it for it in await counters() if "_total" in it and it not in before]

            before = await counters()
            await eventually(have_moved)

            first.send_signal(signal.SIGSTOP)
            assert (await client.post(PATH, json=endless)).status == 503
            with pytest.raises(aiohttp.ClientPayloadError):
                await stream.read()
            assert (await client.get("/health")).status == 503
            assert agent.state.report.meter.errors == 2
            assert "the engine hangs: it has shown no sign of life" in caplog.text

            first.kill()
            first.wait()
            start()
            await until_health(client, 200)
            assert (await client.post(PATH, json=endless | {"max_tokens": 2})).status == 200


@pytest.mark.parametrize(
    ("series", "status"),
    [
        ("vllm:generation_tokens_total {}", 200),
        ("vllm:kv_cache_usage_perc 0.{}", 200),
        ("process_cpu_seconds_total {}", 200),
        ("vllm:generation_tokens_total 7\nprocess_cpu_seconds_total {}", 503),
    ],
    ids=["decoding", "reading-a-prompt", "no-counters", "hung-core"],
)
async def test_an_engine_that_answers_its_probes_hangs_only_if_its_counters_stand_still(
    monkeypatch, series, status
):
    monkeypatch.setitem(hang.PATIENCE, hang.Pulse.ALIVE, 1)
    # A busy machine must not pass for a stopped engine.
    monkeypatch.setitem(hang.PATIENCE, hang.Pulse.NONE, 100)
    scrapes, has_waited = itertools.count(), asyncio.Event()

    async def answer(request):
        if request.path == "/metrics":
            if (count := next(scrapes)) > 4 * hang._LOOKS:
                has_waited.set()
            return web.Response(text=series.format(count))
        if request.path == PATH:
            await has_waited.wait()
        return web.json_response({})

    app = web.Application()
    app.router.add_route("*", "/{_:.*}", answer)
    async with (
        TestServer(app) as server,
        agent_before(server.make_url(""), "vllm", 0.2) as (_, client),
    ):
        assert (await client.post(PATH, json={})).status == status
        assert (await client.get("/health")).status == status
