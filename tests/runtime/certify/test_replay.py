"""Replayed traffic and the replay at saturation, in a real pod."""

import json

import pytest

from specrelease_api.control import Grant, Mode, Replayed
from specrelease_api.ladder import Rung
from tests.runtime.pods import ENDLESS, LETTERS, Pod, sealed

SHORT = ENDLESS | {"max_tokens": 40}
SECRET = "a prompt that must stay private"


@pytest.fixture(scope="module")
def shared(target_folder, tmp_path_factory):
    """Its draft is its target, so every draft is right and none is worth its cost."""
    proposer = {"method": "draft", "model": str(target_folder), "maxDepth": 4}
    bundle = sealed(target_folder, proposer, runtime={"maxBatch": 4, "maxContext": 512})
    with Pod(bundle, tmp_path_factory.mktemp("pod")) as pod:
        yield pod


@pytest.fixture
async def operator(shared):
    await shared.ready()
    async with shared.control() as operator:
        yield operator


def replaying(path=None, mode=Mode.BLOCKS):
    replay = Replayed(workload=path and str(path), concurrency=2)
    return Grant(mode=mode, block_seconds=0.1, block_decode_times=0, replay=replay)


def write(path, *records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


async def test_certification_compares_both_arms_at_the_batch_cap(operator):
    await operator.direct(Rung.TARGET_ONLY, Grant(), certify="1")
    report = await operator.until(lambda it: it.receipt or it.obstacle)
    saturation = report.receipt.replay.saturation
    assert (saturation.concurrency, len(saturation.pairs) >= 10) == (4, True)
    plain, speculative = (
        sum(getattr(pair, arm).tokens for pair in saturation.pairs)
        for arm in ("baseline", "speculative")
    )
    assert 0.9 * 12 * len(saturation.pairs) < plain <= 12 * len(saturation.pairs)
    assert speculative > 3 * plain


async def test_pairs_come_with_no_client_and_a_client_is_served_at_depth_zero(operator, tmp_path):
    record = {"prompt": "abcd", "max_tokens": 50, "logit_bias": LETTERS}
    await operator.reach(grant=replaying(write(tmp_path / "prompts.jsonl", record)))
    await operator.until(lambda it: it.pairs and it.meter.replayed_requests)
    reply = await operator.pod.complete(**SHORT)
    assert reply["usage"]["speculation"] == {"accepted": 0, "rejected": 0}
    meter = (await operator.until(lambda it: it.meter.requests and it.meter.tokens >= 40)).meter
    assert (meter.requests, meter.tokens, meter.speculated_tokens) == (1, 40, 0)

    await operator.reach(Rung.UNLOADED, replaying())
    assert await operator.pod.metric("kv_pages", state="used") == 0


async def test_a_shadow_stage_scores_proposals_on_the_built_in_workload(operator):
    await operator.reach(grant=replaying(mode=Mode.SHADOW))
    meter = (await operator.until(lambda it: it.meter.shadow_proposals > 20)).meter
    assert meter.shadow_matches == meter.shadow_proposals


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (None, "cannot be read"),
        ({"note": SECRET}, "line 1"),
        ({"prompt": SECRET * 100}, "context_length_exceeded"),
        ({"prompt": SECRET, "tools": [{"type": "function"}]}, "unsupported_parameter in tools"),
    ],
)
async def test_a_workload_that_cannot_be_used_is_reported(operator, tmp_path, record, words):
    path = write(tmp_path / "prompts.jsonl", record) if record else tmp_path / "missing"
    await operator.reach(grant=replaying(path))
    obstacle = (await operator.until(lambda it: it.obstacle)).obstacle
    assert words in obstacle and str(path) in obstacle
    assert SECRET not in obstacle + operator.pod.log.read_text()
