import random

import pytest

from specrelease_pod.governor.progress import Progress
from specrelease_pod.governor.slices import Slice


def tokens_in_a_round(block):
    ((tokens, request_seconds),) = block.by_level.values()
    return tokens / request_seconds


def run(yield_at, streams=200, rounds=50, speculated_share=0.0):
    """Each stream is met at a random place in its text, as after a stretch at K=0."""
    places = dict(enumerate(random.Random(0).sample(range(10**6), streams)))
    slice_ = Slice(True, 0, rounds, rounds, 10**9, speculated_share)
    for now in range(rounds):
        decoded = {id_: yield_at(place) for id_, place in places.items()}
        places = {id_: place + decoded[id_] for id_, place in places.items()}
        slice_.record(Progress(now, now + 1, decoded, speculated=True, has_drafts=True))
    return slice_.close(rounds)


@pytest.mark.parametrize("phase", [40, 400, 40_000])
def test_easy_text_counts_for_its_share_of_the_tokens_and_not_of_the_time(phase):
    block = run(lambda place: 5 if place // phase % 2 else 1, streams=1000)
    assert tokens_in_a_round(block) == pytest.approx(2 / (1 / 5 + 1), rel=0.05)
    assert phase == 40 or block.tokens / block.request_seconds > 2.2


def test_text_of_one_kind_needs_no_correction_and_nor_does_a_pod_that_was_speculating():
    assert tokens_in_a_round(run(lambda place: 3)) == pytest.approx(3)
    block = run(lambda place: 5 if place // 400 % 2 else 1, speculated_share=1)
    assert tokens_in_a_round(block) == pytest.approx(block.tokens / block.request_seconds)


def test_a_baseline_with_overhead_measures_what_it_would_have_without():
    def measured(overhead):
        slice_, now = Slice(False, 0, 1e-9, 1e9, 10**9, 0), 1.0
        for index in range(400):
            extra = overhead * (index % 4 == 0)
            # Every fourth round reads a prompt, which came as the round before it began.
            waits = (0.02 + extra,) * (index % 4 == 0)
            end = now + 0.01 + extra
            slice_.record(Progress(now, end, {1: 1, 2: 1}, waits, overhead=extra))
            now = end
        return slice_.close(now)

    slowed, plain = measured(0.03), measured(0)
    assert slowed.request_seconds == pytest.approx(plain.request_seconds)
    assert tokens_in_a_round(slowed) == pytest.approx(tokens_in_a_round(plain))
    assert plain.tpot and (slowed.tpot, slowed.ttft) == (plain.tpot, plain.ttft)
