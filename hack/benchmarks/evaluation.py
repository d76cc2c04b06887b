"""The error rates of `specrelease evaluate`, by seeded simulation around its own statistics."""

import argparse

import numpy as np
from scipy.stats import binomtest

from specrelease_api.findings import Verdict
from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.evaluation.design import Design
from specrelease_evidence.evaluation.effects import Measure, effect_on
from specrelease_evidence.evaluation.experiment import (
    Arm,
    Contender,
    PlayedBlock,
    ReplyOutcome,
    Sample,
    freeze,
)
from specrelease_evidence.evaluation.schedule import Schedule
from specrelease_evidence.evaluation.verdicts import decide

REQUESTS = 12
ONE_CLIENT = [{"process": "closed", "concurrency": 1}]


class World:
    """Lengths are skewed, a block's requests share its load, and one in four speculates well."""

    def __init__(self, bursty):
        self.swing = 0.7 if bursty else 0.15
        self.scale = 1.0
        _, (base, ours) = self.draw(np.random.default_rng(0), 200_000, [1.0])
        self.scale = ours[0].sum() / base[0].sum()
        self.tail = np.quantile(ours[1], 0.99) / np.quantile(base[1], 0.99) / self.scale
        self.ttft = np.median(ours[2]) / np.median(base[2]) / self.scale

    def draw(self, random, blocks, speeds):
        """Tokens, and (seconds, tpot, ttft) for each arm. `speeds` are the true goodput ratios."""
        shape = (blocks, REQUESTS)
        tokens = np.clip(random.lognormal(4, 0.7, shape), 8, 512).round()
        load = random.lognormal(0, self.swing, (blocks, 1))
        copies = random.random(shape) < 0.25
        arms = []
        for speed in (None, *speeds):
            machine = random.lognormal(0, 0.06, (blocks, 1))
            tpot = 0.02 * load**0.5 * machine * random.lognormal(0, 0.1, shape)
            ttft = 0.2 * load * machine * random.exponential(1, shape)
            if speed:
                tpot *= np.where(copies, 0.4, 1.0) * load**0.1 / (speed * self.scale)
                ttft /= speed * self.scale
            arms.append((ttft + tpot * tokens, tpot, ttft))
        return tokens, arms

    def trials(self, random, blocks, speeds):
        tokens, arms = self.draw(random, blocks, speeds)
        fixed = {"segment": "", "outcome": ReplyOutcome.COMPLETED, "keeps_promise": True}

        def arm(rows):
            samples = (Sample(tokens=n, seconds=s, tpot=p, ttft=f, **fixed) for n, s, p, f in rows)
            return Arm(seconds=1, samples=tuple(samples))

        return [
            PlayedBlock(
                experiment="",
                cell=0,
                block=at,
                whole=True,
                arms={
                    str(name): arm(np.array([tokens[at], *(it[at] for it in times)]).T.tolist())
                    for name, times in enumerate(arms)
                },
            )
            for at in range(blocks)
        ]


def coverage(world, blocks, runs):
    """How often each 95% interval held the truth."""
    random, margins = np.random.default_rng(1), Design().margins
    truths = {Measure.GOODPUT: 1, Measure.TAIL: world.tail, Measure.TTFT: world.ttft}
    held = {}
    for _ in range(runs):
        trials = world.trials(random, blocks, [1.0])
        arms = [[trial.arms[name].samples for trial in trials] for name in "10"]
        for measure, truth in truths.items():
            if effect := effect_on(measure, *arms, margins):
                lower, upper = effect.interval(0.025)
                held[measure] = held.get(measure, 0) + (lower <= 100 * (truth - 1) <= upper)
    return held


def verdicts(world, speeds, runs, role="gain", **settings):
    """The runs in which any candidate passed, and in which any failed."""
    design = Design(matrix=[{"role": role, "arrivals": ONE_CLIENT}], **settings)
    policies = [Contender(name=str(it), model="") for it in range(len(speeds) + 1)]
    manifest, _ = freeze(Schedule(design, BUILT_IN, ()), policies, "token", [None])
    random = np.random.default_rng(2)
    passed = failed = 0
    for _ in range(runs):
        trials = world.trials(random, design.looks[-1], speeds)
        found = {decision.verdict for decision in decide(manifest, trials)}
        passed, failed = passed + (Verdict.PASS in found), failed + (Verdict.FAIL in found)
    return passed, failed


def rate(count, runs):
    low, high = binomtest(count, runs).proportion_ci()
    return f"{count / runs:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--load", choices=("steady", "bursty"), action="append")
    parser.add_argument("--case", type=int, action="append", help="0 is coverage")
    options = parser.parse_args()
    runs, cases = options.runs, options.case or range(7)
    # A wide margin on the tail leaves the claim about goodput as the only obstacle.
    only_gain = {"tail_quantile": 0.9, "max_tail_increase_percent": 1000}
    looks = {"looks": (10, 20, 40), "spending": "pocock"}
    for load in options.load or ("steady", "bursty"):
        world = World(load == "bursty")
        for blocks in (5, 20) if 0 in cases else ():
            for measure, held in coverage(world, blocks, runs).items():
                print(
                    f"{load}: {measure} covered on {blocks} blocks: {rate(held, runs)}", flush=True
                )
        at_tail = {"max_loss_percent": 90, "max_tail_increase_percent": 100 * (world.tail - 1)}
        for number, (name, speeds, settings) in enumerate(
            (
                ("one at the gain's margin", [1.05], {"margins": only_gain}),
                ("three at it, three looks", [1.05] * 3, {"margins": only_gain, **looks}),
                ("three with no gain, three looks", [1.0] * 3, {"margins": only_gain, **looks}),
                ("one with a 20% gain", [1.2], {}),
                ("one with a 20% loss", [0.8], {}),
                ("one at the tail's margin", [1.0], {"margins": at_tail, "role": "no-harm"}),
            ),
            start=1,
        ):
            if number in cases:
                passed, failed = verdicts(world, speeds, runs, **settings)
                print(
                    f"{load}: {name}: pass {rate(passed, runs)}, fail {rate(failed, runs)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
