"""The gate: only proof of a gain passes, and only proof of harm fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from specrelease_api.blocks import Day
from specrelease_api.canary import Gate
from specrelease_api.findings import Interval, Load, Look, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason
from specrelease_evidence import goodput, intervals
from specrelease_evidence.outcomes import ABANDONED, CLIENTS_CAN_CAUSE, FAILED, REFUSED, Mishap
from specrelease_evidence.table import Table

# The guards between revisions are asked again with every report, so they spend very little.
RUNNING_ALPHA = 1e-5
_DOUBT_ALPHA = 0.05
_LEAST_FAILURES = 3
_MOST_UNSEEN = 0.2
_MOST_UNSEEN_TO_PASS = 0.75
"""Of the day's load. Beyond it no gain is proof, since the rest may be another tenant's."""
NEAR_PEAK = 0.8
"""A pair is near the peak from this share of its concurrency up."""


@dataclass(frozen=True)
class Judgement:
    look: Look
    harms: Sequence[Cause] = ()


@dataclass(frozen=True)
class Measures:
    """All that one look goes by."""

    table: Table
    gate: Gate
    alpha: float
    gain: Interval | None
    tail: Interval | None
    ttft: Interval | None


def due_look(gate: Gate, pairs: int, judged: int) -> int | None:
    """The next look that `pairs` pairs allow, after the one at `judged` pairs."""
    return next((look for look in gate.looks if judged < look <= pairs), None)


def judge(table: Table, gate: Gate, day: Day | None = None) -> Judgement:
    """With the service's last `day`, a gain must hold under its load as well."""
    measures = measure(table, gate)
    judgement = conclude(measures, harms_in(measures), doubts=())
    look = judgement.look.replace(curve=goodput.curve(table))
    if day and look.curve is not None and look.verdict is not Verdict.FAIL:
        look = _over_the_day(look, measures, day)
    return Judgement(look, judgement.harms)


def _over_the_day(look: Look, measures: Measures, day: Day) -> Look:
    table, gate = measures.table, measures.gate
    gain = goodput.gain(table, measures.alpha, day.demand)
    unseen = goodput.unseen_share(table, day.demand)
    is_proven = gain is not None and gain.lower > gate.min_gain_percent
    if gain is None or (is_proven and unseen <= _MOST_UNSEEN_TO_PASS):
        return look.replace(day=gain)
    doubts = [] if is_proven else [f"under the last day's load, {_proof(gain, None, gate)[1]}"]
    if unseen > _MOST_UNSEEN:
        doubts.append(f"{unseen:.0%} of the last day's load was at batch sizes not yet measured")
    if look.load and unseen > _MOST_UNSEEN and len(table) > gate.looks[0]:
        awaited = awaited_load(look.load.high, NEAR_PEAK * day.peak)
        look = look.replace(awaited=awaited)
        doubts.append(f"pairs now wait for {awaited:g} requests at once")
    elif look.verdict is not Verdict.PASS:
        return look.replace(day=gain)
    return look.replace(day=gain, verdict=Verdict.INSUFFICIENT, message="; ".join(doubts))


def awaited_load(measured: float, most: float) -> float:
    """What pairs wait for, where more at the `measured` load would only use up the looks."""
    return round(min(2 * max(measured, 1), most), 1)


def measure(table: Table, gate: Gate) -> Measures:
    alpha = gate.alpha_at(len(table))
    gain = goodput.gain(table, alpha)
    tail = intervals.quantile_change(table.tpot, gate.tail_quantile, alpha)
    ttft = intervals.quantile_change(table.ttft, 0.5, alpha)
    return Measures(table, gate, alpha, gain, tail, ttft)


def harms_in(measures: Measures) -> list[Cause]:
    return [harm for check in _HARMS if (harm := check(measures))]


def conclude(measures: Measures, harms: Sequence[Cause], doubts: Sequence[str]) -> Judgement:
    """Any harm fails, and any doubt keeps it from passing."""
    verdict, message = _proof(measures.gain, measures.tail, measures.gate)
    if verdict is Verdict.PASS and not doubts:
        rises = (_uneven_rise(kind, measures) for kind in CLIENTS_CAN_CAUSE)
        doubts = [doubt for doubt in (_more_failures(measures), *rises) if doubt]
    if harms:
        verdict, message = Verdict.FAIL, "; ".join(harm.message for harm in harms)
    elif doubts:
        verdict, message = Verdict.INSUFFICIENT, "; ".join(doubts)
    look = look_at(measures.table, verdict, message)
    return Judgement(
        look.replace(gain=measures.gain, tail=measures.tail, ttft=measures.ttft), harms
    )


