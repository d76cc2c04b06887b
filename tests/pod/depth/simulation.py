"""A policy under traffic whose acceptance and round times are known."""

import random
from collections import Counter
from dataclasses import dataclass, field

from specrelease_pod.depth.acceptance import segment_of
from specrelease_pod.depth.adaptive import Adaptive
from specrelease_pod.depth.costs import Timing
from specrelease_pod.depth.decision import Demand
from specrelease_pod.depth.profile import Point

DEEPEST = 5


@dataclass(frozen=True)
class Machine:
    """Seconds for a round, for each row, and for each step of the proposer."""

    fixed: float = 0.01
    row: float = 0.0005
    draft: float = 0.0

    def seconds(self, rows, depth):
        return self.fixed + self.row * rows + self.draft * depth

    def profile(self, batches=(1, 4, 16, 32), contexts=(64, 1024)):
        return [
            Point(batch, k, self.seconds(batch * (k + 1), k), context, self.draft * k)
            for batch in batches
            for context in contexts
            for k in (0, 2, DEEPEST)
        ]


@dataclass
class Run:
    tokens: int = 0
    seconds: float = 0.0
    depths: list = field(default_factory=list)
    drafts: Counter = field(default_factory=Counter)

    @property
    def goodput(self):
        return self.tokens / self.seconds

    def share(self, *depths):
        later = self.depths[len(self.depths) // 2 :]
        return sum(depth in depths for depth in later) / len(later)


def adaptive(machine, **grid):
    policy = Adaptive(DEEPEST)
    policy.seed(machine.profile(**grid), "generation")
    return policy


def simulate(policy, machine, batch, rates, rounds=1500, pace=1.0, **demand):
    """Request `i` has proposals of strength `i % len(rates)`, accepted at that rate."""
    chance, run = random.Random(0), Run()
    for _ in range(rounds):
        depth = policy.choose(Demand(batch, 100, **demand)).depth
        outcomes, drafts, tokens = [], 0, batch
        for request in range(batch if depth else 0):
            strength = request % len(rates)
            segment = segment_of(strength, 0.6, 0, 100)
            right = next((at for at in range(depth) if chance.random() > rates[strength]), depth)
            kept = min(depth, policy.worth(segment))
            compared = min(kept + 1, depth)
            outcomes.append((segment, depth, depth, compared, min(right, compared)))
            drafts, tokens = drafts + kept, tokens + min(right, kept)
            run.drafts[strength] += kept
        seconds = machine.seconds(batch + drafts, depth) * pace
        proposing, noise = machine.draft * depth * pace, chance.uniform(0.9, 1.1)
        timing = Timing(batch, 100, depth, drafts, tokens, seconds * noise, proposing * noise, True)
        policy.observe(timing, outcomes)
        run.tokens, run.seconds = run.tokens + tokens, run.seconds + seconds
        run.depths.append(depth)
    return run
