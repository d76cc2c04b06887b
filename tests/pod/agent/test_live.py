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
from specrelease_api.pod import SHIM_FAILED, SHIM_VARIABLE, TERMINATION_FILE
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.live import proof
from specrelease_pod.agent.live.gauges import Gauges
from specrelease_pod.agent.live.unloading import Unloading
from specrelease_pod.agent.stage import copy_shim
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import Arrival, RequestTokens, RoundRecord
from specrelease_pod.serving.config import Config
from specrelease_pod.shim import last_words, messages
from specrelease_pod.shim.messages import Hello, Settled, Step, Weights, WorkerNote
from specrelease_pod.shim.overhead import Overhead
from tests.api.samples import BUNDLE
from tests.pod.agent.test_agent import until

PLAIN = Hello()
KEPT = WorkerNote(1, Weights.KEPT)
DRAFT = {"method": "draft", "model": "org/draft"}


def step(request_id, drafted=0, **more):
    mode = PermitMode.ON if drafted else PermitMode.OFF
    record = RoundRecord(
        1, mode, 0, 1, (RequestTokens(request_id, 4, drafted, min(drafted, 1)),), 1, **more
    )
    return messages.encode(Step(record, request_id < 0, 0))


@contextlib.asynccontextmanager
async def booted(
    folder,
    *,
    hello=PLAIN,
    leaks=0,
    records=True,
    notes=(KEPT,),
    overhead=0.1,
    dies=False,
    lags=False,
    control="auto",
    **parts,
):
    """An agent that has judged its engine, and the shim's end of their socket."""
    counted, shim = [], asyncio.Future()

    async def complete(_):
        if dies:
            shim.result().close()
            return web.Response(status=500)
        counted.append(leaks)
        shim.result().write(step(-1, prompt_tokens=9, overhead=overhead) * records)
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
                terms = messages.decode(line)
                if terms.for_own or not (lags and counted):
                    writer.write(messages.encode(Settled(terms.number)))
                if terms.unload:
                    (folder / "unload").touch()

    for rank, note in enumerate(notes):
        note.write(messages.note_path(folder, rank))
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
        ({"notes": ()}, "runs at K=0 too", True),
        ({"notes": [KEPT._replace(workers=2)]}, "runs at K=0 too", True),
        ({"notes": [KEPT._replace(doubt="it lost its graphs")]}, "it lost its graphs", True),
        ({"overhead": 0}, "time at K=0 is not measured", True),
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


async def test_loaded_weights_are_not_called_unloaded_while_the_shim_lags(tmp_path):
    loaded = [WorkerNote(1, Weights.LOADED)]
    async with booted(tmp_path, lags=True, notes=loaded, proposer=DRAFT) as (agent, _):
        assert agent.takes_requests and agent.state.report.rung is Rung.PROPOSER_QUIESCED


async def test_an_engine_that_dies_while_it_speculates_is_suspended(tmp_path):
    async with booted(tmp_path) as (agent, shim):
        direct(agent, Rung.ENABLED, grant=Grant(mode=Mode.ON))
        shim.write(messages.encode(Arrival(1, 0)) + step(1, drafted=3))
        await until(lambda: agent.state.report.meter.speculated_tokens)
        shim.close()
        await until(lambda: agent.state.report.rung is Rung.TARGET_ONLY)
        assert agent.state.report.suspended_for == "VerificationFailed"


@pytest.mark.parametrize("second", Weights)
async def test_it_is_unloaded_only_when_told_and_once_every_worker_has_freed(tmp_path, second):
    def leave(*states):
        for rank, state in enumerate(states):
            WorkerNote(2, state).write(messages.note_path(tmp_path, rank))
        agent.steering.tick()

    keeps = second is Weights.KEPT
    notes = [WorkerNote(2, it) for it in (Weights.LOADED, second if keeps else Weights.LOADED)]
    async with booted(tmp_path, notes=notes, proposer=DRAFT) as (agent, _):
        # This leaves its goal where it was at boot.
        agent.obey(Directive(release_id=agent.state.release_id, rung=Rung.TARGET_ONLY))
        await asyncio.sleep(0.3)
        assert not (tmp_path / "unload").exists()
        direct(agent, Rung.UNLOADED)
        await asyncio.sleep(0.3)
        assert agent.state.report.rung is Rung.PROPOSER_QUIESCED
        if keeps:
            assert not (tmp_path / "unload").exists()
            return
        await until((tmp_path / "unload").exists)
        leave(Weights.FREED, second)
        direct(agent, Rung.ENABLED, grant=Grant(mode=Mode.ON))
        report = agent.state.report
        assert report.rung is (Rung.UNLOADED if second is Weights.FREED else Rung.PROPOSER_QUIESCED)
        assert report.proposer_is_gone and bool(report.obstacle) == (second is Weights.STUCK)


@pytest.mark.parametrize(
    ("rung", "has_engine", "bound"),
    [
        (Rung.UNLOADED, True, Rung.UNLOADED),
        (Rung.TARGET_ONLY, False, Rung.UNLOADED),
        (Rung.TARGET_ONLY, True, Rung.PROPOSER_QUIESCED),
    ],
)
def test_an_engine_that_starts_or_is_away_holds_up_no_rollback(rung, has_engine, bound):
    unloading = Unloading(None)
    unloading.obey(Rung.UNLOADED, Rung.UNLOADED)
    unloading.follow([WorkerNote(1, Weights.LOADED)], 0, is_idle=False)
    assert unloading.is_due and unloading.bound(Rung.UNLOADED, rung, has_engine=has_engine) is bound


def test_overhead_is_taken_once_and_none_from_before_a_restart(tmp_path):
    Overhead(tmp_path).add(5)
    worker, scheduler = Overhead(tmp_path), Overhead(tmp_path)
    worker.add(0.25)
    worker.add(0.5)
    assert (scheduler.take(), scheduler.take()) == (0.75, 0)


def test_the_copy_of_the_shim_needs_nothing_that_is_installed(tmp_path):
    copy_shim(tmp_path)
    copy_shim(tmp_path)  # An init container may run again.
    modules = "specrelease_pod.shim.link, specrelease_pod.shim.switch"
    modules += ", specrelease_pod.shim.last_words"
    env = {"PYTHONPATH": str(tmp_path), "PATH": os.defpath}
    subprocess.run([sys.executable, "-SP", "-c", f"import {modules}"], env=env, check=True)
    assert messages.FOLDER_VARIABLE == SHIM_VARIABLE
    assert (last_words.TERMINATION_FILE, last_words.SHIM_FAILED) == (TERMINATION_FILE, SHIM_FAILED)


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
