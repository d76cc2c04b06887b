"""A candidate beside the serving revision. Their pods never get the same load, so only samples
at the same level of load are compared."""

from collections.abc import Iterable

from specrelease_api.blocks import Pace
from specrelease_api.canary import Gate
from specrelease_api.findings import Comparison, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason
from specrelease_evidence import intervals
from specrelease_evidence.gate import RUNNING_ALPHA


def compare(
    candidate: Iterable[Pace], serving: Iterable[Pace], gate: Gate
) -> tuple[Comparison, Cause | None]:
    ours, theirs = _pooled(candidate), _pooled(serving)
    shared = [(ours[level], theirs[level]) for level in sorted(ours.keys() & theirs.keys())]
    goodputs = [(mine.goodput, other.goodput) for mine, other in shared]
    goodput = intervals.stratified_change(goodputs, RUNNING_ALPHA)
    ttft = intervals.stratified_change([(a.ttft, b.ttft) for a, b in shared], RUNNING_ALPHA)
    samples, floor = intervals.matched_samples(goodputs), -gate.allowed_slowdown_percent

    harm, verdict = None, Verdict.INSUFFICIENT
    if goodput is None:
        message = f"{samples} of {intervals.LEAST_SAMPLES} samples at a load that both have run at"
    elif goodput.upper < floor:
        message = f"goodput is below the serving revision's: {goodput}"
        harm = OperatorReason.SLOWER_THAN_SERVING.cause(message, goodput.upper, floor)
    elif ttft and ttft.lower > gate.max_ttft_increase_percent:
        message = f"time to first token is above the serving revision's: {ttft}"
        harm = OperatorReason.TTFT_ABOVE_MARGIN.cause(
            message, ttft.lower, gate.max_ttft_increase_percent
        )
    elif goodput.lower <= floor:
        message = f"goodput {goodput} is not surely above {floor:+g}%"
    else:
        verdict, message = Verdict.PASS, f"goodput {goodput}"
    comparison = Comparison(
        verdict=Verdict.FAIL if harm else verdict,
        message=message,
        samples=samples,
        goodput=goodput,
        ttft=ttft,
    )
    return comparison, harm


def _pooled(paces: Iterable[Pace]) -> dict[int, Pace]:
    pooled: dict[int, Pace] = {}
    for pace in paces:
        rest = pooled.get(pace.level, Pace(level=pace.level))
        pooled[pace.level] = rest.replace(
            goodput=rest.goodput + pace.goodput, ttft=rest.ttft + pace.ttft
        )
    return pooled