def look_at(table: Table, verdict: Verdict, message: str) -> Look:
    """A verdict with the load that it covers."""
    look = Look(pairs=len(table), verdict=verdict, message=message)
    if not (seconds := table.seconds.sum()):
        return look
    loads, trimmed = sorted(table.concurrency.tolist()), len(table) // 10
    return look.replace(
        concurrency=round(float(table.request_seconds.sum() / seconds), 2),
        load=Load(low=round(loads[trimmed], 1), high=round(loads[-1 - trimmed], 1)),
    )


def _lower_goodput(measures: Measures) -> Cause | None:
    if (gain := measures.gain) is None or gain.upper >= 0:
        return None
    message = f"speculation lowers goodput: {gain}"
    return OperatorReason.GOODPUT_BELOW_BASELINE.cause(message, gain.upper, 0)


def _longer_tail(measures: Measures) -> Cause | None:
    tail, most = measures.tail, measures.gate.max_tail_increase_percent
    if tail is None or tail.lower <= most:
        return None
    message = f"speculation raises the tail of time per token: {tail}"
    return OperatorReason.TAIL_ABOVE_MARGIN.cause(message, tail.lower, most)


def _later_first_token(measures: Measures) -> Cause | None:
    ttft, most = measures.ttft, measures.gate.max_ttft_increase_percent
    if ttft is None or ttft.lower <= most:
        return None
    message = f"speculation raises time to first token: {ttft}"
    return OperatorReason.TTFT_ABOVE_MARGIN.cause(message, ttft.lower, most)


def _more_unserved(kind: Mishap, measures: Measures) -> Cause | None:
    table, alpha = measures.table, measures.alpha
    rise = kind.least_rise(table.outcomes(0), table.outcomes(1), alpha)
    if kind in CLIENTS_CAN_CAUSE and rise > 0:
        # A burst is many requests in one block, so the rise must also hold from pair to pair.
        rise = min(rise, round(intervals.least_mean(_rises(kind, table), alpha), 2))
    return kind.harm(rise, measures.gate, "that at K=0")


_HARMS: tuple[Callable[[Measures], Cause | None], ...] = (
    _lower_goodput,
    _longer_tail,
    _later_first_token,
    *(partial(_more_unserved, kind) for kind in (FAILED, REFUSED, ABANDONED)),
)


def _more_failures(measures: Measures) -> str | None:
    """An early look has too few requests to prove a rise, and must not promote over one."""
    ours, usual = (measures.table.outcomes(arm) for arm in (0, 1))
    rise = FAILED.percent(ours) - FAILED.percent(usual)
    if rise <= measures.gate.max_error_increase_points or ours.failed < _LEAST_FAILURES:
        return None
    return _rates(FAILED, measures.table)


def _rates(kind: Mishap, table: Table) -> str:
    ours, usual = (kind.percent(table.outcomes(arm)) for arm in (0, 1))
    return f"the {kind.name} rate is {ours:.1f}%, against {usual:.1f}% at K=0"


def _uneven_rise(kind: Mishap, measures: Measures) -> str | None:
    """Too uneven to be proof of harm, and more than one burst, which may straddle two pairs."""
    table, margin = measures.table, measures.gate.max_error_increase_points
    if kind.least_rise(table.outcomes(0), table.outcomes(1), _DOUBT_ALPHA) <= margin:
        return None
    rest = table[np.argsort(np.argsort(_rises(kind, table))) < len(table) - 2]
    if kind.percent(rest.outcomes(0)) <= kind.percent(rest.outcomes(1)) + margin:
        return None
    return _rates(kind, table)


def _rises(kind: Mishap, table: Table) -> list[float]:
    pairs = (table[index : index + 1] for index in range(len(table)))
    return [kind.percent(pair.outcomes(0)) - kind.percent(pair.outcomes(1)) for pair in pairs]


def _proof(gain: Interval | None, tail: Interval | None, gate: Gate) -> tuple[Verdict, str]:
    if gain is None:
        return Verdict.UNAVAILABLE, "the blocks hold too little decoding to measure goodput"
    if gain.lower <= gate.min_gain_percent:
        needed = f"{gate.min_gain_percent:+g}%"
        return Verdict.INSUFFICIENT, f"the gain of {gain} is not surely above {needed}"
    if tail is None:
        return (
            Verdict.UNAVAILABLE,
            f"too few tokens were timed to measure the {gate.tail_quantile:g} quantile",
        )
    if tail.upper >= gate.max_tail_increase_percent:
        allowed = f"{gate.max_tail_increase_percent:+g}%"
        return (
            Verdict.INSUFFICIENT,
            f"the tail's change of {tail} is not surely below {allowed}",
        )
    return Verdict.PASS, f"goodput {gain}, tail {tail}"
