"""What the user fixes before a run: the matrix, the margins and the stopping rule."""

from enum import StrEnum
from itertools import product
from math import ceil, prod
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from specrelease_api.bundle import Promise
from specrelease_api.wire import Input

ALL, DRIFT = "all", "drift"
_MOST_CELLS = 256
_MOST_REQUESTS = 1_000_000


class EvaluationError(Exception):
    """The experiment cannot run as it was asked for."""


class Role(StrEnum):
    GAIN = "gain"
    NO_HARM = "no-harm"
    EXPLORATORY = "exploratory"


class ArrivalKind(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    BURSTY = "bursty"
    TRACE = "trace"


class LengthMix(StrEnum):
    """The prompt's, then the output's."""

    RECORDED = "recorded"
    SHORT_SHORT = "short/short"
    LONG_SHORT = "long/short"
    SHORT_LONG = "short/long"
    LONG_LONG = "long/long"


class PromptState(StrEnum):
    COLD = "cold"
    RECORDED = "recorded"
    PREFIX_HIT = "prefix-hit"
    PREEMPT = "preempt"
    ADAPTER_MIX = "adapter-mix"


class Arrivals(Input):
    process: ArrivalKind
    concurrency: int | None = Field(None, ge=1, le=4096)
    rate: float | None = Field(None, ge=0.001, le=100_000)
    """Requests a second."""
    load: float | None = Field(None, ge=0.01, le=100)
    """The rate, as a share of the baseline's capacity on the calibration split."""
    burstiness: float | None = Field(None, gt=1, le=10)

    @model_validator(mode="after")
    def _fits_its_process(self) -> Self:
        paces = (self.rate is not None) + (self.load is not None)
        if self.process is ArrivalKind.CLOSED:
            if paces or not self.concurrency:
                raise ValueError("a closed loop takes a concurrency, and no rate or load")
        elif self.concurrency or paces > 1 or (not paces and self.process is not ArrivalKind.TRACE):
            raise ValueError(f"{self.process} arrivals take a rate or a load, and no concurrency")
        if self.burstiness and self.process is not ArrivalKind.BURSTY:
            raise ValueError("only bursty arrivals take a burstiness")
        return self

    def __str__(self) -> str:
        if self.concurrency:
            return f"{self.concurrency} client{'s' * (self.concurrency > 1)}"
        name = "open loop" if self.process is ArrivalKind.OPEN else self.process.value
        name += f" ({self.burstiness:g})" if self.burstiness else ""
        if self.load:
            return f"{name} at {self.load:.0%} load"
        return f"{name} at {self.rate:g}/s" if self.rate else f"{name} as recorded"


class SamplingMix(Input):
    """With nothing set, each record's own options hold, and a record with none is greedy."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=1, le=1 << 20)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0, le=10)

    def options(self) -> dict[str, float]:
        return self.model_dump(by_alias=False, exclude_none=True)

    def __str__(self) -> str:
        if self.options() == {"temperature": 0}:
            return "greedy"
        return ", ".join(f"{name} {value:g}" for name, value in self.options().items())


class Traffic(Input):
    """What is asked, apart from when."""

    lengths: LengthMix
    segment: str
    sampling: SamplingMix
    state: PromptState

    def __str__(self) -> str:
        parts = (self.segment, self.lengths.value, str(self.sampling), self.state.value)
        plain = (ALL, LengthMix.RECORDED, "", PromptState.COLD)
        return ", ".join(it for it, usual in zip(parts, plain, strict=True) if it != usual)


class Cell(Input):
    role: Role
    arrivals: Arrivals
    traffic: Traffic

    @property
    def is_primary(self) -> bool:
        return self.role is not Role.EXPLORATORY

    def __str__(self) -> str:
        return ", ".join(filter(None, (str(self.arrivals), str(self.traffic))))


class Cross(Input):
    """Every combination of its lists is one cell."""

    role: Role = Role.EXPLORATORY
    arrivals: tuple[Arrivals, ...] = Field(min_length=1)
    lengths: tuple[LengthMix, ...] = Field((LengthMix.RECORDED,), min_length=1)
    segments: tuple[str, ...] = Field((ALL,), min_length=1)
    sampling: tuple[SamplingMix, ...] = Field((SamplingMix(),), min_length=1)
    states: tuple[PromptState, ...] = Field((PromptState.COLD,), min_length=1)

    @property
    def size(self) -> int:
        return prod(
            map(len, (self.arrivals, self.lengths, self.segments, self.sampling, self.states))
        )

    def cells(self) -> list[Cell]:
        mixes = product(self.lengths, self.segments, self.sampling, self.states)
        return [
            Cell(role=self.role, arrivals=arrivals, traffic=traffic)
            for traffic in (
                Traffic(lengths=a, segment=b, sampling=c, state=d) for a, b, c, d in mixes
            )
            for arrivals in self.arrivals
        ]


class Margins(Input):
    min_gain_percent: float = Field(5, ge=0, le=1000)
    max_loss_percent: float = Field(5, ge=0, lt=100)
    """Of goodput, in a no-harm cell."""
    tail_quantile: float = Field(0.99, ge=0.5, le=0.999)
    max_tail_increase_percent: float = Field(50, ge=0, le=1000)
    max_ttft_increase_percent: float = Field(50, ge=0, le=1000)
    max_error_increase_points: float = Field(1, ge=0, le=50)

    @property
    def least_tail_samples(self) -> int:
        """With fewer, the quantile is only the largest sample."""
        return ceil(round(2 / (1 - self.tail_quantile), 6))


_DEFAULT_MATRIX = (
    Cross(role=Role.GAIN, arrivals=(Arrivals(process=ArrivalKind.CLOSED, concurrency=1),)),
    Cross(role=Role.NO_HARM, arrivals=(Arrivals(process=ArrivalKind.CLOSED, concurrency=8),)),
    Cross(arrivals=tuple(Arrivals(process=ArrivalKind.OPEN, load=it) for it in (0.3, 0.6, 0.9))),
)


class Design(Input):
    matrix: tuple[Cross, ...] = Field(_DEFAULT_MATRIX, min_length=1)
    looks: tuple[Annotated[int, Field(ge=10, le=1000)], ...] = Field(
        (20,), min_length=1, max_length=8
    )
    """The numbers of blocks at which the evidence is judged. One look is a fixed horizon."""
    spending: Literal["obrien-fleming", "pocock"] = "obrien-fleming"
    confidence: float = Field(0.95, ge=0.8, le=0.999)
    margins: Margins = Margins()
    promise: Promise = Promise.TOKEN_EQUALITY
    logprob_tolerance: float = Field(0.25, gt=0)
    requests_per_block: int = Field(12, ge=2, le=100_000)
    exploratory_blocks: int = Field(5, ge=5, le=1000)
    warmup_requests: int = Field(8, ge=1, le=100_000)
    saturation_concurrency: int = Field(16, ge=1, le=4096)
    calibration_percent: float = Field(20, gt=0, le=50)
    split: Literal["evaluation", "calibration"] = "evaluation"
    """The conversations that are measured. Tune on the calibration split, which proves nothing."""
    max_tokens: int = Field(128, ge=2, le=1 << 20)
    short_tokens: int = Field(32, ge=2, le=1 << 20)
    long_tokens: int = Field(256, ge=2, le=1 << 20)
    timeout_seconds: float = Field(120, gt=0, le=86_400)
    max_lag_seconds: float = Field(0.05, gt=0)
    adapters: tuple[str, ...] = ()
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    seed: int = Field(0, ge=0, lt=1 << 32)

    @field_validator("looks")
    @classmethod
    def _in_order(cls, looks: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(looks)))

    @model_validator(mode="after")
    def _can_be_run_and_passed(self) -> Self:
        if sum(cross.size for cross in self.matrix) > _MOST_CELLS:
            raise ValueError(f"the matrix has more than {_MOST_CELLS} cells")
        cells = self.cells()
        if sum(self.requests_in(it) * self.blocks_of(it) for it in cells) > _MOST_REQUESTS:
            raise ValueError(f"it sends more than {_MOST_REQUESTS:,} requests to each policy")
        least = self.margins.least_tail_samples
        for cell in cells:
            if sum((it.arrivals, it.traffic) == (cell.arrivals, cell.traffic) for it in cells) > 1:
                raise ValueError(f"the matrix has this cell twice: {cell}")
            if cell.traffic.state is PromptState.ADAPTER_MIX and not self.adapters:
                raise ValueError("the state adapter-mix needs adapters, a list of model names")
            if cell.is_primary and self.requests_in(cell) * self.looks[-1] < least:
                raise ValueError(
                    f"the {self.margins.tail_quantile:g} quantile needs {least} requests in a "
                    "cell; raise looks or requestsPerBlock, or lower margins.tailQuantile"
                )
        return self

    def cells(self) -> list[Cell]:
        cells = [cell for cross in self.matrix for cell in cross.cells()]
        tuning = self.split == "calibration"
        return [cell.replace(role=Role.EXPLORATORY) if tuning else cell for cell in cells]

    def requests_in(self, cell: Cell) -> int:
        return max(self.requests_per_block, 2 * (cell.arrivals.concurrency or 0))

    def blocks_of(self, cell: Cell) -> int:
        return self.looks[-1] if cell.is_primary else self.exploratory_blocks

    def with_trace(self) -> Self:
        """The default matrix gains a cell when a trace is given."""
        if "matrix" in self.model_fields_set:
            return self
        traced = Cross(arrivals=(Arrivals(process=ArrivalKind.TRACE, load=0.6),))
        return self.replace(matrix=(*self.matrix, traced))
