"""The built-in engine keeps every promise, and counts the requests that its own front refuses."""

import asyncio

import pytest

from specrelease_api.control import Grant, Mode
from specrelease_pod.serving.config import MAX_QUEUE_VARIABLE
from tests.conformance import outcomes, pods
from tests.conformance.client import ENDLESS, SHORT, STREAM
from tests.conformance.every_pod import *  # noqa: F403
from tests.conformance.switching import *  # noqa: F403
from tests.runtime.pods import Pod, sealed


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    bundle = sealed(pods.write_target(folder), runtime=pods.LIMITS)
    with Pod(bundle, folder, pods.ENV | {MAX_QUEUE_VARIABLE: "1"}) as pod:
        yield pod


async def test_requests_that_it_sheds_or_that_leave_its_queue_are_counted(client):
    async def fills_the_queue_and_leaves(client):
        async with client.post(ENDLESS | STREAM | {"n": pods.BATCH}) as running:
            await running.content.readline()
            async with client.post(ENDLESS | STREAM) as queued:
                assert await client.status(SHORT) == 429
                queued.close()
            running.close()
        return [outcomes.REFUSED, outcomes.ABANDONED, outcomes.ABANDONED]

    await outcomes.is_counted_alike(client, fills_the_queue_and_leaves)


async def test_its_blocks_count_requests_that_never_reach_the_engine(client, operator):
    async def load():
        while True:
            await outcomes.makes_mistakes(client)
            await outcomes.hangs_up_in_mid_stream(client)

    def has_both(block):
        return block.requests >= block.refused + block.abandoned > block.refused > 0

    grant = Grant(mode=Mode.BLOCKS, block_seconds=0.2, block_decode_times=0, allowance=10**9)
    await operator.reach(grant=grant)
    async with client.post(ENDLESS | STREAM):
        loading = asyncio.create_task(load())
        await operator.until(lambda it: any(has_both(pair.speculative) for pair in it.pairs))
        loading.cancel()
