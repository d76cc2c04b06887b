"""The gate: only proof of a gain passes, and only proof of harm fails."""

from collections.abc import Sequence
from dataclasses import dataclass

from specrelease_api.blocks import Pair
from specrelease_api.canary import Gate
from specrelease_api.ladder import Cause, Trigger
from specrelease_api.status import Interval, Look, Verdict
from specrelease_evidence import intervals

# The error guard between revisions is asked again with every report, so it spends very little.
_RUNNING_ALPHA = 1e-5


@dataclass(frozen=True)
class Judgement:
    look: Look
    harm: Cause | None = None


def due_look(gate: Gate, pairs: int, judged: int) -> int | None:
    """The next look that `pairs` pairs allow, after the one at `judged` pairs."""
    return next((look for look in gate.looks if judged < look <= pairs), None)


def judge(pairs: Sequence[Pair], gate: Gate) -> Judgement:
    gain = intervals.gain(pairs, gate.alpha)
    tpots = [(pair.speculative.tpot, pair.baseline.tpot) for pair in pairs]
    ttfts = [(pair.speculative.ttft, pair.baseline.ttft) for pair in pairs]
    tail = intervals.quantile_change(tpots, gate.tail_quantile, gate.alpha)
    ttft = intervals.quantile_change(ttfts, 0.5, gate.alpha)

    harm = _slowdown(gain, tail, ttft, gate) or _errors_between_arms(pairs, gate)
    verdict, message = (Verdict.FAIL, harm.message) if harm else _proof(gain, tail, gate)
    look = Look(
        pairs=len(pairs),
        verdict=verdict,
        message=message,
        gain=gain,
        tail=tail,
        ttft=ttft,
        concurrency=_concurrency(pairs),
    )
    return Judgement(look, harm)


def errors_between_revisions(
    candidate: tuple[int, int], others: tuple[int, int], gate: Gate
) -> Cause | None:
    """Each side is (errors, requests)."""
    return _more_errors(candidate, others, gate, _RUNNING_ALPHA, "the serving revision's")


def _slowdown(
    gain: Interval | None, tail: Interval | None, ttft: Interval | None, gate: Gate
) -> Cause | None:
    if gain and gain.upper < 0:
        message = f"speculation lowers goodput: {_show(gain)}"
        return _harm("GoodputBelowBaseline", message, gain.upper, 0)
    if tail and tail.lower > gate.max_tail_increase_percent:
        message = f"speculation raises the tail of time per token: {_show(tail)}"
        return _harm("TailLatencyAboveMargin", message, tail.lower, gate.max_tail_increase_percent)
    if ttft and ttft.lower > gate.max_ttft_increase_percent:
        message = f"speculation raises time to first token: {_show(ttft)}"
        return _harm("TtftAboveMargin", message, ttft.lower, gate.max_ttft_increase_percent)
    return None


def _errors_between_arms(pairs: Sequence[Pair], gate: Gate) -> Cause | None:
    speculative, baseline = (
        (sum(block.errors for block in arm), sum(block.requests for block in arm))
        for arm in ([pair.speculative for pair in pairs], [pair.baseline for pair in pairs])
    )
    return _more_errors(speculative, baseline, gate, gate.alpha, "that at K=0")


def _more_errors(
    tested: tuple[int, int], base: tuple[int, int], gate: Gate, alpha: float, base_name: str
) -> Cause | None:
    increase = round(intervals.least_rate_increase(tested, base, alpha), 2)
    if increase <= gate.max_error_increase_points:
        return None
    message = f"the error rate is at least {increase:.1f} points above {base_name}"
    return _harm("ErrorRateAboveMargin", message, increase, gate.max_error_increase_points)


def _proof(gain: Interval | None, tail: Interval | None, gate: Gate) -> tuple[Verdict, str]:
    if gain is None:
        return Verdict.UNAVAILABLE, "the blocks hold too little decoding to measure goodput"
    if gain.lower <= gate.min_gain_percent:
        needed = f"{gate.min_gain_percent:+g}%"
        return Verdict.INSUFFICIENT, f"the gain of {_show(gain)} is not surely above {needed}"
    if tail is None:
        return (
            Verdict.UNAVAILABLE,
            f"too few tokens were timed to measure the {gate.tail_quantile:g} quantile",
        )
    if tail.upper >= gate.max_tail_increase_percent:
        allowed = f"{gate.max_tail_increase_percent:+g}%"
        return (
            Verdict.INSUFFICIENT,
            f"the tail's change of {_show(tail)} is not surely below {allowed}",
        )
    return Verdict.PASS, f"goodput {_show(gain)}, tail {_show(tail)}"


def _concurrency(pairs: Sequence[Pair]) -> float | None:
    blocks = [block for pair in pairs for block in (pair.speculative, pair.baseline)]
    seconds = sum(block.seconds for block in blocks)
    return round(sum(block.request_seconds for block in blocks) / seconds, 2) if seconds else None


def _harm(reason_code: str, message: str, observed: float, threshold: float) -> Cause:
    return Cause(
        trigger=Trigger.GATE,
        reason_code=reason_code,
        message=message,
        observed_value=observed,
        threshold=threshold,
    )


def _show(change: Interval) -> str:
    return f"{change.estimate:+.1f}% ({change.lower:+.1f}% to {change.upper:+.1f}%)"
