"""What the agent makes of a shim that cannot be trusted. `make test-vllm` has the one that can."""

import asyncio
import contextlib
import os
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive, Grant, Mode, Seen
from specrelease_api.ladder import Rung
from specrelease_api.pod import SHIM_VARIABLE
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.live import proof
from specrelease_pod.agent.live.gauges import Gauges
from specrelease_pod.agent.stage import copy_shim
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import Arrival, RequestTokens, RoundRecord
from specrelease_pod.serving.config import Config
from specrelease_pod.shim import messages
from specrelease_pod.shim.messages import Hello, Settled, Step
from tests.api.samples import BUNDLE
from tests.pod.agent.test_agent import until

PLAIN = Hello()


def step(request_id, drafted=0):
    mode = PermitMode.ON if drafted else PermitMode.OFF
    record = RoundRecord(
        1, mode, 0, 1, (RequestTokens(request_id, 4, drafted, min(drafted, 1)),), 1
    )
    return messages.encode(Step(record, request_id < 0, 0))


@contextlib.asynccontextmanager
async def booted(
    folder, *, hello=PLAIN, leaks=0, records=True, skips=True, dies=False, control="auto", **parts
):
    """An agent that has judged its engine, and the shim's end of their socket."""
    counted, shim = [], asyncio.Future()

    async def complete(_):
        if dies:
            shim.result().close()
            return web.Response(status=500)
        counted.append(leaks)
        shim.result().write(step(-1) * records)
        return web.json_response({"choices": [{"text": "x"}], "usage": {"completion_tokens": 4}})

    async def metrics(_):
        return web.Response(text=f"vllm:spec_decode_num_draft_tokens_total {sum(counted)}\n")

    async def run_shim():
        await until((folder / messages.SOCKET).exists)
        reader, writer = await asyncio.open_unix_connection(folder / messages.SOCKET)
        shim.set_result(writer)
        with contextlib.closing(writer):
            writer.write(messages.encode(hello) if hello else b"")
            async for line in reader:
                writer.write(messages.encode(Settled(messages.decode(line).number)))

    if skips:
        (folder / messages.SKIPPED).touch()
    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/{_}", metrics)])
    bundle = Bundle.model_validate(
        BUNDLE | parts | {"runtime": {"engine": "vllm", "control": control}}
    )
    async with TestServer(app) as server:
        engine = StockEngine(bundle, "m", server.make_url(""))
        agent = Agent(Config(bundle, None, 0), engine, speculative=False, shim=folder)
        tasks = [asyncio.create_task(it) for it in (agent.run(), run_shim())]
        await until(lambda: agent.state.report.hardware)
        yield agent, shim.result()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await engine.session.close()


def direct(agent, rung, **more):
    seen = Seen(boot_id=agent.state.boot_id, disable_count=0)
    agent.obey(Directive(release_id=agent.state.release_id, rung=rung, seen=seen, **more))
    agent.steering.tick()


@pytest.mark.parametrize(
    ("fault", "why", "insisting_helps"),
    [
        ({"hello": None}, "did not answer", False),
        ({"hello": Hello(refusal="it has no seam")}, "it has no seam", False),
        ({"leaks": 3}, "verified 3 drafts at K=0", False),
        ({"dies": True}, "stopped while its shim was being tried", False),
        ({"records": False}, "records miss tokens", False),
        ({"hello": Hello(doubt="it is too new")}, "it is too new", True),
        ({"skips": False}, "runs at K=0 too", True),
    ],
)
@pytest.mark.parametrize("control", ["auto", "live"])
async def test_a_pod_that_cannot_show_k_0_takes_no_requests_and_says_why(
    tmp_path, monkeypatch, fault, why, insisting_helps, control
):
    if why in ("did not answer", "records miss tokens"):  # These are known only by waiting.
        monkeypatch.setattr(proof, "_PATIENCE_SECONDS", 1.5)
    async with booted(tmp_path, control=control, **fault) as (agent, _):
        direct(agent, Rung.TARGET_ONLY, certify="1")
        report = agent.state.report
        assert agent.takes_requests == (control == "live" and insisting_helps)
        assert agent.takes_requests or why in report.obstacle
        if control == "auto":
            assert report.receipt.is_refusal and why in report.receipt.why_not_live
        else:
            assert report.receipt is None


async def test_an_engine_that_dies_while_it_speculates_is_suspended(tmp_path):
    async with booted(tmp_path) as (agent, shim):
        direct(agent, Rung.ENABLED, grant=Grant(mode=Mode.ON))
        shim.write(messages.encode(Arrival(1, 0)) + step(1, drafted=3))
        await until(lambda: agent.state.report.meter.speculated_tokens)
        shim.close()
        await until(lambda: agent.state.report.rung is Rung.TARGET_ONLY)
        assert agent.state.report.suspended_for == "VerificationFailed"


def test_the_copy_of_the_shim_needs_nothing_that_is_installed(tmp_path):
    copy_shim(tmp_path)
    copy_shim(tmp_path)  # An init container may run again.
    modules = "specrelease_pod.shim.link, specrelease_pod.shim.switch"
    env = {"PYTHONPATH": str(tmp_path), "PATH": os.defpath}
    subprocess.run([sys.executable, "-SP", "-c", f"import {modules}"], env=env, check=True)
    assert messages.FOLDER_VARIABLE == SHIM_VARIABLE


@pytest.mark.parametrize(("batch", "utility"), [(2, (0.5, 0.5, 0.5)), (3, None)])
def test_speculative_rounds_are_compared_only_with_plain_ones_of_their_size(batch, utility):
    gauges = Gauges(0)
    for size, depth, tokens, seconds in [(2, 0, 1, 0.01), (batch, 3, 2, 0.04)] * 40:
        made = tuple(RequestTokens(it, tokens, depth) for it in range(size))
        gauges.record(RoundRecord(1, PermitMode.ON, 0, 0, made, size, 0, depth, seconds))
    assert gauges.signals(5).utility == (utility and pytest.approx(utility))


async def test_drafts_are_counted_by_sealed_adapter_and_under_no_name_that_a_client_chose(tmp_path):
    adapters = {"lora": [{"name": "sql", "model": "/sql"}]}
    async with booted(tmp_path, adapters=adapters) as (agent, shim):
        direct(agent, Rung.ENABLED, grant=Grant(mode=Mode.ON))
        for id_, name in enumerate(["sql", "mine", "yours", ""], start=1):
            shim.write(messages.encode(Arrival(id_, 0, name)) + step(id_, drafted=3))
        await until(lambda: len(agent.state.report.adapters) == 3)
        report = agent.state.report
    counts = {it.name: (it.drafted, it.accepted) for it in report.adapters}
    assert counts == {"sql": (3, 1), "(loaded)": (6, 2), "(none)": (3, 1)}
    line = b'specrelease_adapter_draft_tokens_total{adapter="sql",result="rejected"} 2.0'
    assert line in agent.metrics.text(report, (0, 0))
