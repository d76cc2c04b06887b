"""The report: a pure function of the manifest and the trials, with no prompt or output in it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from specrelease_api.findings import Interval, Verdict
from specrelease_api.wire import Value
from specrelease_evidence.evaluation.counters import acceptance, by_depth
from specrelease_evidence.evaluation.effects import Measure, completed, effect_on
from specrelease_evidence.evaluation.experiment import (
    Arm,
    Manifest,
    PlayedBlock,
    ReplyOutcome,
    Sample,
    rate_of,
)
from specrelease_evidence.evaluation.ranking import Rank, rank
from specrelease_evidence.evaluation.verdicts import (
    Ruling,
    decide,
    flaw_in,
    samples_of,
    whole_trials,
)

_MOST_SEGMENTS = 16
_LEAST_BLOCKS = 5


class Contrast(Value):
    candidate: str
    segment: str | None = None
    exploratory: bool
    requests: int
    effects: dict[Measure, Interval]
    """In percent, or in points for errors. The intervals are not corrected."""


class Quantiles(Value):
    p50: float
    p90: float
    p99: float


class Depth(Value):
    depth: int
    accepted: int
    eligible: int


class Speculation(Value):
    """From the endpoint's /metrics."""

    acceptance: tuple[Depth, ...]
    rounds: dict[int, int]
    """By K."""
    tokens: int
    target_rows: int | None
    round_seconds: float | None
    preemptions: int | None
    prompt_tokens: int | None
    reused_tokens: int | None


class CellSummary(Value):
    """One policy in one cell. Only the outcomes count requests of interrupted blocks."""

    outcomes: dict[ReplyOutcome, int]
    statuses: dict[int, int]
    """The HTTP status of each request that did not complete."""
    tokens: int
    goodput: float | None
    tokens_per_second: float | None
    requests_per_second: float | None
    concurrency: float | None
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None
    ttft: Quantiles | None
    tpot: Quantiles | None
    latency: Quantiles | None
    lag: Quantiles | None
    accepted: int | None
    proposed: int | None
    speculation: Speculation | None


class CellReport(Value):
    name: str
    blocks: int
    offered_rate: float | None
    policies: dict[str, CellSummary]
    comparisons: tuple[Contrast, ...]


class EvaluationReport(Value):
    format_version: Literal[1] = 1
    experiment: str
    ending: Literal["complete", "stopped", "interrupted"]
    """`stopped` is by the stopping rule, or on a broken promise."""
    decisions: tuple[Ruling, ...]
    ranking: tuple[Rank, ...]
    """The best first."""
    warnings: tuple[str, ...]
    cells: tuple[CellReport, ...]
    """In the order of the manifest's."""
    manifest: Manifest

    @property
    def best_verdict(self) -> Verdict:
        return self.ranking[0].verdict


def report_of(manifest: Manifest, trials: Sequence[PlayedBlock]) -> EvaluationReport:
    decisions = decide(manifest, trials)
    cells = [_cell(manifest, place, trials) for place in range(len(manifest.cells))]
    complete = all(it.blocks == plan.blocks for it, plan in zip(cells, manifest.cells, strict=True))
    stopped = all(
        it.broken or (it.is_final and it.look != manifest.design.looks[-1]) for it in decisions
    )

    def goodput(candidate: str, cell: int) -> Interval | None:
        whole = (it for it in cells[cell].comparisons if it.segment is None)
        return next(it for it in whole if it.candidate == candidate).effects.get(Measure.GOODPUT)

    primary = (it for it, plan in zip(cells, manifest.cells, strict=True) if plan.cell.is_primary)
    return EvaluationReport(
        experiment=manifest.id,
        ending="complete" if complete else "stopped" if stopped else "interrupted",
        decisions=tuple(decisions),
        ranking=rank(manifest, decisions, goodput, min((it.blocks for it in primary), default=0)),
        warnings=tuple(dict.fromkeys(_warnings(manifest, cells, trials))),
        cells=tuple(cells),
        manifest=manifest,
    )


def _cell(manifest: Manifest, place: int, trials: Sequence[PlayedBlock]) -> CellReport:
    planned, whole = manifest.cells[place], whole_trials(trials, place)
    every = [trial for trial in trials if trial.cell == place]
    segmented = planned.cell.is_primary and len(planned.segments) > 1
    segments = sorted(planned.segments, key=lambda it: -planned.segments[it])[:_MOST_SEGMENTS]
    return CellReport(
        name=str(planned.cell),
        blocks=len(whole),
        offered_rate=rate_of(planned.cell, planned.capacity),
        policies={
            name: _summary([trial.arms[name] for trial in whole], samples_of(every, name))
            for name in (manifest.baseline, *manifest.candidates)
        },
        comparisons=tuple(
            _comparison(manifest, whole, name, segment, planned.cell.is_primary)
            for segment in (None, *(sorted(segments) if segmented else ()))
            for name in manifest.candidates
        ),
    )


