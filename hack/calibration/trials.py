"""Many canaries, or many holdbacks, of one candidate: the real gate on the simulated pod.

A holdback draws each pair from 10,000: any that is within two hours of its place in the load's
cycle. From fewer it would draw the same ones again and again, and take their chance for harm.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hack.calibration.loads import DAY, Load
from hack.calibration.pod import Model, Pod, new_blocks, table_of
from specrelease_api.blocks import Day, slices_of
from specrelease_api.canary import Canary, Gate
from specrelease_api.findings import Interval, Peak, Verdict
from specrelease_evidence import goodput, holdback, peak
from specrelease_evidence.gate import Judgement, judge
from specrelease_evidence.table import Array, Table

HOLDBACK_SECONDS = 30 * DAY
_NEARBY_SECONDS = 2 * 3600


@dataclass(frozen=True)
class Ending:
    promoted: bool
    disabled: bool
    gain_proven: bool
    """Whether a look passed, which would have promoted it but for the rule for peak load."""
    first_estimate: float
    """The gain at the first look: all that a plain threshold goes by."""
    seconds: float
    gain: Interval | None = None
    """A 90% interval at the look that ended it, under the last day's load where that is known."""


def run_canary(
    looks: Iterator[tuple[Table, float]],
    at_peak: Peak,
    gate: Gate,
    judge: Callable[[Table, Gate], Judgement] = judge,
) -> Ending:
    """Judges each look's pairs, with the time that they took, as the operator does."""
    first_estimate, proven = None, False
    for table, seconds in looks:
        judgement = judge(table, gate)
        look, harm = judgement.look, judgement.harms
        if first_estimate is None:
            first_estimate = look.gain.estimate if look.gain else 0.0
        at_peak, harm_at_peak = peak.review(at_peak, table, gate)
        proven |= look.verdict is Verdict.PASS
        disabled = bool(harm or harm_at_peak)
        promoted = look.verdict is Verdict.PASS and not (disabled or peak.doubt(at_peak, gate))
        ending = Ending(promoted, disabled, proven, first_estimate, seconds)
        if promoted or disabled:
            break
    return ending


def canaries(
    model: Model,
    load: Load,
    gate: Gate,
    rng: np.random.Generator,
    starts: Array,
    *,
    is_first_release: bool = False,
) -> list[Ending]:
    """Unless it is a first release, another revision has served through the day before."""
    blocks = new_blocks(gate.looks[-1])
    model = replace(model, least_concurrency=gate.min_concurrency or 0)
    backs_off = model.speculates_up_to < math.inf

    def run(start: float) -> Ending:
        pod, judged = Pod(model, load, start, _seed(rng)), list[Table]()
        has_day = not is_first_release and gate.goes_by_the_day
        day = _day_before(load, int(start % load.seconds // DAY)) if has_day else None

        def looks() -> Iterator[tuple[Table, float]]:
            for before, size in zip((0, *gate.looks), gate.looks, strict=False):
                seconds = pod.run_pairs(blocks[before:size])
                yield table_of(blocks[:size]), seconds

        def judge_and_wait(table: Table, gate: Gate) -> Judgement:
            judgement = judge(table, gate, day)
            if day is None and gate.goes_by_the_day:
                look = peak.with_no_day(judgement.look, table, at_peak, gate)
                judgement = replace(judgement, look=look)
            judged.append(table)
            pod.await_load(judgement.look.awaited or model.least_concurrency)
            return judgement

        at_peak = peak.begin([pod.saturate()], gate, day, backs_off=backs_off)
        ending = run_canary(looks(), at_peak, gate, judge_and_wait)
        return replace(ending, gain=goodput.gain(judged[-1], 0.05, day.demand if day else None))

    return [run(start) for start in starts]


@functools.cache
def _day_before(load: Load, day: int) -> Day:
    return Pod(Model(), load, (day - 1) * DAY, seed=2**62 // 3).serve_a_day()


def holdback_pool(model: Model, load: Load, rng: np.random.Generator, pairs: int) -> Array:
    """[pair, (log ratio, concurrency)], spread evenly over the tape. A holdback draws each of its
    pairs from those near its time."""
    blocks, pool = new_blocks(1), []
    for start in np.linspace(0, load.seconds, pairs, endpoint=False):
        Pod(model, load, start, _seed(rng), promoted=True).hold_back(blocks)
        table = table_of(blocks)
        pool.append((goodput.log_ratios(table)[0], table.concurrency[0]))
    return np.array(pool)


def holdbacks(
    pools: tuple[Array, Array], turn: float, load: Load, rng: np.random.Generator, count: int
) -> tuple[Array, float]:
    """When each shows harm, or infinity, and the percent of all their time that ran at K=0.

    The second pool takes over at the time `turn`.
    """
    gate, usual = Gate(), Canary().holdback_percent
    _, seconds = slices_of(gate.block_seconds)
    starts, times, loads = rng.uniform(0, load.seconds, count), np.zeros(count), np.zeros(count)
    alarms, wealth = np.full(count, np.inf), np.tile(holdback.wealth_of(), (count, 1))
    pairs, held_back, cycles = 0, 0.0, round(load.seconds / load.cycle_seconds)
    while (watched := np.flatnonzero((times < HOLDBACK_SECONDS) & np.isinf(alarms))).size:
        percent = holdback.percent_to_hold_back(wealth[watched], pairs, usual)
        times[watched] += 100 * seconds / percent * rng.uniform(0.55, 1.55, len(watched))
        now, held_back = times[watched], held_back + seconds * len(watched)
        about = now + rng.uniform(-_NEARBY_SECONDS, _NEARBY_SECONDS, len(now))
        about += load.cycle_seconds * rng.integers(cycles, size=len(now))
        places = ((starts[watched] + about) / load.seconds % 1 * len(pools[0])).astype(int)
        drawn = np.where((now < turn)[:, None], pools[0][places], pools[1][places])
        measured = ~np.isnan(drawn[:, 0])
        watched, (log_ratios, concurrency) = watched[measured], drawn[measured].T
        loads[watched] = holdback.usual_load(loads[watched], concurrency, pairs)
        weights, loss = concurrency / loads[watched], gate.allowed_loss_percent
        wealth[watched] = holdback.bet(wealth[watched], log_ratios, weights, pairs, loss)
        shown = watched[holdback.evidence_of_harm(wealth[watched]) >= 1]
        alarms[shown], pairs = times[shown], pairs + 1
    return alarms, 100 * held_back / times.sum()


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))
