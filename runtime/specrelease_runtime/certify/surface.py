"""A profile as it travels in a receipt or a file: its identity, its support and its statistics."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, ValidationError

from specrelease_api.bundle import MAX_DEPTH
from specrelease_api.receipts import Profile
from specrelease_api.wire import Value
from specrelease_pod.depth.profile import Point, Surface
from specrelease_runtime.engine.round import Stages

_LARGEST_BATCH = 1024
# A receipt shares a ConfigMap's megabyte, and no timer here is better than this.
_DIGITS = 4


class ProfileError(Exception):
    """The profile says nothing about this pod."""


class RoundSample(NamedTuple):
    stages: Stages
    committed_kv_bytes: int
    branch_kv_bytes: int
    workspace_bytes: int
    resident_bytes: int


Samples = dict[tuple[int, int, int], list[RoundSample]]
"""By batch, context and depth."""
CostFields = Sequence[tuple[str, str]]


class Spread(Value):
    p50: NonNegativeFloat
    p95: NonNegativeFloat
    p99: NonNegativeFloat

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        p50, p95, p99 = map(_rounded, np.percentile(seconds, (50, 95, 99)))
        return cls(p50=p50, p95=p95, p99=p99)


class Memory(Value):
    committed_kv_bytes: NonNegativeInt
    branch_kv_bytes: NonNegativeInt
    workspace_bytes: NonNegativeInt
    """The memory ledger's estimate, from above."""
    resident_bytes: NonNegativeInt
    """The most that the process held after any of the rounds."""


class TimedShape(Value):
    """The rounds at one shape. Early profiles have only the first three fields."""

    batch: int = Field(ge=1, le=_LARGEST_BATCH)
    depth: int = Field(ge=0, le=MAX_DEPTH)
    seconds: PositiveFloat
    """The median."""
    context: NonNegativeInt | None = None
    count: NonNegativeInt | None = None
    total: Spread | None = None
    stages: dict[str, Spread] | None = None
    residual: float | None = None
    """The median time of verification, less what the plane gives."""
    memory: Memory | None = None

    @property
    def point(self) -> Point:
        propose = self.stages.get("propose") if self.stages else None
        spread = self.total.p95 / self.seconds if self.total else 1.0
        seconds = propose.p50 if propose else 0.0
        return Point(self.batch, self.depth, self.seconds, self.context, seconds, spread)


class Plane(Value):
    """Verification's seconds as one linear fit. Choices use the cells, which also show cliffs."""

    per_context_token: float
    per_row: float
    fixed: float
    residuals: Spread
    """Of every sample, each as a share of its time."""


class Support(Value):
    batch: NonNegativeInt
    longest_context: NonNegativeInt


class Measurements(Value):
    rounds: tuple[TimedShape, ...]
    identity: dict[str, str] | None = None
    support: tuple[Support, ...] | None = None
    """At each measured batch, as it follows from the cells."""
    plane: Plane | None = None


def summarise(samples: Samples, identity: CostFields = ()) -> Measurements:
    plane, residuals = _fit(samples) if samples else (None, {})
    cells = tuple(_cell(shape, samples[shape], residuals[shape]) for shape in sorted(samples))
    surface = Surface(cell.point for cell in cells)
    support = tuple(
        Support(batch=batch, longest_context=int(longest))
        for batch in sorted({cell.batch for cell in cells})
        if (longest := surface.longest_context(batch))
    )
    return Measurements(rounds=cells, identity=dict(identity), support=support, plane=plane)


def write_profile(
    samples: Samples, hardware: str, kernel_build: str, identity: CostFields = ()
) -> Profile:
    surface = summarise(samples, identity).to_json()
    return Profile(hardware=hardware, kernel_build=kernel_build, surface=surface)


def measurements_of(profile: Profile) -> Measurements:
    try:
        return Measurements.model_validate(profile.surface)
    except ValidationError:
        raise ProfileError("the profile's surface is not one that this engine wrote") from None


def read_profile(
    profile: Profile, hardware: str, kernel_build: str, identity: CostFields = ()
) -> list[Point]:
    if profile.hardware != hardware:
        raise ProfileError(f"the profile was measured on {profile.hardware}, not {hardware}")
    if profile.kernel_build != kernel_build:
        raise ProfileError(
            f"the profile was measured with kernels {profile.kernel_build}, not {kernel_build}"
        )
    measurements = measurements_of(profile)
    for name, ours in identity:
        if (theirs := (measurements.identity or {}).get(name, ours)) != ours:
            raise ProfileError(f"the profile is for another bundle: {name} is {theirs}, not {ours}")
    return [cell.point for cell in measurements.rounds]


def _cell(
    shape: tuple[int, int, int], samples: Sequence[RoundSample], residual: float
) -> TimedShape:
    batch, context, depth = shape
    total = Spread.of([sum(it.stages) for it in samples])
    by_stage = zip(Stages._fields, zip(*(it.stages for it in samples), strict=True), strict=True)
    return TimedShape(
        batch=batch,
        depth=depth,
        seconds=total.p50,
        context=context,
        count=len(samples),
        total=total,
        stages={name: Spread.of(seconds) for name, seconds in by_stage},
        residual=_rounded(residual),
        memory=Memory(
            **{name: max(getattr(it, name) for it in samples) for name in Memory.model_fields}
        ),
    )


def _fit(samples: Samples) -> tuple[Plane, Mapping[tuple[int, int, int], float]]:
    """Least squares on relative error, or the dearest shapes would decide it alone."""
    terms = {(b, c, k): np.array([b * c, b * (k + 1), 1.0]) for b, c, k in samples}
    times = {shape: [it.stages.verify for it in found] for shape, found in samples.items()}
    scaled = np.array([terms[shape] / seconds for shape in samples for seconds in times[shape]])
    weights = np.linalg.lstsq(scaled, np.ones(len(scaled)))[0]
    per_context_token, per_row, fixed = map(_rounded, weights)
    errors = Spread.of(list(abs(1 - scaled @ weights)))
    plane = Plane(
        per_context_token=per_context_token, per_row=per_row, fixed=fixed, residuals=errors
    )
    return plane, {it: float(np.median(times[it]) - terms[it] @ weights) for it in samples}


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
