"""What the promises are tried on, given an engine's fixture `started`."""

import asyncio

import pytest

from specrelease_api.ladder import Rung
from tests.conformance.client import client_of


@pytest.fixture(scope="module")
def boot(started):
    """Its first report once it has loaded, and its drafts for a request before any directive."""

    async def watch():
        await started.ready()
        async with client_of(started) as client:
            report = await client.until(lambda it: it.hardware)
            assert report.obstacle is None
            await client.text()
            return report, await client.drafted()

    return asyncio.run(watch())


@pytest.fixture
def pod(started, boot):
    return started


@pytest.fixture
async def operator(pod):
    async with pod.control() as operator:
        yield operator


@pytest.fixture
async def client(pod, operator):
    """Of a pod that is idle and speculates, with its meter at zero."""
    async with client_of(pod) as client:
        await client.until(lambda it: not it.open_streams)
        await operator.reach(Rung.ENABLED)
        yield client
