"""The comparison with the serving revision: one pod of each, in the default last stage.

The candidate runs its pairs of blocks, and so brings the backlog of K=0 into those that are timed.
The comparison is asked after every pair, until it decides or the looks run out.
"""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hack.calibration import pod
from hack.calibration.loads import Load, other_requests
from hack.calibration.pod import Model, Pod, new_blocks
from hack.calibration.rates import rate, row
from specrelease_api.canary import Gate
from specrelease_api.findings import Verdict
from specrelease_evidence.revisions import compare

HEADS = ("Load", "Candidate", "Its share of the load", "Passed", "Failed", "Minutes")
SERVING = pod.flat(1.4)
CASES = (
    ("The same", SERVING, 1),
    ("The same", SERVING, 0.6),
    ("The same", SERVING, 1.6),
    ("Twice as fast", pod.slowed(SERVING, 0.5), 1),
    ("10% slower", pod.slowed(SERVING, 1 / 0.9), 1),
    ("20% slower: the margin", pod.slowed(SERVING, 1 / 0.8), 1),
    ("A proposer that is 35% slower", pod.flat(1.4 / 0.65), 1),
    ("`maxBatch: 4`", replace(SERVING, batch_cap=4), 1),
)
"""A share above 1 lightens the serving pod's load instead."""
# Both pods earn the stage's 25%, and one spends it.
_EXPOSURE = 0.5


def canaries(
    model: Model, load: Load, share: float, count: int, rng: np.random.Generator
) -> list[tuple[Verdict, float]]:
    """Each one's verdict, and the seconds that it took."""
    gate, blocks, endings = Gate(), new_blocks(1), []
    ours, theirs = (other_requests(load, it, rng) for it in (share, 1 / share))
    for start in rng.uniform(0, load.seconds, count):
        candidate = Pod(replace(model, exposure=_EXPOSURE), ours, start, int(rng.integers(2**62)))
        serving = Pod(SERVING, theirs, start, int(rng.integers(2**62)), promoted=True)
        candidate.start_timing()
        serving.start_timing()
        for _ in range(gate.looks[-1]):
            serving.speculate_until(seconds := candidate.run_pairs(blocks))
            verdict = compare(candidate.paces(), serving.paces(), gate)[0].verdict
            if verdict is not Verdict.INSUFFICIENT:
                break
        endings.append((verdict, seconds))
    return endings


def rows(load: Load, count: int, rng: np.random.Generator) -> Iterator[str]:
    for name, model, share in CASES:
        verdicts, seconds = zip(*canaries(model, load, share, count, rng), strict=True)
        rates = (rate(it is wanted for it in verdicts) for wanted in (Verdict.PASS, Verdict.FAIL))
        yield row(load.name, name, f"{share:.0%}", *rates, f"{statistics.median(seconds) / 60:.0f}")
