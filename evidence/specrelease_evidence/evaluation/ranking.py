"""Would it pay? The candidates from best to worst, and what each still needs."""

from collections.abc import Callable, Sequence
from math import sqrt

from scipy.special import ndtri, stdtrit

from specrelease_api.findings import Interval, Verdict
from specrelease_api.wire import Value
from specrelease_evidence.evaluation.design import Role
from specrelease_evidence.evaluation.experiment import Manifest
from specrelease_evidence.evaluation.verdicts import Ruling

BEST_FIRST = (Verdict.PASS, Verdict.INSUFFICIENT, Verdict.UNAVAILABLE, Verdict.FAIL)
_POWER = 0.8
_MOST_BLOCKS = 1000  # What a design may ask for.


class CellGain(Value):
    cell: str
    role: Role
    goodput: Interval
    proven: bool
    """Whether it is proven above the cell's margin, after correction."""


class Rank(Value):
    candidate: str
    verdict: Verdict
    gains: tuple[CellGain, ...]
    """In each primary cell."""
    more_blocks: int | None = None
    """For an Insufficient one, how many more should prove it. Unset if no number would."""

    @property
    def least_gain(self) -> float:
        """The lower bound in its worst cell of those that must gain."""
        meant = [it for it in self.gains if it.role is Role.GAIN] or self.gains
        return min((it.goodput.lower for it in meant), default=-100)


def rank(
    manifest: Manifest,
    rulings: Sequence[Ruling],
    goodput: Callable[[str, int], Interval | None],
    done: int,
) -> tuple[Rank, ...]:
    """`goodput` is of a candidate in a cell, and `done` the blocks of every primary cell."""
    ranks = []
    for ruling in rulings:
        proven = {
            it.cell for it in ruling.claims if it.proven and it.measure == "goodput" and not it.harm
        }
        gains = (
            CellGain(cell=str(it.cell), role=it.cell.role, goodput=gain, proven=place in proven)
            for place, it in enumerate(manifest.cells)
            if it.cell.is_primary and (gain := goodput(ruling.candidate, place))
        )
        needed = _blocks_needed(manifest, ruling)
        more = needed and max(needed - done, 1)
        facts = {"candidate": ruling.candidate, "verdict": ruling.verdict}
        ranks.append(Rank.model_validate(facts | {"gains": tuple(gains), "more_blocks": more}))
    return tuple(sorted(ranks, key=lambda it: (BEST_FIRST.index(it.verdict), -it.least_gain)))


def _blocks_needed(manifest: Manifest, ruling: Ruling) -> int | None:
    """For one look to prove each open claim four times in five, if its estimate is the truth."""
    design = manifest.design
    if ruling.verdict is not Verdict.INSUFFICIENT or not any(
        it.cell.is_primary for it in manifest.cells
    ):
        return None
    if ruling.look is None:
        return design.looks[0]
    benefits = [it for it in ruling.claims if not it.harm]
    distances = [-float(stdtrit(ruling.look - 1, it.p_value)) for it in benefits if not it.proven]
    if not distances or min(distances) <= 0:
        return None
    # Holm's correction asks no more of a claim than Bonferroni's does.
    alpha = (1 - design.confidence) / 2 / (len(benefits) * len(manifest.candidates))
    for blocks in range(ruling.look + 1, _MOST_BLOCKS + 1):
        reach = float(ndtri(_POWER) - stdtrit(blocks - 1, alpha))
        if min(distances) * sqrt(blocks / ruling.look) >= reach:
            return blocks
    return None
