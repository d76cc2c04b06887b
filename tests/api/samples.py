"""Values that several tests start from."""

import math

from specrelease_api.blocks import Block, Moments, Pace, Pair, bucket_of
from specrelease_api.ladder import LADDER
from specrelease_api.receipts import (
    CorrectnessReport,
    DrillReport,
    Profile,
    Receipt,
    ReplayReport,
    Saturation,
)

DIGEST = "sha256:" + "a" * 64
OTHER_DIGEST = "sha256:" + "b" * 64
BUNDLE = {"target": {"model": "org/target"}, "proposer": {"method": "ngram"}}


def replay(gain_at_the_cap):
    saturation = None
    if gain_at_the_cap is not None:
        saturation = Saturation(concurrency=32, pairs=pairs(10, gain_at_the_cap))
    return ReplayReport(
        baseline_tokens_per_second=50, speculative_tokens_per_second=90, saturation=saturation
    )


def receipt(hardware="cpu", **changes):
    return Receipt(
        release_id=DIGEST,
        hardware=hardware,
        row_invariant=True,
        kv_tokens=4096,
        kv_tokens_needed=1024,
        profile=Profile(hardware=hardware, kernel_build=DIGEST, surface={"rows": 1}),
        correctness=CorrectnessReport(requests=4, failures=0, proposed=40, accepted=20),
        drill=DrillReport(rungs=LADDER[1:5], requests=2, failures=0, freed_bytes=1),
        replay=replay(0.1),
    ).replace(**changes)


def block(rate, *, seconds=30.0, load=1, tpot=None, ttft=0.1, **outcomes):
    return Block(
        seconds=seconds,
        tokens=round(rate * seconds * load),
        request_seconds=seconds * load,
        tpot={bucket_of(tpot or 1 / rate): 100},
        ttft={bucket_of(ttft): 20},
        **{"requests": 20} | outcomes,
    )


def pairs(count, gain, noise=0.02, load=1, **speculative):
    """Pairs whose gains alternate around `gain`."""
    return tuple(
        Pair(
            ended_at=index,
            speculative=block(
                50 * (1 + gain) * (1 + noise * (-1) ** index), load=load, **speculative
            ),
            baseline=block(50, load=load),
        )
        for index in range(count)
    )


def pace(level, goodput, count=20, ttft=0.1, with_waiting=False):
    def moments(value):
        return sum(
            (Moments.of(math.log(value) + 0.05 * (-1) ** i) for i in range(count)), Moments()
        )

    return Pace(
        level=level, with_waiting=with_waiting, goodput=moments(goodput), ttft=moments(ttft)
    )
