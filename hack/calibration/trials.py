"""Many canaries, or many holdbacks, of one candidate: the real gate on the simulated pod."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hack.calibration.loads import DAY, Load
from hack.calibration.pod import Model, Pod, new_blocks, table_of
from specrelease_api.canary import Canary, Gate
from specrelease_api.findings import Peak, Verdict
from specrelease_evidence import holdback, peak
from specrelease_evidence.gate import Judgement, judge
from specrelease_evidence.table import Array, Table

HOLDBACK_SECONDS = 30 * DAY


@dataclass(frozen=True)
class Ending:
    promoted: bool
    disabled: bool
    gain_proven: bool
    """Whether a look passed, which would have promoted it but for the rule for peak load."""
    first_estimate: float
    """The gain at the first look: all that a plain threshold goes by."""
    seconds: float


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
    model: Model, load: Load, gate: Gate, rng: np.random.Generator, starts: Array
) -> list[Ending]:
    blocks = new_blocks(gate.looks[-1])
    model = replace(model, least_concurrency=gate.min_concurrency or 0)

    def looks(pod: Pod) -> Iterator[tuple[Table, float]]:
        for before, size in zip((0, *gate.looks), gate.looks, strict=False):
            seconds = pod.run_pairs(blocks[before:size])
            yield table_of(blocks[:size]), seconds

    pods = (Pod(model, load, start, _seed(rng)) for start in starts)
    backs_off = model.speculates_up_to < math.inf
    return [
        run_canary(looks(pod), peak.begin([pod.saturate()], gate, backs_off=backs_off), gate)
        for pod in pods
    ]


def holdback_pool(model: Model, load: Load, rng: np.random.Generator, pairs: int) -> Array:
    """Log ratios of pairs spread evenly over the tape. A holdback's pairs come minutes apart at
    the least, so no queue links one to the next, and each can be drawn from here by its time."""
    starts = np.linspace(0, load.seconds, pairs, endpoint=False)
    return np.array([Pod(model, load, at, _seed(rng), promoted=True).hold_back() for at in starts])


def holdbacks(
    pools: tuple[Array, Array], turn: float, load: Load, rng: np.random.Generator, count: int
) -> Array:
    """When each shows harm, or infinity. The second pool takes over at the time `turn`."""
    gate, usual = Gate(), Canary().holdback_percent
    starts, times, alarms = (
        rng.uniform(0, load.seconds, count),
        np.zeros(count),
        np.full(count, np.inf),
    )
    wealth, pairs = np.tile(holdback.NO_WEALTH, (count, 1)), 0
    while (watched := np.flatnonzero((times < HOLDBACK_SECONDS) & np.isinf(alarms))).size:
        percent = holdback.percent_to_hold_back(holdback.evidence_of_harm(wealth[watched]), usual)
        times[watched] += 100 * gate.block_seconds / percent * rng.uniform(0.5, 1.5, len(watched))
        now = times[watched]
        places = ((starts[watched] + now) / load.seconds % 1 * len(pools[0])).astype(int)
        log_ratios = np.where(now < turn, pools[0][places], pools[1][places])
        watched, log_ratios = watched[~np.isnan(log_ratios)], log_ratios[~np.isnan(log_ratios)]
        wealth[watched] = holdback.bet(
            wealth[watched], log_ratios, pairs, gate.allowed_loss_percent
        )
        shown = watched[holdback.evidence_of_harm(wealth[watched]) >= 1]
        alarms[shown], pairs = times[shown], pairs + 1
    return alarms


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))
