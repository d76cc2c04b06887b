"""A replay at the batch cap goes on while it is noisy, and passes a margin once in twenty."""

import numpy as np
import pytest

from specrelease_api.blocks import Block, Pair
from specrelease_api.canary import Gate
from specrelease_api.receipts import Saturation
from specrelease_evidence import peak
from specrelease_evidence.saturation import LEAST_PAIRS, MOST_PAIRS, is_enough

PLAIN = Block(seconds=1, tokens=1000, request_seconds=16)


def replay(rng, ratio, spread):
    pairs = []
    while not is_enough(pairs):
        tokens = round(1000 * ratio * rng.lognormal(-(spread**2) / 2, spread))
        pairs.append(Pair(ended_at=0, speculative=PLAIN.replace(tokens=tokens), baseline=PLAIN))
    return Saturation(concurrency=16, pairs=tuple(pairs))


@pytest.mark.parametrize(
    ("ratio", "spread", "pairs"),
    [(1, 0.02, LEAST_PAIRS), (2, 0.2, LEAST_PAIRS), (0.5, 0.2, LEAST_PAIRS), (1, 0.3, MOST_PAIRS)],
)
def test_only_a_close_and_noisy_replay_goes_on(ratio, spread, pairs):
    assert len(replay(np.random.default_rng(0), ratio, spread).pairs) == pairs


@pytest.mark.parametrize(
    ("ratio", "backs_off", "least", "most"),
    [(1, True, 0.7, 1), (0.95, True, 0, 0.055), (1.05, False, 0, 0.055)],
)
def test_breaking_even_mostly_passes_and_the_margin_seldom(ratio, backs_off, least, most):
    rng = np.random.default_rng(0)
    peaks = (
        peak.begin([replay(rng, ratio, 0.1)], Gate(), backs_off=backs_off) for _ in range(1000)
    )
    assert least <= np.mean([bool(peak.assurance(it)) for it in peaks]) <= most
