"""The same requests end alike on every engine, in the report and in the metrics."""

import asyncio
import re
from collections import Counter

import pytest

from specrelease_api.latency import Latency
from specrelease_api.outcomes import LABELS, RequestOutcome, counts_of
from tests.conformance.client import CHAT, ENDLESS, SHORT, STREAM, chat
from tests.conformance.pods import CONTEXT, MOST_BYTES

SERVED, REFUSED, FAILED, ABANDONED = RequestOutcome


async def reads_to_the_end(client):
    for more in ({}, STREAM, {"n": 2}, {"n": 2} | STREAM):
        # vLLM gives only one greedy choice.
        assert await client.status(SHORT | {"temperature": 0.01} | more) == 200
    return 4 * [SERVED]


async def is_ended_by_a_stop_string(client):
    stop = {"stop": [(await client.text())[-2:]]}
    for more in ({}, STREAM):
        assert await client.status(ENDLESS | stop | more) == 200
    return 3 * [SERVED]


async def hangs_up_at_the_last_finish_reason(client):
    async with client.post(SHORT | STREAM | {"n": 2, "temperature": 0.01}) as response:
        for _ in range(2):
            while not re.search(
                rb'"finish_reason": ?"length"', await anext(aiter(response.content))
            ):
                pass
        response.close()
    return [SERVED]


async def hangs_up_in_mid_stream(client):
    async with client.post(ENDLESS | STREAM) as response:
        await response.content.readline()
        response.close()
    return [ABANDONED]


async def hangs_up_before_a_whole_reply(client):
    asking = asyncio.create_task(client.status(ENDLESS))
    await client.until(lambda it: it.open_streams)
    asking.cancel()
    return [ABANDONED]


async def makes_mistakes(client):
    assert await client.status(SHORT, key="wrong-key") == 401
    assert await client.status(SHORT | {"prompt": "x" * MOST_BYTES}) == 413
    too_long = SHORT | {"prompt": "x" * (CONTEXT + 1)}
    for body in (b"{", too_long, too_long | STREAM):
        assert await client.status(body) == 400
    for messages in ("hi", [{"content": "hi"}]):
        assert await client.status(chat("hi") | {"messages": messages}, CHAT) == 400
    return 7 * [REFUSED]


async def is_counted_alike(client, behaviour):
    async def labelled():
        counts = Counter()
        for outcome, labels in LABELS.items():
            for label in labels:
                counts[outcome] += await client.pod.metric("requests_total", outcome=label)
        return counts

    before = await labelled()
    outcomes = Counter(await behaviour(client))
    meter = (await client.until(lambda it: it.meter.requests >= outcomes.total())).meter
    expected = counts_of(outcomes)
    assert meter.model_dump(include=set(expected), by_alias=False) == expected
    assert await labelled() - before == outcomes


@pytest.mark.parametrize(
    "behaviour",
    [
        reads_to_the_end,
        is_ended_by_a_stop_string,
        hangs_up_at_the_last_finish_reason,
        hangs_up_in_mid_stream,
        hangs_up_before_a_whole_reply,
        makes_mistakes,
    ],
)
async def test_each_request_has_one_outcome_in_the_meter_and_in_the_metrics(client, behaviour):
    await is_counted_alike(client, behaviour)


async def test_a_refusal_is_not_timed_and_sends_its_client_to_be_balanced_again(pod, client):
    async def timings():
        return [await pod.metric(f"{it}_seconds_count") for it in Latency]

    before = await timings()
    await is_counted_alike(client, makes_mistakes)
    assert await timings() == before
    async with client.post(b"{") as refused, client.post(SHORT) as served:
        assert [it.headers.get("Connection") for it in (refused, served)] == ["close", None]


async def test_requests_are_counted_against_whatever_limit_a_running_pod_is_given(
    pod, client, operator
):
    for limit, result in ((1e-9, "over"), (600.5, "within")):
        await operator.reach(latency_limits=dict.fromkeys(Latency, limit))
        await client.streamed()
        await client.until(lambda it: it.meter.requests)
        for latency in Latency:
            labels = {"latency": latency, "limit": repr(limit), "result": result}
            assert await pod.metric("slo_requests_total", **labels) == 1
        assert await pod.metric("slo_requests_total") == len(Latency)
