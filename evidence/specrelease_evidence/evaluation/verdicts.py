"""Only proof in every primary cell passes, and only proof of harm or a broken promise fails.

Claims of benefit are one family, and claims of harm another. Each is corrected by Holm's method
over all candidates, primary cells and measures, at a one-sided (1 - confidence) / 2 that the
analyses share. Plotted intervals are not corrected, and those of segments and exploratory cells
decide nothing.
"""

from collections.abc import Iterable, Iterator, Sequence

from specrelease_api.findings import Verdict
from specrelease_api.wire import Value
from specrelease_evidence.evaluation.design import Margins, Role
from specrelease_evidence.evaluation.effects import Measure, completed, effect_on
from specrelease_evidence.evaluation.experiment import Manifest, PlayedBlock, ReplyOutcome, Sample
from specrelease_evidence.evaluation.inference import holm, spend

_MOST_LATE = 0.01
_MOST_BASELINE_LOSSES = 0.1
NAMES = {
    Measure.GOODPUT: "end-to-end speed",
    Measure.TAIL: "the tail of time per token",
    Measure.TTFT: "time to first token",
    Measure.ERRORS: "the share of unfinished requests",
}


class Claim(Value):
    """That an effect lies beyond a margin. Both are percentages, or points for errors."""

    candidate: str
    cell: int
    measure: Measure
    harm: bool
    above: bool
    margin: float
    estimate: float | None = None
    p_value: float = 1
    adjusted_p_value: float = 1
    proven: bool = False


class Ruling(Value):
    candidate: str
    verdict: Verdict
    reasons: tuple[str, ...]
    look: int | None = None
    """The number of blocks that were judged."""
    alpha: float | None = None
    """What that look spent, on each of the two families: claims of benefit and of harm."""
    claims: tuple[Claim, ...] = ()
    compared: int = 0
    broken: int = 0

    @property
    def is_final(self) -> bool:
        return self.verdict in (Verdict.PASS, Verdict.FAIL)


def whole_trials(trials: Iterable[PlayedBlock], cell: int) -> list[PlayedBlock]:
    return [trial for trial in trials if trial.whole and trial.cell == cell]


def samples_of(trials: Iterable[PlayedBlock], policy: str) -> list[Sample]:
    return [it for trial in trials if policy in trial.arms for it in trial.arms[policy].samples]


def decide(manifest: Manifest, trials: Sequence[PlayedBlock]) -> list[Ruling]:
    """A candidate keeps the first pass or fail that a planned look gives it."""
    design = manifest.design
    cells = {
        place: whole_trials(trials, place)
        for place, planned in enumerate(manifest.cells)
        if planned.cell.is_primary
    }
    done = min(map(len, cells.values()), default=0)
    waiting = f"only {done} of the {design.looks[0]} blocks that the first analysis needs were run"
    start = (Verdict.INSUFFICIENT, waiting if cells else "every cell is exploratory")
    decisions = [
        Ruling(candidate=it, verdict=start[0], reasons=start[1:]) for it in manifest.candidates
    ]
    shares = spend((1 - design.confidence) / 2, design.looks, design.spending)
    for look, alpha in zip(design.looks, shares, strict=True):
        if look <= done:
            seen = {place: row[:look] for place, row in cells.items()}
            claims = _corrected(list(_claims(manifest, seen)), alpha)
            decisions = [
                it if it.is_final else _judge(manifest, it.candidate, seen, claims, look, alpha)
                for it in decisions
            ]
    return [_with_correctness(manifest, it, samples_of(trials, it.candidate)) for it in decisions]


def flaw_in(manifest: Manifest, trials: Sequence[PlayedBlock], candidate: str) -> str | None:
    """Why one cell's timings are not evidence."""
    limit = manifest.design.max_lag_seconds
    is_open = any(not manifest.cells[it.cell].cell.arrivals.concurrency for it in trials)
    for policy in (manifest.baseline, candidate):
        samples = samples_of(trials, policy)
        late = sum(
            it.outcome is ReplyOutcome.UNSENT or (is_open and it.lag > limit) for it in samples
        )
        if late > _MOST_LATE * len(samples):
            return (
                f"the generator could not keep up: {late} of {len(samples)} requests to {policy} "
                f"left over {1000 * limit:g} ms late, or never"
            )
        if foreign := sum(sample.foreign for sample in samples):
            return f"another release than the manifest's gave {foreign} of {policy}'s replies"
    samples = samples_of(trials, manifest.baseline)
    if (lost := len(samples) - len(completed(samples))) > _MOST_BASELINE_LOSSES * len(samples):
        return f"the baseline did not complete {lost} of {len(samples)} requests"
    return None


def goodput_margin(role: Role, margins: Margins) -> float:
    return margins.min_gain_percent if role is Role.GAIN else -margins.max_loss_percent


