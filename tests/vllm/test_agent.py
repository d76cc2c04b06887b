"""The agent and its governor, over the shim in real vLLM. Each test has a new agent."""

import asyncio
import itertools
import json
import mmap
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from hack.support import ROOT, vllm
from hack.support.vllm_agent import body, live_pod, stream, until
from specrelease_api.control import Mode, Replayed
from specrelease_api.engines import driver_of
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.receipts import ControlName
from specrelease_evidence.evaluation import counters
from specrelease_pod.agent.probe import TEXTS
from specrelease_pod.governor.exposure import PERMIT_SECONDS
from specrelease_pod.permit import PermitMode
from specrelease_pod.shim.messages import read_notes

pytestmark = [pytest.mark.model, pytest.mark.timeout(1200)]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEDULE = {"policy": "batch_schedule", "schedule": [{"upToBatch": 2, "depth": 3}]}
ENGINES = {
    "ngram": ({"controller": SCHEDULE}, {}),
    # With its worker in another process, as under tensor parallelism.
    "draft": (
        {"proposer": {"method": "draft", "model": SMALL, "maxDepth": 2}},
        {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
    ),
    "eagle3": ({}, {}),
}
ngram_alone = pytest.mark.parametrize("engine", ["ngram"], indirect=True)
each_proposer = pytest.mark.parametrize("engine", ENGINES, indirect=True)
# The conformance suite tries the same with n-grams, which keep no state to fall behind.
each_model = pytest.mark.parametrize("engine", ["draft", "eagle3"], indirect=True)


def trained_head(folder):
    """On the tests' own prompts, so its drafts are accepted if vLLM reads it as it was made."""
    lines = (json.dumps({"prompt": body(text)["prompt"]}) for text in range(len(TEXTS)))
    (workload := folder / "prompts.jsonl").write_text("\n".join(lines))
    tool = [sys.executable, "-m", "hack.scripts.train_eagle3", folder, "--workload", workload]
    subprocess.run([*tool, "--tokens=48", "--epochs=20"], cwd=ROOT, check=True)
    return {"method": "eagle3", "model": str(folder), "maxDepth": 2}


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    parts, env = ENGINES[request.param]
    if request.param == "eagle3":
        parts = {"proposer": trained_head(tmp_path_factory.mktemp("head"))}
    bundle, folder = vllm.example_bundle(**parts), tmp_path_factory.mktemp("shim")
    added, env = driver_of(bundle).shim_arguments(bundle), vllm.environment(folder) | env
    with vllm.serving(bundle, added, env, folder / "log") as url:
        yield SimpleNamespace(bundle=bundle, url=url, folder=folder)


@pytest.fixture
async def pod(engine):
    async with live_pod(engine.bundle, engine.url, engine.folder) as pod:
        yield pod


@each_proposer
async def test_certification_proves_the_shim_while_clients_stay_at_k_0(pod, engine):
    before = await pod.drafted()
    pod.direct(Rung.TARGET_ONLY, certify="1")
    async with pod.load(clients=1):
        await until(lambda: pod.report.receipt or pod.report.obstacle)
    receipt = pod.report.receipt
    assert receipt and receipt.control is ControlName.LIVE, pod.report.obstacle
    assert receipt.drill.rungs == LADDER[:5]
    assert (receipt.correctness.requests, receipt.correctness.differing) == (9, 0)
    proposed, accepted = receipt.correctness.proposed, receipt.correctness.accepted
    assert proposed / 3 < accepted <= proposed < await pod.drafted() - before
    assert pod.report.meter.tokens and not pod.report.meter.speculated_tokens
    assert pod.report.last_speculative_round is None


@each_model
async def test_streams_are_whole_and_equal_however_often_it_goes_down_the_ladder(pod, engine):
    pod.direct(Rung.TARGET_ONLY)
    before = await pod.drafted()
    plain = await asyncio.gather(stream(pod.client, 0), stream(pod.client, 1))
    assert await pod.drafted() == before

    up = [Rung.ENABLED] * 3
    cycle = itertools.cycle([*up, Rung.TARGET_ONLY, *up, Rung.PROPOSER_QUIESCED])
    switching = stream(pod.client, 0, on_event=lambda: pod.direct(next(cycle), mode=Mode.ON))
    assert await asyncio.gather(switching, stream(pod.client, 1)) == plain
    assert await pod.drafted() > before and not pod.report.disables


@each_model
async def test_once_a_rung_is_confirmed_no_draft_follows(pod, engine):
    pod.direct(mode=Mode.ON)
    async with pod.load():
        await until(lambda: pod.report.last_speculative_round)
        pod.direct(Rung.PROPOSER_QUIESCED)
        await until(lambda: pod.report.rung is Rung.PROPOSER_QUIESCED)
        last, tokens = pod.report.last_speculative_round, pod.report.meter.tokens
        await until(lambda: pod.report.meter.tokens > tokens + 4)  # vLLM's counter has caught up.
        drafted = await pod.drafted()
        await until(lambda: pod.report.meter.tokens > tokens + 40)
    assert (await pod.drafted(), pod.report.last_speculative_round) == (drafted, last)


@ngram_alone
@pytest.mark.parametrize("fate", ["stalls", "dies"])
async def test_with_no_agent_the_engine_serves_on_at_k_0(pod, engine, fate):
    def drafts_for_one_request():
        def count():
            metrics = requests.get(f"{engine.url}/metrics", timeout=60).text
            return pod.agent.engine.drafts(metrics).proposed

        before = count()
        assert requests.post(f"{engine.url}/v1/completions", json=body(), timeout=300).ok
        return count() - before

    pod.direct(mode=Mode.ON)
    assert await asyncio.to_thread(drafts_for_one_request)
    if fate == "dies":
        pod.running.cancel()
        await asyncio.sleep(0.1)
    else:
        time.sleep(PERMIT_SECONDS)  # noqa: ASYNC251  This is the stall.
    assert not drafts_for_one_request()


@ngram_alone
async def test_a_promoted_pod_holds_back_pairs(pod):
    pod.direct(mode=Mode.ON, holdback_percent=50, block_seconds=1.5, block_decode_times=0)
    async with pod.load():
        await until(lambda: pod.agent.state.pairs)
    assert pod.agent.state.pairs[0][1].holdback


@ngram_alone
async def test_a_pod_disables_itself_when_it_misses_an_objective(pod):
    pod.direct(mode=Mode.ON, triggers={"performance": {"maxTpotSeconds": 1e-6, "quantile": 0.5}})
    async with pod.load(tokens=16):
        await until(lambda: pod.report.disables and pod.report.rung is Rung.TARGET_ONLY)
    assert pod.report.suspended_for == "TpotAboveObjective"
    drafted = await pod.drafted()
    await stream(pod.client)
    assert await pod.drafted() == drafted


@ngram_alone
async def test_a_batch_beyond_the_schedule_runs_at_k_0(pod):
    async def drafts_for(choices):
        before = await pod.drafted()
        request = body(tokens=16) | {"prompt": [body()["prompt"]] * choices}
        assert (await pod.client.post("/v1/completions", json=request)).ok
        return await pod.drafted() - before

    pod.direct(mode=Mode.ON)
    # The four may not all have arrived by the first step, or be there for the last.
    assert await drafts_for(4) <= 6 < await drafts_for(1)


@ngram_alone
async def test_replayed_traffic_is_measured_while_clients_meet_no_speculation(pod):
    blocks = {"mode": Mode.BLOCKS, "trial": "t", "block_seconds": 1.5, "block_decode_times": 0}
    before = await pod.drafted()
    pod.direct(replay=Replayed(concurrency=1), **blocks)
    await stream(pod.client)
    await until(lambda: pod.agent.state.pairs)
    pod.direct(Rung.TARGET_ONLY, trial="t")
    assert await pod.drafted() > before
    await until(lambda: pod.report.rung is Rung.TARGET_ONLY)
    assert (pod.report.meter.tokens, pod.report.meter.speculated_tokens) == (48, 0)


async def rounds_of_a_new_prompt(pod):
    """Long, and in no cache."""
    first, prompt = len(pod.rounds), f"{uuid.uuid4()} {' '.join(TEXTS)}"
    assert (await pod.client.post("/v1/completions", json=body(tokens=8) | {"prompt": prompt})).ok
    await until(lambda: sum(t.committed for it in pod.rounds[first:] for t in it.requests) >= 8)
    return pod.rounds[first:]


@each_model
async def test_a_proposer_s_time_at_k_0_is_overhead_and_once_quiesced_it_takes_none(pod, engine):
    pod.direct(Rung.TARGET_ONLY)
    reading, *decoding = await rounds_of_a_new_prompt(pod)
    # The draft model is as large as its target, and the head is one layer of 30.
    least, most = (0.25, 0.75) if engine.bundle.proposer.method == "draft" else (0.002, 0.3)
    assert least < reading.overhead / reading.seconds < most
    assert not any(it.overhead for it in decoding)

    pod.direct(mode=Mode.ON)
    await until(lambda: pod.agent.steering._port.is_settled)
    speculating = await rounds_of_a_new_prompt(pod)
    assert speculating[0].mode is PermitMode.ON and not any(it.overhead for it in speculating)

    pod.direct(Rung.PROPOSER_QUIESCED)
    await until(lambda: pod.report.rung is Rung.PROPOSER_QUIESCED)
    assert not any(it.overhead for it in await rounds_of_a_new_prompt(pod))


@ngram_alone
async def test_evaluate_reads_acceptance_by_depth_from_vllm_s_metrics(pod):
    before = counters.parse(await pod.agent.engine.metrics())
    pod.direct(mode=Mode.ON)
    await stream(pod.client)
    made = counters.increase(before, counters.parse(await pod.agent.engine.metrics()))
    by_depth = counters.acceptance(made)
    assert made["tokens"] == 48 and [depth for depth, *_ in by_depth[:3]] == [1, 2, 3]
    assert all(0 < accepted <= eligible for _, accepted, eligible in by_depth[:3])


def resident_bytes(engine):
    pids = set(re.findall(r" pid=(\d+)\)", (engine.folder / "log").read_text()))
    pages = (Path("/proc", it, "statm").read_text().split()[1] for it in pids)
    return sum(map(int, pages)) * mmap.PAGESIZE


@each_model
async def test_weights_are_freed_under_open_streams_for_good(engine):
    """It comes last, since its engine never speculates again."""
    async with live_pod(engine.bundle, engine.url, engine.folder) as pod:
        await until(lambda: pod.report.hardware)
        assert pod.report.rung is Rung.PROPOSER_QUIESCED  # Nobody has told it to unload.
        pod.direct(Rung.TARGET_ONLY)
        plain = await asyncio.gather(stream(pod.client, 0), stream(pod.client, 1))
        events, resident = itertools.count(), resident_bytes(engine)
        pod.direct(mode=Mode.ON)
        unloading = stream(
            pod.client, on_event=lambda: next(events) == 4 and pod.direct(Rung.UNLOADED)
        )
        assert await asyncio.gather(unloading, stream(pod.client, 1)) == plain
        assert pod.report.last_speculative_round and pod.report.rung is Rung.UNLOADED
        (note,) = read_notes(engine.folder)
        returned = resident - resident_bytes(engine)
        print(f"{note.freed_bytes} bytes were freed, and {returned} returned to the system")
        if engine.bundle.proposer.method == "draft":
            assert note.freed_bytes > 500e6 and returned > 400e6
        else:  # The embeddings, of 113 MB, are the target's.
            assert 10e6 < note.freed_bytes < 100e6

    async with live_pod(engine.bundle, engine.url, engine.folder) as pod:
        drafted = await pod.drafted()
        pod.direct(mode=Mode.ON)
        assert await stream(pod.client) == plain[0] and await pod.drafted() == drafted
        assert pod.report.rung is Rung.UNLOADED and pod.report.proposer_is_gone
