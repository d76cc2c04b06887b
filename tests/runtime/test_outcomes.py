"""The same requests end alike on our own server, and on the agent with that as its engine."""

import asyncio
import contextlib
import json
from collections import Counter

import aiohttp
import pytest
from aiohttp.test_utils import TestServer
from yarl import URL

from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive, Grant, Mode, Seen
from specrelease_api.ladder import Rung
from specrelease_api.latency import Latency
from specrelease_api.outcomes import LABELS, RequestOutcome, counts_of
from specrelease_pod.agent.agent import Agent
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.agent.routes import serving_app
from specrelease_pod.serving import config
from tests.api.samples import BUNDLE
from tests.runtime.pods import ENDLESS, Pod, Server, eventually, sealed

SERVED, REFUSED, FAILED, ABANDONED = RequestOutcome
KEY, MOST_BYTES, BATCH, QUEUE = "k", 2000, 2, 1
SHORT = ENDLESS | {"max_tokens": 12}
STREAM = {"stream": True}


class Front:
    """Either kind of pod, as a client and as the operator see it."""

    metric = Server.metric

    def __init__(self, url, session, direct, report):
        self.url, self.session, self.direct, self.report = url, session, direct, report

    def post(self, body, **options):
        data = body if isinstance(body, bytes) else json.dumps(body)
        return self.session.post(f"{self.url}/v1/completions", data=data, **options)

    async def status(self, body, **options):
        async with self.post(body, **options) as response:
            await response.read()
            return response.status

    async def labelled(self):
        return Counter(
            {
                outcome: sum([await self.metric("requests_total", outcome=it) for it in labels])
                for outcome, labels in LABELS.items()
            }
        )

    async def timings(self):
        return [await self.metric(f"{it}_seconds_count") for it in Latency]

    async def until_open(self, count):
        async def is_so():
            return (await self.report()).open_streams == count

        await eventually(is_so)

    async def until_metered(self, outcomes):
        async def meter():
            meter = (await self.report()).meter
            return meter.requests >= len(outcomes) and meter

        expected = counts_of(Counter(outcomes))
        assert (await eventually(meter)).model_dump(
            include=set(expected), by_alias=False
        ) == expected


@pytest.fixture(scope="module")
def pod(target_folder, tmp_path_factory):
    env = {
        config.API_KEY_VARIABLE: KEY,
        config.MAX_QUEUE_VARIABLE: str(QUEUE),
        config.MAX_BODY_VARIABLE: str(MOST_BYTES),
    }
    bundle = sealed(target_folder, runtime={"maxBatch": BATCH})
    with Pod(bundle, tmp_path_factory.mktemp("pod"), env) as pod:
        yield pod


@contextlib.asynccontextmanager
async def ours(pod, session):
    async with pod.control() as operator:

        async def direct(**fields):
            await operator.reach(Rung.TARGET_ONLY, **fields)

        async def report():
            # A new connection is told at once, and an old one only at its next heartbeat.
            async with pod.control() as other:
                return other.last

        yield Front(pod.url, session, direct, report)


@contextlib.asynccontextmanager
async def agent(pod, session):
    bundle = Bundle.model_validate(BUNDLE | {"runtime": {"engine": "vllm"}})
    settings = config.Config(bundle, None, 0, api_key=KEY, max_body_bytes=MOST_BYTES)
    engine = StockEngine(bundle, "m", URL(pod.url))
    engine.driver = type("Unmetered", (type(engine.driver),), {"metrics_path": "/none"})()
    it = Agent(settings, engine, speculative=False)

    async def direct(**fields):
        seen = Seen(boot_id=it.state.boot_id, disable_count=0)
        it.obey(Directive(release_id=it.state.release_id, rung=Rung.ENABLED, seen=seen, **fields))

    async def report():
        return it.state.report

    following = asyncio.create_task(it.run())
    async with engine.session, TestServer(serving_app(settings, it)) as server:
        yield Front(str(server.make_url("")), session, direct, report)
        following.cancel()