def _claims(manifest: Manifest, cells: dict[int, list[PlayedBlock]]) -> Iterator[Claim]:
    margins = manifest.design.margins
    for candidate in manifest.candidates:
        for cell, trials in cells.items():
            needed = goodput_margin(manifest.cells[cell].cell.role, margins)
            arms = [
                [it.arms[name].samples for it in trials] for name in (candidate, manifest.baseline)
            ]
            effects = {it: effect_on(it, arms[0], arms[1], margins) for it in Measure}
            flawed = flaw_in(manifest, trials, candidate)
            for measure, harm, above, margin in (
                (Measure.GOODPUT, False, True, needed),
                (Measure.TAIL, False, False, margins.max_tail_increase_percent),
                (Measure.GOODPUT, True, False, min(needed, 0)),
                (Measure.TAIL, True, True, margins.max_tail_increase_percent),
                (Measure.TTFT, True, True, margins.max_ttft_increase_percent),
                (Measure.ERRORS, True, True, margins.max_error_increase_points),
            ):
                effect = effects[measure]
                yield Claim(
                    candidate=candidate,
                    cell=cell,
                    measure=measure,
                    harm=harm,
                    above=above,
                    margin=margin,
                    estimate=round(effect.percent, 2) if effect else None,
                    p_value=effect.p_value(margin, above=above) if effect and not flawed else 1,
                )


def _corrected(claims: list[Claim], alpha: float) -> list[Claim]:
    families = ([it for it in claims if it.harm == harm] for harm in (False, True))
    return [
        claim.replace(adjusted_p_value=adjusted, proven=adjusted <= alpha)
        for family in families
        for claim, adjusted in zip(family, holm([it.p_value for it in family]), strict=True)
    ]


def _judge(
    manifest: Manifest,
    candidate: str,
    cells: dict[int, list[PlayedBlock]],
    claims: list[Claim],
    look: int,
    alpha: float,
) -> Ruling:
    own = tuple(claim for claim in claims if claim.candidate == candidate)
    found = list(_obstacles(manifest, candidate, cells, own)) or [
        (Verdict.PASS, _told(manifest, claim, "is proven")) for claim in own if not claim.harm
    ]
    verdict = found[0][0]
    reasons = tuple(reason for kind, reason in found if kind is verdict)
    if verdict is Verdict.INSUFFICIENT:  # What is missing must not hide what is known.
        reasons += tuple(_told(manifest, it, "is proven") for it in own if it.proven)
    return Ruling(
        candidate=candidate, verdict=verdict, reasons=reasons, look=look, alpha=alpha, claims=own
    )


def _obstacles(
    manifest: Manifest, candidate: str, cells: dict[int, list[PlayedBlock]], claims: Sequence[Claim]
) -> Iterator[tuple[Verdict, str]]:
    """The gravest first."""
    margins = manifest.design.margins
    harms = (claim for claim in claims if claim.harm and claim.proven)
    yield from ((Verdict.FAIL, _told(manifest, claim, "is proven")) for claim in harms)
    for cell, trials in cells.items():
        if flaw := flaw_in(manifest, trials, candidate):
            yield Verdict.UNAVAILABLE, f"{manifest.cells[cell].cell}: {flaw}"
    unproven = [claim for claim in claims if not claim.harm and not claim.proven]
    for claim in unproven:
        if claim.estimate is None:
            missing = f"too few requests were timed to measure {NAMES[claim.measure]}"
            yield Verdict.UNAVAILABLE, f"{manifest.cells[claim.cell].cell}: {missing}"
    for claim in unproven:
        if claim.estimate is not None:
            is_near = (claim.estimate > claim.margin) == claim.above
            how = "is too uncertain so far to be proven" if is_near else "is not"
            yield Verdict.INSUFFICIENT, _told(manifest, claim, how)
    for claim in claims:
        # Losses are too rare for proof that there are no more of them, so any excess stops a pass.
        if (
            claim.measure is Measure.ERRORS
            and (claim.estimate or 0) > margins.max_error_increase_points
        ):
            yield Verdict.INSUFFICIENT, _told(manifest, claim, "seems to be")


def _told(manifest: Manifest, claim: Claim, how: str) -> str:
    unit = " points" if claim.measure is Measure.ERRORS else "%"
    return (
        f"{manifest.cells[claim.cell].cell}: {NAMES[claim.measure]} changed by "
        f"{claim.estimate:+.1f}{unit}, which {how} {'above' if claim.above else 'below'} "
        f"{claim.margin:+g}{unit}"
    )


def _with_correctness(manifest: Manifest, decision: Ruling, samples: list[Sample]) -> Ruling:
    """One broken promise fails a candidate, in any cell and at any time."""
    checks = [it.keeps_promise for it in samples if it.keeps_promise is not None and not it.foreign]
    compared, broken, promise = len(checks), checks.count(False), manifest.design.promise
    decision = decision.replace(compared=compared, broken=broken)
    if broken:
        message = f"{broken} of {compared} replies differ from the baseline's, against {promise}"
        return decision.replace(verdict=Verdict.FAIL, reasons=(message,))
    if decision.verdict is Verdict.PASS and not compared:
        needs = "log-probabilities" if promise == "BoundedNumerical" else "greedy requests"
        message = f"no reply could be checked for {promise}, which needs {needs}"
        return decision.replace(verdict=Verdict.UNAVAILABLE, reasons=(message,))
    return decision
