import math

import pytest

from specrelease_api.blocks import level_of
from specrelease_pod.governor.pace import Paces
from specrelease_pod.governor.progress import Progress


def goodputs(paces):
    return {
        (it.level, it.with_waiting): pytest.approx(math.exp(it.goodput.mean))
        for it in paces.by_level.values()
    }


def test_requests_that_wait_count_toward_the_load_and_the_time():
    paces = Paces()
    paces.record_round(Progress(0, 1, {1: 50, 2: 50}), block_seconds=3, open_requests=8)
    assert goodputs(paces) == {(level_of(2), False): 50, (level_of(8), True): 12.5}


def test_an_agent_counts_the_time_to_first_token_as_waiting():
    paces = Paces()
    paces.record(Progress(0, 1, {1: 50}, first_token_seconds=(4,)), block_seconds=3)
    assert goodputs(paces) == {(0, False): 50, (0, True): 10}


def test_the_waits_of_a_full_pod_are_reported_at_its_full_batch():
    paces = Paces()
    paces.record_round(Progress(0, 0.01, {1: 1}, (20,)), block_seconds=3, open_requests=9)
    paces.record_round(Progress(0, 1, {1: 50, 2: 50}), block_seconds=3, open_requests=9)
    assert math.exp(paces.by_level[level_of(2), False].ttft.mean) == pytest.approx(20)
