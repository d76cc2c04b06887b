"""The gate of a stock engine: a pod that always speculates, beside one that never does.

The two meet the same arrivals with other requests. Each has a speed of its own for the whole
canary, and the rule for peak load, which could only hold promotions back, is left out.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hack.calibration import pod, trials
from hack.calibration.loads import Load, other_requests
from hack.calibration.pod import Model, Pod, new_blocks, table_of
from hack.calibration.rates import rate, row
from specrelease_api.canary import Gate
from specrelease_api.findings import Look, Peak, Verdict
from specrelease_evidence import gate, pods
from specrelease_evidence.table import Table

HEADS = (
    *("Load", "True gain", "Pods' speeds vary by", "Candidate's share of the load"),
    *("Promoted", "Disabled", "Same-pod rule promotes", "Same-pod rule disables"),
)
CASES = (
    *((0, 0, 1), (0, 0.02, 1), (0, 0.05, 1), (0, 0.02, 0.93), (0, 0.02, 0.6)),
    *((5, 0.02, 1), (30, 0.02, 1), (-20, 0.02, 1)),
)
"""The true gain in percent, the deviation of a pod's speed, and the candidate's relative load."""
_SAFE_AT_PEAK = Peak(replay=Look(pairs=0, verdict=Verdict.PASS, message="assumed"))


def canaries(
    model: Model, load: Load, spread: float, share: float, count: int, rng: np.random.Generator
) -> list[tuple[trials.Ending, trials.Ending]]:
    """Each under the rule between pods, and under the rule for blocks of the same pod."""
    rules, loads = Gate(), (other_requests(load, share, rng), load)
    blocks, endings = new_blocks(rules.looks[-1]), []

    def looks() -> Iterator[tuple[Table, float]]:
        return ((_as_an_agent_sees(table_of(blocks[:size])), 0) for size in rules.looks)

    for start in rng.uniform(0, load.seconds, count):
        for arm, tape in enumerate(loads):
            own = pod.slowed(model, rng.lognormal(0, spread))
            server = Pod(own, tape, start, int(rng.integers(2**62)), promoted=arm == 0)
            server.run_arm(blocks, speculating=arm == 0)
        between, same = (
            trials.run_canary(looks(), _SAFE_AT_PEAK, rules, it) for it in (pods.judge, gate.judge)
        )
        endings.append((between, same))
    return endings


def _as_an_agent_sees(table: Table) -> Table:
    """It has no record of rounds, and so none of the batch."""
    demand = table.request_seconds.sum(axis=1)
    by_level = table.by_level.sum(axis=3, keepdims=True)
    return replace(table, by_level=by_level, weights=demand[:, None], demand=demand)


def rows(load: Load, count: int, rng: np.random.Generator) -> Iterator[str]:
    models = {gain: pod.with_gain(pod.flat, gain, load) for gain in {case[0] for case in CASES}}
    for gain, spread, share in CASES:
        by_rule = zip(*canaries(models[gain], load, spread, share, count, rng), strict=True)
        rates = (
            rate(getattr(ending, outcome) for ending in endings)
            for endings in by_rule
            for outcome in ("promoted", "disabled")
        )
        yield row(load.name, f"{gain:+g}%", f"{spread:.0%}", f"{share:.0%}", *rates)
