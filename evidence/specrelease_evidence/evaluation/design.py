"""What the user fixes before a run: the matrix, the margins and the stopping rule."""

from enum import StrEnum
from itertools import product
from math import ceil, prod
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from specrelease_api.bundle import Promise
from specrelease_api.wire import Input

ALL, DRIFT = "all", "drift"
MOST_CELLS = 256
MOST_REQUESTS = 1_000_000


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
    """`closed` takes a `concurrency`. `open` (Poisson) and `bursty` take a `rate` or a `load`.
    `trace` runs as recorded, or scaled to a mean `rate` or `load`."""
    concurrency: int | None = Field(None, ge=1, le=4096)
    """Clients, each of which sends its next request when its last has ended."""
    rate: float | None = Field(None, ge=0.001, le=100_000)
    """Requests a second."""
    load: float | None = Field(None, ge=0.01, le=100)
    """The rate, as a share of the baseline's capacity on the calibration split."""
    burstiness: float | None = Field(None, gt=1, le=10)
    """The deviation of `bursty`'s gamma gaps, over their mean. Unset, 3."""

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
    """Sent as `temperature`. 0 is greedy."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sent as `top_p`."""
    top_k: int | None = Field(None, ge=1, le=1 << 20)
    """Sent as `top_k`."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """Sent as `presence_penalty`."""
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    """Sent as `frequency_penalty`."""
    repetition_penalty: float | None = Field(None, gt=0, le=10)
    """Sent as `repetition_penalty`."""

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
    """`gain` must prove `minGainPercent`, and `no-harm` that it loses less than `maxLossPercent`.
    Those two are primary. `exploratory` is shown, and never judged."""
    arrivals: tuple[Arrivals, ...] = Field(min_length=1)
    """When requests are sent."""
    lengths: tuple[LengthMix, ...] = Field((LengthMix.RECORDED,), min_length=1)
    """Of the prompt, then the output. Prompts are divided at the workload's median. Output is
    capped, not forced: `extraBody: {ignore_eos: true}` forces it."""
    segments: tuple[str, ...] = Field((ALL,), min_length=1)
    """`all`, a segment's name, or `drift`, which goes through the segments in order within each
    block."""
    sampling: tuple[SamplingMix, ...] = Field((SamplingMix(),), min_length=1)
    """`{}` keeps each record's own options, and a record with none is greedy."""
    states: tuple[PromptState, ...] = Field((PromptState.COLD,), min_length=1)
    """`cold` opens each prompt with a mark of its own, to miss the prefix cache. `recorded` sends
    it unchanged. `prefix-hit` sends each block's prompts once beforehand. `preempt` mixes three
    values of `priority`, which preempts once the batch is full; on SGLang a release's pods need
    `SPECRELEASE_ALLOW_PRIORITY=true`. `adapter-mix` takes each request's model from `adapters`."""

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
    """The gain in end-to-end speed that a `gain` cell must prove."""
    max_loss_percent: float = Field(5, ge=0, lt=100)
    """The loss of end-to-end speed that a `no-harm` cell must rule out."""
    tail_quantile: float = Field(0.99, ge=0.5, le=0.999)
    """The tail is this quantile of completed requests' mean time for each token after the first. It
    needs 2 / (1 - quantile) requests in a cell: 200 for p99."""
    max_tail_increase_percent: float = Field(50, ge=0, le=1000)
    """The rise in the tail that every primary cell must rule out."""
    max_ttft_increase_percent: float = Field(50, ge=0, le=1000)
    """A proven rise past this, in the median time to first token, fails."""
    max_error_increase_points: float = Field(1, ge=0, le=50)
    """For the share of requests that timed out, or were refused, shed or failed. A larger rise
    stops a pass, and fails once it is proven."""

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
    """The YAML or JSON file of `specrelease evaluate --design`, in which everything is optional.

    Numbers may be in quotes, and keywords in any case.
    """

    matrix: tuple[Cross, ...] = Field(_DEFAULT_MATRIX, min_length=1)
    """Every combination of one item's lists is a cell. With `--trace`, the default gains an
    exploratory cell at a load of 0.6."""
    looks: tuple[Annotated[int, Field(ge=10, le=1000)], ...] = Field(
        (20,), min_length=1, max_length=8
    )
    """The numbers of blocks at which primary cells are analysed. One number is a fixed horizon."""
    spending: Literal["obrien-fleming", "pocock"] = "obrien-fleming"
    """How several analyses share the error rate."""
    confidence: float = Field(0.95, ge=0.8, le=0.999)
    """Of each interval, and of all claims together."""
    margins: Margins = Margins()
    """What primary cells must prove, against the baseline."""
    promise: Promise = Promise.TOKEN_EQUALITY
    """What is compared with the baseline's reply. `TokenEquality`: the text, finish reason and
    token count of every reply. `Distribution`: those of greedy replies only. `BoundedNumerical`:
    log-probabilities until the replies part, which greedy ones may do only at a near tie. Use that
    for an engine whose output depends on its batch."""
    logprob_tolerance: float = Field(0.25, gt=0)
    """How far log-probabilities may differ under `BoundedNumerical`."""
    requests_per_block: int = Field(12, ge=2, le=100_000)
    """A block is one set of requests, played under each policy. A closed loop has at least twice
    its concurrency. It starts with an empty queue, so use hundreds to study saturation."""
    exploratory_blocks: int = Field(5, ge=5, le=1000)
    """The blocks of each exploratory cell."""
    warmup_requests: int = Field(8, ge=1, le=100_000)
    """Requests that warm each endpoint up."""
    saturation_concurrency: int = Field(16, ge=1, le=4096)
    """The clients with which the baseline's capacity is measured."""
    calibration_percent: float = Field(20, gt=0, le=50)
    """The conversations that are set aside for warming up and for measuring capacity."""
    split: Literal["evaluation", "calibration"] = "evaluation"
    """The conversations that are measured. Tune a policy on `calibration`, where every cell is
    exploratory."""
    max_tokens: int = Field(128, ge=2, le=1 << 20)
    """The cap on output, for records that have none."""
    short_tokens: int = Field(32, ge=2, le=1 << 20)
    """The cap on a `short` output."""
    long_tokens: int = Field(256, ge=2, le=1 << 20)
    """The cap on a `long` output."""
    timeout_seconds: float = Field(120, gt=0, le=86_400)
    """For a whole request."""
    max_lag_seconds: float = Field(0.05, gt=0)
    """How late an open loop may send a request. Over 1% later than this makes a cell
    Unavailable."""
    adapters: tuple[str, ...] = ()
    """The model names of `adapter-mix`."""
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields for every request, which appear in the report. `null` removes one."""
    seed: int = Field(0, ge=0, lt=1 << 32)
    """Of the split, the requests' seeds, the arrivals and the order. Change it, or restart the
    endpoints, to repeat a `cold` run on empty caches."""

    @field_validator("looks")
    @classmethod
    def _in_order(cls, looks: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(looks)))

    @model_validator(mode="after")
    def _can_be_run_and_passed(self) -> Self:
        if sum(cross.size for cross in self.matrix) > MOST_CELLS:
            raise ValueError(f"the matrix has more than {MOST_CELLS} cells")
        cells = self.cells()
        if sum(self.requests_in(it) * self.blocks_of(it) for it in cells) > MOST_REQUESTS:
            raise ValueError(f"it sends more than {MOST_REQUESTS:,} requests to each policy")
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
