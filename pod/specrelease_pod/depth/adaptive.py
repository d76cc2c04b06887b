"""The policy that takes the feasible depth with the best goodput, and probes the others.

1. Feasible depths are 0, and those that fit the memory ledger and the profile's support.
2. A row's price is the tokens that its time would yield at the best goodput. After the proposer has
   run, each proposal is cut where the chance that a draft is accepted falls below that.
3. A depth's score is the lower quartile of its tokens over an upper bound on its time: the p95 of
   the profile, with the upper quartile of a row's cost. The best wins, and of ties the deepest.
4. Starting to speculate takes a gain, and stopping a loss. Near the batch cap, or under saturation,
   it stops unless the score shows a gain.
5. A choice stands for rounds of its kind until the next review. Memory and support are checked in
   every round.
6. Probes try more drafts, more rows or K=0. Each kind saves up the time that it may lose, so a dear
   draft model is probed seldom.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from specrelease_pod.depth.acceptance import DraftScore, Segment
from specrelease_pod.depth.costs import Timing, bucket_of
from specrelease_pod.depth.decision import Candidate, Decision, Demand, DepthChoice, Why
from specrelease_pod.depth.goodput import Market
from specrelease_pod.depth.policies import DepthPolicy

_ENABLE_GAIN = 1.015
_DISABLE_GAIN = 0.99
_SWITCH_GAIN = 1.005
# Where depth costs no more than this, take it: it is there when the traffic turns.
_TIE = 0.997
_CROWDED_LOSS = 0.04
_PROBE_DISCOUNT = 0.8
# A draft model may first have to read the prompt, a chunk in each round.
_LONGEST_CATCH_UP = 32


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
# Watching acceptance can be almost free, and then it goes on until the next review.
_PROBE_ROUNDS = {_Doubt.ACCEPTANCE: (2, 128), _Doubt.ROWS: (1, 6), _Doubt.BASELINE: (1, 3)}


@dataclass(slots=True)
class _Probe:
    doubt: _Doubt
    decision: Decision
    wanted_rounds: int
    idle_rounds: int = 0
    is_catching_up: bool = False


_Situation = tuple[int, int, int, bool, bool, bool]
"""Buckets of rows and context, the depth that fits, and whether the round is supported, crowded
and reading prompts."""


class Adaptive(DepthPolicy):
    name = "adaptive"
    needs_profile = True

    def __init__(self, max_depth: int) -> None:
        super().__init__(max_depth)
        self._max_depth = max_depth
        self._standing: dict[_Situation, Decision] = {}
        self._incumbents: dict[int, int] = {}
        self._latest = 0
        self._worth: dict[tuple[Segment, float], int] = {}
        self._price = 0.0
        self._probe: tuple[_Situation, _Probe] | None = None
        self._paid_until = dict.fromkeys(_Doubt, 0.0)
        self._may_probe = False

    def choose(self, demand: Demand) -> DepthChoice:
        if (costs := self.costs) is None:
            return self._configure(demand, 0, Why.NO_PROFILE)
        batch, context, prompt_rows, room, crowded = demand
        # Prompt rows are useful work too, and leave less of the device idle for drafts.
        rows = max(min(batch + prompt_rows, costs.surface.largest_batch), batch)
        fits = min(-(-room // batch), self._max_depth)
        supported = costs.supports(batch, context)
        length = (context >> 8).bit_length()
        situation = bucket_of(rows), length, fits, supported, crowded, prompt_rows > 0
        if (decision := self._standing.get(situation)) is None:
            decision = self._standing[situation] = self._decide(situation, demand, rows)
        if self._probe and self._probe[0] == situation:
            probe = self._probe[1]
            # Time is learnt from the difference between one round and the next.
            if probe.doubt is _Doubt.ACCEPTANCE or self.decision is not probe.decision:
                decision = probe.decision
        self.decision, self._price = decision, decision.choice.price
        return decision.choice

    def worth(self, segment: Segment) -> int:
        if (depth := self._worth.get(key := (segment, self._price))) is None:
            chances = self.acceptance.posterior(segment).survival
            depth = self._worth[key] = sum(it >= self._price for it in chances)
        return depth

    def observe(self, timing: Timing, outcomes: Iterable[DraftScore]) -> None:
        if self._probe and self.decision is self._probe[1].decision:
            outcomes = tuple(outcomes)
            timing = self._charge(self._probe[1], timing, learnt=bool(outcomes))
        super().observe(timing, outcomes)

    def _review(self) -> None:
        super()._review()
        self._standing.clear()
        self._worth.clear()
        self._may_probe = True
        if self._probe and not (self.costs and self._probe[1].is_catching_up):
            self._probe = None
        elif self._probe:
            self._probe[1].is_catching_up = False

    def _decide(self, situation: _Situation, demand: Demand, rows: int) -> Decision:
        bucket, _, fits, supported, crowded, _ = situation
        if not (self.costs and supported):
            return self._record(demand, DepthChoice(0, Why.UNSUPPORTED))
        estimate = self.costs.estimate(rows, demand.context * demand.batch // rows)
        market = Market(self.acceptance, estimate, demand.batch, rows)
        incumbent = min(self._incumbents.get(bucket, self._latest), fits, estimate.max_depth)
        price = market.price(max(incumbent, 1))
        candidates = market.candidates(price, self._max_depth, fits)
        depth, why = _select(candidates, incumbent, crowded)
        self._incumbents[bucket] = self._latest = depth
        _, variance = self.acceptance.posterior().tokens(depth)
        choice = DepthChoice(depth, why, price, candidates, variance)
        decision = self._record(demand, choice)
        if self._may_probe and not (self._probe or demand.prompt_rows or candidates[1].refused):
            self._consider_probe(situation, decision, market)
        return decision

    def _consider_probe(self, situation: _Situation, standing: Decision, market: Market) -> None:
        self._may_probe = False
        choice, demand = standing.choice, standing.demand
        feasible = [it for it in choice.candidates if not it.refused]
        hidden = {
            _Doubt.ACCEPTANCE: choice.depth < feasible[-1].depth,
            _Doubt.ROWS: bool(market.offers),
            _Doubt.BASELINE: choice.depth > 0,
        }
        for doubt in sorted(filter(hidden.get, _Doubt), key=self._paid_until.__getitem__):
            saved = (self._clock - self._paid_until[doubt]) * _PROBE_BUDGETS[doubt]
            if saved < 0:
                return
            probe = self._probe_for(doubt, choice, feasible, market)
            ours, theirs = probe.candidates[probe.depth], choice.candidates[choice.depth]
            loss = max(1 - ours.tokens / ours.seconds * theirs.seconds / theirs.tokens, 0.0)
            # Near the cap, rows are tried only where the profile leaves a gain in doubt.
            if demand.crowded and doubt is _Doubt.ROWS and loss > _CROWDED_LOSS:
                continue
            fewest, most = _PROBE_ROUNDS[doubt]
            rounds = int(min(saved / (loss * ours.seconds), most)) if loss else most
            if rounds >= fewest:
                self._probe = situation, _Probe(doubt, self._record(demand, probe), rounds)
                self._paid_until[doubt] = self._clock
                return

    def _probe_for(
        self, doubt: _Doubt, choice: DepthChoice, feasible: Sequence[Candidate], market: Market
    ) -> DepthChoice:
        if doubt is _Doubt.BASELINE:
            return DepthChoice(0, Why.PROBE, choice.price, choice.candidates)
        deeper = _best(feasible[choice.depth + 1 :] or feasible[-1:])
        if doubt is _Doubt.ACCEPTANCE:
            return DepthChoice(deeper.depth, Why.PROBE, choice.price, choice.candidates)
        price = min(choice.price, market.offers[0].chance) * _PROBE_DISCOUNT
        candidates = market.candidates(price, self._max_depth, feasible[-1].depth)
        return DepthChoice(deeper.depth, Why.PROBE, price, candidates)

    def _charge(self, probe: _Probe, timing: Timing, *, learnt: bool) -> Timing:
        """What nobody could foresee puts the next such probe off."""
        choice = probe.decision.choice
        usual = min(timing.propose_seconds, choice.candidates[choice.depth].seconds)
        catching_up = timing.propose_seconds - usual if learnt else timing.propose_seconds
        self._paid_until[probe.doubt] += catching_up / _PROBE_BUDGETS[probe.doubt]
        probe.idle_rounds += not learnt
        probe.is_catching_up = not learnt
        probe.wanted_rounds -= learnt or not choice.depth
        if not probe.wanted_rounds or probe.idle_rounds >= _LONGEST_CATCH_UP:
            self._probe = None
        # Catching up is the probe's own cost, and says nothing of what the depth would cost.
        if catching_up and choice.depth:
            return timing._replace(depth=0, steady=False)
        return timing


def _select(candidates: Sequence[Candidate], incumbent: int, crowded: bool) -> tuple[int, Why]:
    feasible = [it for it in candidates if not it.refused]
    if len(feasible) == 1:
        return 0, candidates[1].refused or Why.BEST
    best, plain, held = _best(feasible[1:]), feasible[0].score, feasible[incumbent].score
    if crowded and best.score <= plain * (1.0 if incumbent else _ENABLE_GAIN):
        return 0, Why.CROWDED
    if not incumbent:
        if best.score >= plain * _ENABLE_GAIN:
            return best.depth, Why.BEST
        return 0, Why.HELD if best.score > plain else Why.BEST
    if best.score < plain * _DISABLE_GAIN:
        return 0, Why.BEST
    if best.depth < incumbent and best.score < held * _SWITCH_GAIN:
        return incumbent, Why.HELD
    return best.depth, Why.BEST if best.score >= plain else Why.HELD


def _best(candidates: Sequence[Candidate]) -> Candidate:
    good_enough = _TIE * max(it.score for it in candidates)
    return next(it for it in reversed(candidates) if it.score >= good_enough)