@pytest.fixture(params=[ours, agent])
async def front(request, pod):
    async def is_idle():
        return not await pod.metric("open_streams")

    await pod.ready()
    await eventually(is_idle)
    headers = {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(headers=headers) as session, request.param(pod, session) as it:
        await it.direct()
        yield it


async def reads_to_the_end(front):
    for more in ({}, STREAM, {"n": 2}, {"n": 2} | STREAM):
        assert await front.status(SHORT | more) == 200
    return 4 * [SERVED]


async def is_ended_by_a_stop_string(front):
    for more in ({}, STREAM):
        assert await front.status(ENDLESS | {"stop": ["a", "b", "c", "d"]} | more) == 200
    return 2 * [SERVED]


async def hangs_up_at_the_last_finish_reason(front):
    async with front.post(SHORT | STREAM | {"n": 2}) as response:
        for _ in range(2):
            await response.content.readuntil(b'"finish_reason": "length"')
        response.close()
    return [SERVED]


async def hangs_up_in_mid_stream(front):
    async with front.post(ENDLESS | STREAM) as response:
        await response.content.readline()
        response.close()
    return [ABANDONED]


async def hangs_up_before_a_whole_reply(front):
    asking = asyncio.create_task(front.status(ENDLESS))
    await front.until_open(1)
    asking.cancel()
    return [ABANDONED]


async def fills_the_queue_and_leaves(front):
    async with front.post(ENDLESS | STREAM | {"n": BATCH}) as running:
        await running.content.readline()
        async with front.post(ENDLESS | STREAM) as queued:
            assert await front.status(SHORT) == 429
            queued.close()
        running.close()
    return [REFUSED, ABANDONED, ABANDONED]


async def makes_mistakes(front):
    assert await front.status(SHORT, headers={"Authorization": "no"}) == 401
    assert await front.status(SHORT | {"prompt": "x" * MOST_BYTES}) == 413
    assert await front.status(SHORT | {"model": "other"}) == 404
    for body in (b"{", SHORT | {"max_tokens": 10**6}, SHORT | STREAM | {"top_p": 7}):
        assert await front.status(body) == 400
    return 6 * [REFUSED]


@pytest.mark.parametrize(
    "client",
    [
        reads_to_the_end,
        is_ended_by_a_stop_string,
        hangs_up_at_the_last_finish_reason,
        hangs_up_in_mid_stream,
        hangs_up_before_a_whole_reply,
        fills_the_queue_and_leaves,
        makes_mistakes,
    ],
)
async def test_each_request_has_one_outcome_in_the_meter_and_in_the_metrics(front, client):
    before = await front.labelled()
    outcomes = await client(front)
    await front.until_metered(outcomes)
    assert await front.labelled() - before == Counter(outcomes)


async def test_a_refusal_is_not_timed_and_sends_its_client_to_be_balanced_again(front):
    before = await front.timings()
    await front.until_metered(await makes_mistakes(front))
    assert await front.timings() == before
    async with front.post(b"{") as refused, front.post(SHORT) as served:
        assert [it.headers.get("Connection") for it in (refused, served)] == ["close", None]


async def test_requests_are_counted_against_whatever_limit_a_running_pod_is_given(front):
    for limit, result in ((1e-7, "over"), (600.5, "within")):
        await front.direct(latency_limits=dict.fromkeys(Latency, limit))
        assert await front.status(SHORT | STREAM) == 200
        for latency in Latency:
            labels = {"latency": latency, "limit": repr(limit), "result": result}
            assert await front.metric("slo_requests_total", **labels) == 1
        assert await front.metric("slo_requests_total") == len(Latency)


async def test_our_own_blocks_count_requests_that_never_reach_the_engine(pod):
    grant = Grant(mode=Mode.BLOCKS, block_seconds=0.2, block_decode_times=0, allowance=10**9)
    await pod.ready()
    session = aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"})
    async with session, pod.control() as operator:
        await operator.reach(grant=grant)
        front = Front(pod.url, session, None, None)

        async def load():
            while True:
                for client in (makes_mistakes, hangs_up_in_mid_stream):
                    await client(front)

        def has_both(block):
            return block.requests >= block.refused + block.abandoned > block.refused > 0

        async with front.post(ENDLESS | STREAM):
            loading = asyncio.create_task(load())
            await operator.until(lambda it: any(has_both(p.speculative) for p in it.pairs))
            loading.cancel()
