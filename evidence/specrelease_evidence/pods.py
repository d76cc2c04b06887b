"""The gate between pods, for engines that cannot change K: one arm is the pods that speculate,
and the other is target-only pods in the same stretch of time.

Two things can then pass for a gain, and neither averages out over pairs: a faster machine, and
a lighter load.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from specrelease_api.blocks import Block, Pair
from specrelease_api.canary import Gate
from specrelease_api.findings import Verdict
from specrelease_api.reasons import OperatorReason
from specrelease_evidence import gate as same_pods
from specrelease_evidence.gate import Judgement
from specrelease_evidence.table import Table

EQUAL_LOAD = 0.9
"""Two loads are equal down to this ratio."""


def join(halves: Iterable[Pair], gate: Gate) -> list[Pair]:
    """One pair for each stretch in which both arms decoded. A block's seconds are its pods' sum."""
    by_end: defaultdict[float, list[Pair]] = defaultdict(list)
    for half in halves:
        by_end[half.ended_at].append(half)
    held: list[Pair] = []
    pairs, stretches = [], 0
    for end, found in sorted(by_end.items()):
        if not (
            any(it.speculative.requests for it in found)
            and any(it.baseline.requests for it in found)
        ):
            continue
        held, stretches = [*held, *found], stretches + 1
        ended = sum(it.baseline.requests for it in held)
        decode_seconds = sum(it.baseline.request_seconds for it in held) / ended
        # Requests that outlast a stretch tie it to the next, so those make one pair.
        if stretches * gate.block_seconds >= gate.block_decode_times * decode_seconds:
            speculative = _sum([it.speculative for it in held])
            baseline = _sum([it.baseline for it in held])
            pairs.append(Pair(ended_at=end, speculative=speculative, baseline=baseline))
            held, stretches = [], 0
    return pairs


def judge(table: Table, gate: Gate) -> Judgement:
    spread = gate.assumed_pod_spread_percent
    stricter = gate.replace(min_gain_percent=gate.min_gain_percent + spread)
    judgement = same_pods.judge(table, stricter)
    look, harm = judgement.look, judgement.harm
    doubt = None
    if look.verdict is Verdict.PASS and (ratio := _load(table, arm=0)) < EQUAL_LOAD:
        doubt = f"{look.message}, but its pods had {ratio:.0%} of the target-only pods' load"
    elif harm and harm.reason_code != OperatorReason.ERROR_RATE_ABOVE_MARGIN:
        if (ratio := _load(table, arm=1)) < EQUAL_LOAD:
            doubt = f"{harm.message}, but the target-only pods had {ratio:.0%} of its pods' load"
        elif (
            harm.reason_code == OperatorReason.GOODPUT_BELOW_BASELINE
            and look.gain
            and look.gain.upper > -spread
        ):
            doubt = f"goodput {look.gain} is within the {spread:g}% by which pods may differ"
    if doubt is None:
        return judgement
    return Judgement(look.replace(verdict=Verdict.INSUFFICIENT, message=doubt))


def _load(table: Table, arm: int) -> float:
    """One arm's load on a pod, over the other's.

    A faster pod holds fewer requests if they are dealt out evenly, and ends more if each client
    keeps to one pod. So its load is lighter only if it is behind on both.
    """
    seconds = table.seconds.sum(axis=0)
    loads = (column.sum(axis=0) / seconds for column in (table.requests, table.request_seconds))
    return max(float(load[arm] / max(load[1 - arm], 1e-9)) for load in loads)


def _sum(blocks: Sequence[Block]) -> Block:
    tpot: Counter[int] = Counter()
    ttft: Counter[int] = Counter()
    for block in blocks:
        tpot.update(block.tpot)
        ttft.update(block.ttft)
    counts = ("seconds", "tokens", "request_seconds", "requests", "errors")
    sums = {name: sum(getattr(block, name) for block in blocks) for name in counts}
    return Block.model_validate(sums | {"tpot": tpot, "ttft": ttft})