def _comparison(
    manifest: Manifest,
    trials: list[PlayedBlock],
    candidate: str,
    segment: str | None,
    primary: bool,
) -> Contrast:
    def blocks_of(policy: str) -> list[list[Sample]]:
        rows = (trial.arms[policy].samples for trial in trials)
        return [
            kept for row in rows if (kept := [it for it in row if segment in (None, it.segment)])
        ]

    design, ours, theirs = manifest.design, blocks_of(candidate), blocks_of(manifest.baseline)
    effects = {}
    for measure in Measure if len(ours) >= _LEAST_BLOCKS else ():
        if effect := effect_on(measure, ours, theirs, design.margins):
            lower, upper = effect.interval((1 - design.confidence) / 2)
            effects[measure] = Interval(
                estimate=round(effect.percent, 2), lower=round(lower, 2), upper=round(upper, 2)
            )
    return Contrast(
        candidate=candidate,
        segment=segment,
        exploratory=segment is not None or not primary,
        requests=sum(map(len, ours)),
        effects=effects,
    )


def _summary(arms: list[Arm], every: list[Sample]) -> CellSummary:
    samples = [sample for arm in arms for sample in arm.samples]
    done = completed(samples)
    tokens, seconds = sum(it.tokens for it in done), sum(arm.seconds for arm in arms)
    request_seconds = sum(it.seconds for it in samples)
    prompts = [it.prompt_tokens for it in done if it.prompt_tokens is not None]
    drafted = [it for it in done if it.proposed is not None]
    outcomes = Counter(it.outcome for it in every)
    return CellSummary(
        outcomes={outcome: outcomes[outcome] for outcome in ReplyOutcome},
        statuses=Counter(
            it.status for it in every if it.status and it.outcome is not ReplyOutcome.COMPLETED
        ),
        tokens=tokens,
        goodput=_ratio(tokens, request_seconds),
        tokens_per_second=_ratio(tokens, seconds),
        requests_per_second=_ratio(len(done), seconds),
        concurrency=_ratio(request_seconds, seconds),
        mean_prompt_tokens=_ratio(sum(prompts), len(prompts)),
        mean_output_tokens=_ratio(tokens, len(done)),
        ttft=_quantiles(it.ttft for it in done),
        tpot=_quantiles(it.tpot for it in done),
        latency=_quantiles(it.seconds for it in done),
        lag=_quantiles(it.lag for it in samples),
        accepted=sum(it.accepted or 0 for it in drafted) if drafted else None,
        proposed=sum(it.proposed or 0 for it in drafted) if drafted else None,
        speculation=_speculation(arms),
    )


def _speculation(arms: list[Arm]) -> Speculation | None:
    total: dict[str, float] = {}
    for arm in arms:
        for key, value in (arm.counters or {}).items():
            total[key] = total.get(key, 0) + value
    if not total:
        return None
    counts = {key: round(value) for key, value in total.items()}
    return Speculation(
        acceptance=tuple(Depth(depth=a, accepted=b, eligible=c) for a, b, c in acceptance(total)),
        rounds={depth: count for depth, count in by_depth(total, "rounds").items() if count},
        tokens=counts.get("tokens", 0),
        target_rows=counts.get("rows"),
        round_seconds=total.get("roundSeconds"),
        preemptions=counts.get("preemptions"),
        prompt_tokens=counts.get("prompt"),
        reused_tokens=counts.get("reused"),
    )


def _warnings(
    manifest: Manifest, cells: list[CellReport], trials: Sequence[PlayedBlock]
) -> Iterator[str]:
    if manifest.unit == "character":
        yield "An endpoint does not count its tokens, so output is counted in characters."
    for place, cell in enumerate(cells):
        whole = whole_trials(trials, place)
        for name in manifest.candidates:
            if flaw := flaw_in(manifest, whole, name):
                yield f"{cell.name}: {flaw}."
        for name, summary in cell.policies.items():
            counted = summary.speculation and summary.speculation.tokens
            if (
                counted
                and sum(summary.outcomes.values()) == summary.outcomes[ReplyOutcome.COMPLETED]
                and manifest.unit == "token"
                and abs(counted - summary.tokens) > counted / 10
            ):
                yield (
                    f"{cell.name}: {name}'s /metrics counted {counted} tokens, and replies held "
                    f"{summary.tokens}. It may have other clients, or several replicas."
                )
    baseline = [cell.policies[manifest.baseline] for cell in cells]
    if any(it.proposed or (it.speculation and it.speculation.acceptance) for it in baseline):
        yield f"The baseline, {manifest.baseline}, speculated: no effect here is against K=0."


def _ratio(numerator: float, denominator: float) -> float | None:
    return round(numerator / denominator, 4) if denominator else None


def _quantiles(values: Iterable[float | None]) -> Quantiles | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    p50, p90, p99 = np.quantile(known, (0.5, 0.9, 0.99), method="inverted_cdf").tolist()
    return Quantiles(p50=p50, p90=p90, p99=p99)
