"""The gate: only proof of a gain passes, and only proof of harm fails."""

from dataclasses import dataclass

from specrelease_api.canary import Gate
from specrelease_api.findings import Interval, Load, Look, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason
from specrelease_evidence import intervals
from specrelease_evidence.table import Table

# The guards between revisions are asked again with every report, so they spend very little.
RUNNING_ALPHA = 1e-5


@dataclass(frozen=True)
class Judgement:
    look: Look
    harm: Cause | None = None


def due_look(gate: Gate, pairs: int, judged: int) -> int | None:
    """The next look that `pairs` pairs allow, after the one at `judged` pairs."""
    return next((look for look in gate.looks if judged < look <= pairs), None)


def judge(table: Table, gate: Gate) -> Judgement:
    alpha = gate.alpha_at(len(table))
    gain = intervals.gain(table, alpha)
    tail = intervals.quantile_change(table.tpot, gate.tail_quantile, alpha)
    ttft = intervals.quantile_change(table.ttft, 0.5, alpha)
    harm = _slowdown(gain, tail, ttft, gate) or _errors_between_arms(table, gate)
    verdict, message = (Verdict.FAIL, harm.message) if harm else _proof(gain, tail, gate)
    return Judgement(
        look_at(table, verdict, message).replace(gain=gain, tail=tail, ttft=ttft), harm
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


def errors_between_revisions(
    candidate: tuple[int, int], others: tuple[int, int], gate: Gate
) -> Cause | None:
    """Each side is (errors, requests)."""
    return _more_errors(candidate, others, gate, RUNNING_ALPHA, "the serving revision's")


def _slowdown(
    gain: Interval | None, tail: Interval | None, ttft: Interval | None, gate: Gate
) -> Cause | None:
    if gain and gain.upper < 0:
        message = f"speculation lowers goodput: {gain}"
        return OperatorReason.GOODPUT_BELOW_BASELINE.cause(message, gain.upper, 0)
    if tail and tail.lower > gate.max_tail_increase_percent:
        message = f"speculation raises the tail of time per token: {tail}"
        return OperatorReason.TAIL_ABOVE_MARGIN.cause(
            message, tail.lower, gate.max_tail_increase_percent
        )
    if ttft and ttft.lower > gate.max_ttft_increase_percent:
        message = f"speculation raises time to first token: {ttft}"
        return OperatorReason.TTFT_ABOVE_MARGIN.cause(
            message, ttft.lower, gate.max_ttft_increase_percent
        )
    return None


def _errors_between_arms(table: Table, gate: Gate) -> Cause | None:
    errors, requests = table.errors.sum(axis=0), table.requests.sum(axis=0)
    speculative, baseline = ((int(errors[arm]), int(requests[arm])) for arm in (0, 1))
    return _more_errors(speculative, baseline, gate, gate.alpha_at(len(table)), "that at K=0")


def _more_errors(
    tested: tuple[int, int], base: tuple[int, int], gate: Gate, alpha: float, base_name: str
) -> Cause | None:
    increase = round(intervals.least_rate_increase(tested, base, alpha), 2)
    if increase <= gate.max_error_increase_points:
        return None
    message = f"the error rate is at least {increase:.1f} points above {base_name}"
    return OperatorReason.ERROR_RATE_ABOVE_MARGIN.cause(
        message, increase, gate.max_error_increase_points
    )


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
