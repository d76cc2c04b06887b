"""What a pod promises besides, if its engine is switched live."""

import asyncio
import json

import pytest

from specrelease_api.control import Grant, Mode
from specrelease_api.ladder import Rung
from specrelease_evidence.evaluation.client import event_data
from tests.conformance.client import ENDLESS, SHORT, STREAM, TOKENS, text_of
from tests.runtime.pods import ON, eventually

LOWER = (Rung.TARGET_ONLY, Rung.PROPOSER_QUIESCED, Rung.UNLOADED)


def test_it_boots_at_k_0(boot):
    report, drafted = boot
    assert (report.rung, report.last_speculative_round, drafted) == (Rung.UNLOADED, None, 0)


@pytest.mark.parametrize("rung", LOWER)
async def test_once_a_lower_state_is_confirmed_no_draft_follows(client, operator, rung):
    earlier = operator.last.last_speculative_round
    async with client.load():
        await client.until(lambda it: it.last_speculative_round != earlier)
        last = (await operator.reach(rung)).last_speculative_round
        await client.text()  # The engine's counter has caught up by its end.
        drafted = await client.drafted()
        await client.text()
    report = await client.until(lambda it: it.meter.tokens >= 2 * TOKENS)
    assert (await client.drafted(), report.last_speculative_round) == (drafted, last)


async def test_a_grant_that_has_expired_allows_no_draft(client, operator):
    await operator.direct(Rung.ENABLED, ON.replace(expires_in=0.2))
    await operator.until(lambda it: it.rung is Rung.TARGET_ONLY)
    drafted = await client.drafted()
    await client.text()
    await client.until(lambda it: it.meter.tokens >= TOKENS)
    assert await client.drafted() == drafted


async def test_streams_are_whole_and_equal_however_often_it_is_switched(client, operator):
    async def read():
        async with client.post(ENDLESS | STREAM) as response:
            async for line in response.content:
                if data := event_data(line):
                    pieces.extend(map(text_of, json.loads(data)["choices"]))

    async def advance():
        async def has_advanced():
            assert not reading.done(), reading.result()
            return len(pieces) > goal

        goal = len(pieces) + 10
        await eventually(has_advanced)

    pieces, reading = [], asyncio.create_task(read())
    try:
        async with client.load() as replies:
            for rung in LOWER:
                earlier = (await operator.reach(rung)).last_speculative_round
                await advance()
                await operator.reach(Rung.ENABLED)
                await client.until(lambda it, then=earlier: it.last_speculative_round != then)
                await advance()
    finally:
        reading.cancel()
    assert not (await operator.reach(Rung.TARGET_ONLY)).disables
    throughout = "".join(pieces)
    plain = await client.text(SHORT | {"max_tokens": max(len(throughout), TOKENS)})
    assert set(replies) == {plain[:TOKENS]}
    assert plain.startswith(throughout)


async def test_blocks_wait_for_an_allowance_and_never_pass_it(pod, client, operator):
    grant = Grant(mode=Mode.BLOCKS, trial="blocks", block_seconds=0.3, block_decode_times=0)
    await operator.reach(grant=grant)
    drafted, pairs = await client.drafted(), []
    async with client.load():
        report = await client.until(lambda it: it.meter.tokens > 3 * TOKENS)
        assert (report.meter.speculated_tokens, report.pairs) == (0, ())
        assert await client.drafted() == drafted
        while len(pairs) < 2:
            allowance = operator.last.meter.tokens // 3
            await operator.direct(Rung.ENABLED, grant.replace(allowance=allowance))
            pairs += (await operator.until(lambda it: True)).pairs
            assert operator.last.meter.speculated_tokens <= allowance
    assert operator.last.meter.speculated_tokens
    assert all(pair.speculative.tokens and pair.baseline.tokens for pair in pairs)
    async with pod.control() as successor:
        assert list(successor.last.pairs[: len(pairs)]) == pairs
