import pytest

from specrelease_api.control import Grant, Mode, Replayed
from specrelease_api.ladder import Rung
from specrelease_api.outcomes import RequestOutcome
from specrelease_pod.governor.clock_blocks import ClockBlocks
from specrelease_pod.governor.requests import RequestRecord
from specrelease_pod.governor.turns import LAG_SECONDS, takes_requests

SERVED = RequestOutcome.SERVED
BLOCKS = Grant(mode=Mode.BLOCKS, trial="t", block_seconds=10, pod_tokens_per_second=100)


@pytest.mark.parametrize("exposure", [0.05, 0.25, 0.45])
def test_turns_keep_a_pod_that_is_half_of_the_service_within_its_exposure(exposure):
    total = spent = 0
    history = [False] * int(LAG_SECONDS)
    for _ in range(20_000):
        grant = BLOCKS.replace(allowance=int(exposure * total))
        state = {"in_turn": history[-1], "spent": spent, "washout_seconds": 2}
        history.append(takes_requests(grant, Rung.ENABLED, **state))
        total, spent = total + 200, spent + 100 * history[-1 - int(LAG_SECONDS)]
        assert spent <= exposure * total
    assert spent / total == pytest.approx(exposure, rel=0.02)


@pytest.mark.parametrize(
    ("grant", "goal"),
    [
        (BLOCKS, Rung.TARGET_ONLY),
        (BLOCKS.replace(mode=Mode.ON), Rung.DRAINING),
        (BLOCKS.replace(mode=Mode.SHADOW), Rung.ENABLED),
        (BLOCKS.replace(replay=Replayed()), Rung.ENABLED),
    ],
)
def test_no_allowance_lets_in_a_pod_that_is_not_to_speculate_for_clients(grant, goal):
    rich = grant.replace(allowance=10**9)
    assert not takes_requests(rich, goal, in_turn=True, spent=0, washout_seconds=0)


def test_a_block_counts_only_if_the_pod_was_full_from_its_start_to_its_end():
    blocks = ClockBlocks(speculative=True)
    blocks.regrant(BLOCKS, now=0)
    for second in range(9, 45):
        blocks.arrive(second)
        blocks.measure(RequestRecord(SERVED, second, second + 0.9, 0.1, 41, (40, 0.8)), beside=0)
    blocks.interrupt()
    blocks.advance(50)
    halves = blocks.trial.pop_pairs()
    assert [(it.ended_at, it.baseline.seconds) for it in halves] == [(30, 0), (40, 0)]
    block = halves[0].speculative
    assert (block.requests, block.tokens, block.request_seconds) == (10, 400, pytest.approx(8))
