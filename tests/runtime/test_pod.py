"""A pod's process, driven over its control port as the operator drives it."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import aiohttp
import pytest

from specrelease_api import pod as contract
from specrelease_api.control import Grant, Mode, Seen
from specrelease_api.ladder import LADDER, Rung, Scope, Trigger
from specrelease_pod.control.disables import Disables
from tests.runtime.pods import ENDLESS, Pod, eventually, sealed

SHORT = ENDLESS | {"max_tokens": 60}
# Python runs this at the start of each of the pod's processes.
FAULTY_PROPOSER = """
import pathlib, sys
if "specrelease_runtime.worker" in sys.orig_argv:
    from specrelease_runtime.proposers.ngram import Index
    sound, switch = Index.continuation, pathlib.Path(__file__).with_name("faulty")
    Index.continuation = lambda *arguments: (10**6,) if switch.exists() else sound(*arguments)
"""


class Stream:
    """An endless request, read in the background."""

    def __init__(self, pod, **options):
        self.options, self.text, self.chunks = ENDLESS | options, "", []
        self.task = asyncio.create_task(self._read(pod))

    async def _read(self, pod):
        async with contextlib.aclosing(pod.stream(**self.options)) as chunks:
            async for chunk in chunks:
                self.chunks.append(chunk)
                self.text += "".join(choice["text"] for choice in chunk.get("choices", ()))

    async def advance(self, characters=30):
        goal = len(self.text) + characters

        async def has_advanced():
            assert not self.task.done(), self.task.result()
            return len(self.text) >= goal

        await eventually(has_advanced)

    async def close(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def is_as_at_depth_zero(self, pod):
        reply = await pod.complete(**self.options | {"max_tokens": len(self.text)})
        assert reply["usage"]["speculation"] == {"accepted": 0, "rejected": 0}
        return reply["choices"][0]["text"] == self.text


async def speculates(pod, **options):
    return any((await pod.complete(**SHORT | options))["usage"]["speculation"].values())


@pytest.fixture(scope="module")
def shared(target_folder, draft_folder, tmp_path_factory):
    proposer = {"method": "draft", "model": str(draft_folder), "maxDepth": 4}
    verifier = {"samplerFeatures": ["temperature", "logit_bias"]}
    bundle = sealed(target_folder, proposer, verifier=verifier)
    names = {contract.SERVED_NAMES_VARIABLE: '["chat"]'}
    with Pod(bundle, tmp_path_factory.mktemp("pod"), names) as pod:
        yield pod


@pytest.fixture
async def pod(shared):
    await shared.ready()
    return shared


@pytest.fixture
async def operator(pod):
    async with pod.control() as operator:
        await operator.reach(Rung.UNLOADED)
        yield operator


async def test_replies_carry_the_release_id_under_a_served_name(pod):
    reply = await pod.complete(model="chat", **SHORT)
    assert (reply["model"], reply["system_fingerprint"]) == ("chat", pod.release_id)


async def test_every_rung_is_passed_both_ways_under_open_streams_that_never_change(pod, operator):
    streams = [Stream(pod), Stream(pod, temperature=0)]
    since, path = (
        len(operator.reports) - 1,
        [Rung.ENABLED, *LADDER[1:5], Rung.ENABLED, Rung.UNLOADED],
    )
    await streams[1].advance()
    for rung in path:
        confirmed = await operator.reach(rung)
        await streams[0].advance(200 if rung is Rung.ENABLED else 30)
        later = await operator.reach(rung)
        speculated = later.last_speculative_round != confirmed.last_speculative_round
        assert (speculated, later.open_streams) == (rung is Rung.ENABLED, 2)
    places = [LADDER.index(report.rung) for report in operator.reports[since:]]
    assert all(abs(a - b) <= 1 for a, b in itertools.pairwise(places))
    for stream in streams:
        await stream.close()
    assert [await stream.is_as_at_depth_zero(pod) for stream in streams] == [True, True]


async def test_an_uncertified_sampler_feature_runs_at_depth_zero_and_disables_nothing(
    pod, operator
):
    await operator.reach()
    assert not await speculates(pod, top_p=0.9)
    assert not await speculates(pod, stop="z")
    assert await speculates(pod)
    assert await pod.metric("uncertified_requests_total") == 2


async def test_shadow_meters_proposals_and_uses_none(pod, operator):
    await operator.reach(grant=Grant(mode=Mode.SHADOW))
    assert not await speculates(pod)
    meter = (await operator.until(lambda it: it.meter.requests and it.meter.tokens >= 60)).meter
    assert (meter.requests, meter.errors, meter.tokens, meter.speculated_tokens) == (1, 0, 60, 0)
    assert 0 < meter.shadow_matches <= meter.shadow_proposals < 60


async def test_certification_gives_a_receipt_while_live_traffic_stays_at_depth_zero(pod, operator):
    before = await operator.reach(Rung.TARGET_ONLY)
    stream, since = Stream(pod), len(operator.reports)
    await operator.direct(Rung.ENABLED, Grant(trial="certifying"), certify="first")
    receipt = (await operator.until(lambda report: report.receipt or report.obstacle)).receipt
    await stream.close()
    assert (receipt.release_id, receipt.hardware) == (pod.release_id, before.hardware)
    assert receipt.correctness.failures == receipt.drill.failures == 0
    assert {report.rung for report in operator.reports[since:-1]} == {Rung.TARGET_ONLY}
    assert await stream.is_as_at_depth_zero(pod)

    again = await operator.reach(grant=Grant(), certify="first", profile=receipt.profile)
    assert (again.receipt, again.last_speculative_round) == (receipt, before.last_speculative_round)
    assert again.profile_generation

    foreign = receipt.profile.replace(hardware="cuda-other")
    await operator.direct(Rung.ENABLED, profile=foreign)
    refused = await operator.until(lambda report: report.rung is Rung.TARGET_ONLY)
    assert "cuda-other" in refused.obstacle
    assert (refused.receipt, refused.profile_generation) == (None, None)


async def test_certification_s_own_requests_reach_no_meter_and_a_lower_rung_ends_it(operator):
    await operator.reach(Rung.TARGET_ONLY, certify="cut short")
    assert (await operator.reach(Rung.UNLOADED, certify="cut short")).obstacle is None
    await operator.direct(Rung.TARGET_ONLY, Grant(trial="idle"), certify="second")
    meter = (await operator.until(lambda it: it.receipt and it.meter.trial == "idle")).meter
    assert (meter.tokens, meter.requests) == (0, 0)


async def test_a_local_disable_costs_no_request_and_outlives_a_restart_until_it_is_seen(
    target_folder, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_PROPOSER)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))}
    bundle = sealed(target_folder)
    with Pod(bundle, tmp_path, env) as pod:
        async with pod.control() as operator:
            assert (operator.last.rung, operator.last.hardware) == (Rung.UNLOADED, None)
            assert await pod.health() in (None, 503)
            earlier = Seen(boot_id=(await operator.reach()).boot_id, disable_count=0)
            stream = Stream(pod)
            await stream.advance()
            (tmp_path / "faulty").touch()
            (disable,) = (await operator.until(lambda it: it.rung is Rung.TARGET_ONLY)).disables
            (tmp_path / "faulty").unlink()
            await operator.direct(Rung.ENABLED, seen=earlier)
            await stream.advance()
            await stream.close()
            assert await stream.is_as_at_depth_zero(pod)
        engine = pod.engine_pid
    assert (disable.number, disable.scope) == (1, Scope.RELEASE)
    assert (disable.cause.trigger, disable.cause.reason_code) == (
        Trigger.CORRECTNESS,
        "InvalidProposal",
    )
    assert (disable.state_before, disable.state_after) == (Rung.ENABLED, Rung.TARGET_ONLY)
    await eventually(lambda: has_ended(engine))

    with Pod(bundle, tmp_path, env) as pod:
        async with pod.control() as operator:
            assert (operator.last.disable_count, operator.last.disables) == (1, (disable,))
            await operator.direct(Rung.ENABLED, seen=earlier.replace(disable_count=1))
            report = await operator.until(lambda it: it.hardware)
            assert (report.rung, report.disables) == (Rung.UNLOADED, (disable,))
            await operator.direct(Rung.ENABLED)
            await operator.until(lambda it: it.rung is Rung.TARGET_ONLY)
            assert not await speculates(pod), "seeing a latch does not lift it"
            assert (await operator.reach(Rung.TARGET_ONLY)).disables == ()
            await operator.reach()
            assert await speculates(pod)
    assert not Disables(tmp_path).unseen


async def has_ended(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"  # noqa: ASYNC240
    return True


async def test_a_changed_draft_is_an_obstacle_and_sigterm_drains_every_stream(
    target_folder, draft_folder, tmp_path
):
    draft = shutil.copytree(draft_folder, tmp_path / "draft")
    bundle = sealed(target_folder, {"method": "draft", "model": str(draft)})
    shutil.copy(target_folder / "model.safetensors", draft)
    with Pod(bundle, tmp_path) as pod:
        async with pod.control() as operator:
            await operator.direct(Rung.ENABLED)
            report = await operator.until(lambda it: it.obstacle)
            assert (report.rung, "changed since it was sealed" in report.obstacle) == (
                Rung.UNLOADED,
                True,
            )

            stream = Stream(pod)
            await stream.advance()
            for pid in (pod.process.pid, pod.engine_pid):
                os.kill(pid, signal.SIGTERM)
            await operator.until(lambda it: it.terminating)
            for _ in range(3):
                await operator.until(lambda it: True)
            await stream.advance()
            last_arrival = time.monotonic()
            async with aiohttp.request("POST", f"{pod.url}/v1/completions", json=SHORT) as late:
                assert (late.status, late.headers["Connection"]) == (200, "close")
            await stream.close()
            assert await pod.exited() == 0
            assert time.monotonic() - last_arrival >= 2


async def test_if_the_engine_dies_open_requests_get_an_error_and_the_pod_turns_unhealthy(
    target_folder, tmp_path
):
    with Pod(sealed(target_folder), tmp_path) as pod:
        async with pod.control() as operator:
            await operator.reach()
            stream = Stream(pod)
            whole = asyncio.create_task(pod.complete(**ENDLESS))
            await operator.until(lambda report: report.open_streams == 2)
            await stream.advance()
            os.kill(pod.engine_pid, signal.SIGKILL)
            await stream.task
            assert stream.chunks[-1]["error"]["type"] == "server_error"
            with pytest.raises(AssertionError, match="the engine has stopped"):
                await whole
            report = await operator.until(lambda it: it.obstacle)
            assert (report.rung, await pod.health()) == (Rung.UNLOADED, 503)
            await operator.until(lambda it: it.meter.errors == it.meter.requests == 2)
            assert await pod.exited() == 1
    assert pod.termination_file.read_text() == "the engine process ended with status -9\n"


@pytest.mark.parametrize(
    ("part", "field", "complaint"),
    [
        ("target", "checkpoint", "changed since it was sealed"),
        ("runtime", "kernel_build", "kernels"),
    ],
)
async def test_a_digest_mismatch_ends_the_pod_with_one_line(
    target_folder, tmp_path, part, field, complaint
):
    bundle = sealed(target_folder)
    wrong = getattr(bundle, part).replace(**{field: "sha256:" + "0" * 64})
    with Pod(bundle.replace(**{part: wrong}), tmp_path) as pod:
        assert await pod.exited() == 1
    (line,) = pod.termination_file.read_text().splitlines()
    assert complaint in line
