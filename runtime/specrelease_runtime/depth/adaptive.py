"""The policy that takes the feasible depth with the best goodput, and probes the others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from specrelease_runtime.depth.acceptance import Outcome, Segment
from specrelease_runtime.depth.costs import Timing, bucket_of
from specrelease_runtime.depth.decision import Candidate, Choice, Decision, Demand, Why
from specrelease_runtime.depth.goodput import Market
from specrelease_runtime.depth.policies import DepthPolicy

_ENABLE_GAIN = 1.015
_DISABLE_GAIN = 0.99
_SWITCH_GAIN = 1.005
_PROBE_ROUNDS = 2
# A draft model may first have to read the prompt, a chunk in each round.
_LONGEST_PROBE = 32


class _Doubt(Enum):
    """What the choice in force hides, and so what a probe finds out."""

    ACCEPTANCE = auto()
    """Whether more drafts would be right."""
    ROWS = auto()
    """What more rows cost."""
    BASELINE = auto()
    """What K=0 costs."""


# The share of the time that each kind of probe may lose, and must save up first.
_PROBE_BUDGETS = {_Doubt.ACCEPTANCE: 0.004, _Doubt.ROWS: 0.002, _Doubt.BASELINE: 0.001}


@dataclass(slots=True)
class _Probe:
    doubt: _Doubt
    decision: Decision
    wanted_rounds: int
    rounds: int = 0


_Situation = tuple[int, int, int, bool, bool]
"""Buckets of rows and context, the depth that fits, and whether it is supported and crowded."""


class Adaptive(DepthPolicy):
    name = "adaptive"
    needs_profile = True

    def __init__(self, max_depth: int) -> None:
        super().__init__(max_depth)
        self._max_depth = max_depth
        self._standing: dict[_Situation, Decision] = {}
        self._incumbents: dict[int, int] = {}
        self._worth: dict[tuple[Segment, float], int] = {}
        self._price = 0.0
        self._probe: tuple[_Situation, _Probe] | None = None
        self._paid_until = dict.fromkeys(_Doubt, 0.0)
        self._may_probe = False

    def choose(self, demand: Demand) -> Choice:
        if (costs := self.costs) is None:
            return self._configure(demand, 0, Why.NO_PROFILE)
        batch, context, prompt_rows, room, crowded = demand
        # Prompt rows are useful work too, and leave less of the device idle for drafts.
        rows = max(min(batch + prompt_rows, costs.surface.largest_batch), batch)
        fits = min(-(-room // batch), self._max_depth)
        supported = costs.supports(batch, context)
        situation = bucket_of(rows), (context >> 7).bit_length(), fits, supported, crowded
        if (decision := self._standing.get(situation)) is None:
            decision = self._standing[situation] = self._decide(situation, demand, rows)
        if self._probe and self._probe[0] == situation:
            decision = self._probe[1].decision
        self.decision, self._price = decision, decision.choice.price
        return decision.choice

    def worth(self, segment: Segment) -> int:
        if (depth := self._worth.get(key := (segment, self._price))) is None:
            lower = self.acceptance.posterior(segment).lower
            depth = self._worth[key] = sum(it >= self._price for it in lower)
        return depth

    def observe(self, timing: Timing, outcomes: Iterable[Outcome]) -> None:
        if self._probe and self.decision is self._probe[1].decision:
            outcomes = tuple(outcomes)
            timing = self._charge(self._probe[1], timing, learnt=bool(outcomes))
        super().observe(timing, outcomes)

    def _review(self) -> None:
        super()._review()
        self._standing.clear()
        self._worth.clear()
        self._may_probe = True
        if self._probe and not (self.costs and self.decision is self._probe[1].decision):
            self._probe = None

    def _decide(self, situation: _Situation, demand: Demand, rows: int) -> Decision:
        bucket, _, fits, supported, crowded = situation
        if not (self.costs and supported):
            return self._record(demand, Choice(0, Why.UNSUPPORTED))
        estimate = self.costs.estimate(rows, demand.context * demand.batch // rows)
        market = Market(self.acceptance, estimate, demand.batch, rows)
        incumbent = min(self._incumbents.get(bucket, 0), fits, estimate.max_depth)
        price = market.price(max(incumbent, 1))
        candidates = market.candidates(price, self._max_depth, fits)
        depth, why = _select(candidates, incumbent, crowded)
        self._incumbents[bucket] = depth
        _, variance = self.acceptance.posterior().tokens(depth)
        choice = Choice(depth, why, price, candidates, variance)
        decision = self._record(demand, choice)
        if self._may_probe and not self._probe and not candidates[1].refused:
            self._may_probe = False
            self._consider_probe(situation, decision, market)
        return decision

    def _consider_probe(self, situation: _Situation, standing: Decision, market: Market) -> None:
        choice, demand = standing.choice, standing.demand
        feasible = [it for it in choice.candidates if not it.refused]
        hidden = {
            _Doubt.ACCEPTANCE: choice.depth < feasible[-1].depth,
            _Doubt.ROWS: bool(market.offers) and not (demand.crowded or demand.prompt_rows),
            _Doubt.BASELINE: choice.depth > 0 and not demand.prompt_rows,
        }
        for doubt in sorted(filter(hidden.get, _Doubt), key=self._paid_until.__getitem__):
            saved = (self._clock - self._paid_until[doubt]) * _PROBE_BUDGETS[doubt]
            if saved < 0:
                return
            probe = self._probe_for(doubt, choice, feasible, market)
            ours, theirs = probe.candidates[probe.depth], choice.candidates[choice.depth]
            loss = max(1 - ours.tokens / ours.seconds * theirs.seconds / theirs.tokens, 0.0)
            rounds = _PROBE_ROUNDS if doubt is _Doubt.ACCEPTANCE else 1
            if saved >= rounds * loss * ours.seconds:
                self._probe = situation, _Probe(doubt, self._record(demand, probe), rounds)
                self._paid_until[doubt] = self._clock
                return

    def _probe_for(
        self, doubt: _Doubt, choice: Choice, feasible: Sequence[Candidate], market: Market
    ) -> Choice:
        if doubt is _Doubt.BASELINE:
            return Choice(0, Why.PROBE, choice.price, choice.candidates)
        deeper = max(feasible[choice.depth + 1 :] or feasible[-1:], key=lambda it: it.score)
        if doubt is _Doubt.ACCEPTANCE:
            return Choice(deeper.depth, Why.PROBE, choice.price, choice.candidates)
        price = min(choice.price, market.offers[0].lower) / 2
        candidates = market.candidates(price, self._max_depth, feasible[-1].depth)
        return Choice(deeper.depth, Why.PROBE, price, candidates)

    def _charge(self, probe: _Probe, timing: Timing, *, learnt: bool) -> Timing:
        """What nobody could foresee puts the next such probe off."""
        choice = probe.decision.choice
        usual = min(timing.propose_seconds, choice.candidates[choice.depth].seconds)
        catching_up = timing.propose_seconds - usual if learnt else timing.propose_seconds
        self._paid_until[probe.doubt] += catching_up / _PROBE_BUDGETS[probe.doubt]
        probe.rounds += 1
        probe.wanted_rounds -= learnt or not choice.depth
        if not probe.wanted_rounds or probe.rounds >= _LONGEST_PROBE:
            self._probe = None
        # Catching up is the probe's own cost, and says nothing of what the depth would cost.
        if catching_up and choice.depth:
            return timing._replace(depth=0, steady=False)
        return timing


def _select(candidates: Sequence[Candidate], incumbent: int, crowded: bool) -> tuple[int, Why]:
    feasible = [it for it in candidates if not it.refused]
    if len(feasible) == 1:
        return 0, candidates[1].refused or Why.BEST
    best, plain = max(feasible, key=lambda it: it.score), feasible[0].score
    held = feasible[incumbent].score
    if crowded and best.score < plain * (1.0 if incumbent else _ENABLE_GAIN) + 1e-12:
        return 0, Why.CROWDED
    if not incumbent:
        stays = best.score < plain * _ENABLE_GAIN
    elif best.depth:
        stays = best.score < held * _SWITCH_GAIN
    else:
        stays = held >= plain * _DISABLE_GAIN
    return (incumbent, Why.HELD) if stays and best.depth != incumbent else (best.depth, Why.BEST)
