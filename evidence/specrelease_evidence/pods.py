"""The gate between pods, for engines whose K we cannot set: one arm is the pods that speculate,
and the other is target-only pods in the same stretch of time.

Two things can then pass for a gain, and neither averages out over pairs: a faster machine, and
a lighter load.
"""

from collections import defaultdict
from collections.abc import Iterable

from specrelease_api.blocks import Block, Pair, total_of
from specrelease_api.canary import Gate
from specrelease_api.findings import Verdict
from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason
from specrelease_evidence.gate import Judgement, Measures, conclude, harms_in, measure
from specrelease_evidence.outcomes import CLIENTS_CAN_CAUSE, FAILED, displaces_served
from specrelease_evidence.table import Table

EQUAL_LOAD = 0.9
"""Two loads are equal down to this ratio."""
_LATENCIES = (OperatorReason.TAIL_ABOVE_MARGIN, OperatorReason.TTFT_ABOVE_MARGIN)


def join(halves: Iterable[Pair], gate: Gate) -> list[Pair]:
    """Pairs from the stretches that both arms ran. A block's seconds are its pods' sum.

    No rule here reads one arm alone: to choose by its luck would pass that off as a change.
    """
    by_end: defaultdict[float, list[Pair]] = defaultdict(list)
    for half in halves:
        by_end[half.ended_at].append(half)
    pairs, stretches, arms = [], 0, [Block(), Block()]
    for end, found in sorted(by_end.items()):
        blocks = [it.speculative for it in found], [it.baseline for it in found]
        if not all(any(block.seconds for block in arm) for arm in blocks):
            continue
        if not any(block.requests for arm in blocks for block in arm):
            continue
        arms = [total_of([held, *new]) for held, new in zip(arms, blocks, strict=True)]
        stretches += 1
        admitted = max(sum(arm.requests - arm.refused for arm in arms), 1)
        decode_seconds = sum(arm.request_seconds for arm in arms) / admitted
        # Requests that outlast a stretch tie it to the next, so those make one pair.
        outlasts = stretches * gate.block_seconds >= gate.block_decode_times * decode_seconds
        if outlasts and all(arm.requests for arm in arms):
            pairs.append(Pair(ended_at=end, speculative=arms[0], baseline=arms[1]))
            stretches, arms = 0, [Block(), Block()]
    return pairs


def at_load(pairs: Iterable[Pair], least: float) -> list[Pair]:
    """Those in which the pods of both arms together decoded this many requests each."""
    return [
        pair
        for pair in pairs
        if pair.speculative.request_seconds + pair.baseline.request_seconds
        >= least * (pair.speculative.seconds + pair.baseline.seconds)
    ]


def judge(table: Table, gate: Gate) -> Judgement:
    least_gain = gate.min_gain_percent + gate.assumed_pod_spread_percent
    measures = measure(table, gate.replace(min_gain_percent=least_gain))
    excused = [(harm, _excuse(harm, measures)) for harm in harms_in(measures)]
    harms = [harm for harm, excuse in excused if excuse is None]
    judgement = conclude(measures, harms, [excuse for _, excuse in excused if excuse])
    look = judgement.look
    if look.verdict is Verdict.PASS and (ratio := _load(table, arm=0)) < EQUAL_LOAD:
        doubt = f"{look.message}, but its pods had {ratio:.0%} of the target-only pods' load"
        return conclude(measures, (), [doubt])
    return judgement


def _excuse(harm: Cause, measures: Measures) -> str | None:
    """What other than speculation could explain this one harm."""
    table, spread = measures.table, measures.gate.assumed_pod_spread_percent
    if harm.reason_code == FAILED.reason:
        return None
    if kind := next((it for it in CLIENTS_CAN_CAUSE if it.reason == harm.reason_code), None):
        share = float(table.seconds[:, 0].sum() / max(table.seconds.sum(), 1e-9))
        if displaces_served(kind, table.outcomes(0), table.outcomes(1), share, measures.alpha):
            return None
        return f"{harm.message}, but a client that keeps its connection could do that"
    if (ratio := _load(table, arm=1)) < EQUAL_LOAD:
        return f"{harm.message}, but the target-only pods had {ratio:.0%} of its pods' load"
    if harm.reason_code in _LATENCIES:
        most = (100 + (harm.threshold or 0)) * (1 + spread / 100) - 100
        is_within = (harm.observed_value or 0) <= most
        return f"{harm.message}, but a slower pod could do that" if is_within else None
    is_loss = harm.reason_code == OperatorReason.GOODPUT_BELOW_BASELINE
    if is_loss and measures.gain and measures.gain.upper > -spread:
        return f"goodput {measures.gain} is within the {spread:g}% by which pods may differ"
    return None


def _load(table: Table, arm: int) -> float:
    """One arm's load on a pod, over the other's.

    A faster pod holds fewer requests if they are dealt out evenly, and ends more if each client
    keeps to one pod. So its load is lighter only if it is behind on both.
    """
    seconds = table.seconds.sum(axis=0)
    columns = table.requests - table.refused, table.request_seconds
    loads = (column.sum(axis=0) / seconds for column in columns)
    return max(float(load[arm] / max(load[1 - arm], 1e-9)) for load in loads)
