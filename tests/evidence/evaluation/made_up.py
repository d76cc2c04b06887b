"""Experiments whose measurements are invented, for what is computed from them."""

from random import Random

from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.evaluation.design import Design
from specrelease_evidence.evaluation.experiment import Arm, Contender, PlayedBlock, Sample, freeze
from specrelease_evidence.evaluation.schedule import Schedule

MATRIX = [
    {"role": "gain", "arrivals": [{"process": "open", "rate": 1}]},
    {"role": "no-harm", "arrivals": [{"process": "open", "rate": 4}]},
    {"role": "exploratory", "arrivals": [{"process": "bursty", "rate": 2}]},
]
COUNTERS = {"accepted:1": 6, "rejected:1": 4, "accepted:2": 5, "rejected:2": 1, "rounds:2": 10}


def experiment(speeds, prompts=BUILT_IN, model="m", noise=0.03, seed=0, **settings):
    """`speeds` gives each candidate's true speed in each cell."""
    design = Design(
        **{"matrix": MATRIX, "looks": [10], "margins": {"tailQuantile": 0.9}} | settings
    )
    policies = [Contender(name=name, model=model) for name in ("base", *speeds)]
    capacities = [None] * len(design.cells())
    manifest, blocks = freeze(Schedule(design, prompts, ()), policies, "token", capacities)
    random, id_ = Random(seed), manifest.id

    def arm(block, speed):
        tpot = 0.02 / (speed or 1) * random.lognormvariate(0, noise)
        times = {"tokens": 50, "ttft": 0.1, "tpot": tpot, "seconds": 50 * tpot}
        samples = [
            Sample(
                segment=it.prompt.segment,
                outcome="completed",
                keeps_promise=speed and True,
                **times,
            )
            for it in block.requests
        ]
        return Arm(seconds=12, samples=samples, counters=speed and COUNTERS)

    return manifest, [
        PlayedBlock(
            experiment=id_,
            cell=cell,
            block=number,
            whole=True,
            arms={"base": arm(block, None)}
            | {name: arm(block, it[cell]) for name, it in speeds.items()},
        )
        for cell, row in enumerate(blocks)
        for number, block in enumerate(row)
    ]


def altered(trials, policy, where, count=1, **changes):
    """The first `count` samples of each trial that `where` picks."""

    def alter(trial):
        arm = trial.arms[policy]
        samples = (*(it.replace(**changes) for it in arm.samples[:count]), *arm.samples[count:])
        return trial.replace(arms=trial.arms | {policy: arm.replace(samples=samples)})

    return [alter(trial) if where(trial) else trial for trial in trials]
