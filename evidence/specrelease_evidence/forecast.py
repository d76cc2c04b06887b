"""How much more evidence a verdict should take, if what comes is like what has been seen."""

import math

from specrelease_api.canary import Gate
from specrelease_api.findings import Interval, Look, Verdict
from specrelease_evidence.intervals import critical_value


def deciding_look(look: Look | None, gate: Gate) -> int:
    """The first look that should pass or fail, or else the last."""
    if look is None:
        return gate.looks[0]
    if look.verdict is Verdict.PASS:
        return look.pairs
    coming = (size for size in gate.looks if size > look.pairs and _decides(look, size, gate))
    return next(coming, gate.looks[-1])


def _decides(look: Look, size: int, gate: Gate) -> bool:
    if look.gain is None:
        return True
    narrowing = math.sqrt(look.pairs / size) * (
        critical_value(size - 1, gate.alpha_at(size))
        / critical_value(look.pairs - 1, gate.alpha_at(look.pairs))
    )
    lower, upper = _narrowed(look.gain, narrowing)
    tail_fits = not look.tail or _narrowed(look.tail, narrowing)[1] < gate.max_tail_increase_percent
    return upper < 0 or (lower > gate.min_gain_percent and tail_fits)


def _narrowed(change: Interval, by: float) -> tuple[float, float]:
    centre = max(100 + change.estimate, 1e-9)
    factor = math.pow(max(100 + change.upper, centre) / centre, by)
    return centre / factor - 100, centre * factor - 100
