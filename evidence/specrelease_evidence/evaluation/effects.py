"""The measures on which a candidate is compared with the baseline, and their denominators.

Below saturation every policy delivers the offered load, so tokens per wall-clock second are shown
but not judged. Times run from when a request was due, so a late generator hides no queue. If an
endpoint's stream has no `usage`, output is counted in characters for every policy.
"""

from collections.abc import Sequence
from enum import StrEnum

from specrelease_evidence.evaluation.design import Margins
from specrelease_evidence.evaluation.experiment import ReplyOutcome, Sample
from specrelease_evidence.evaluation.inference import (
    Effect,
    Statistic,
    paired_bootstrap,
    pooled_quantile,
    ratio_of_sums,
    tail_effect,
)

SampleBlocks = Sequence[Sequence[Sample]]


class Measure(StrEnum):
    GOODPUT = "goodput"
    """End-to-end speed: completed requests' tokens, over all requests' seconds with waiting."""
    TAIL = "tail"
    """A quantile of completed requests' time per output token."""
    TTFT = "ttft"
    """The median of completed requests' time to first token."""
    ERRORS = "errors"
    """Requests that did not complete, over all requests."""


def completed(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.outcome is ReplyOutcome.COMPLETED]


def effect_on(
    measure: Measure, candidate: SampleBlocks, baseline: SampleBlocks, margins: Margins
) -> Effect | None:
    if measure is Measure.TAIL:
        arms = [
            [[it.tpot for it in completed(block) if it.tpot] for block in arm]
            for arm in (candidate, baseline)
        ]
        enough = min(sum(map(len, arm)) for arm in arms) >= margins.least_tail_samples
        return tail_effect(arms[0], arms[1], margins.tail_quantile) if enough else None
    statistic = {Measure.GOODPUT: _goodput, Measure.TTFT: _ttft, Measure.ERRORS: _errors}[measure]
    relative = measure is not Measure.ERRORS
    return paired_bootstrap(
        statistic(candidate), statistic(baseline), len(baseline), relative=relative
    )


def _goodput(blocks: SampleBlocks) -> Statistic:
    tokens = [sum(it.tokens for it in completed(block)) for block in blocks]
    return ratio_of_sums(tokens, [sum(it.seconds for it in block) for block in blocks])


def _ttft(blocks: SampleBlocks) -> Statistic:
    return pooled_quantile(
        [[it.ttft for it in completed(block) if it.ttft] for block in blocks], 0.5
    )


def _errors(blocks: SampleBlocks) -> Statistic:
    lost = [len(block) - len(completed(block)) for block in blocks]
    return ratio_of_sums(lost, [len(block) for block in blocks])
