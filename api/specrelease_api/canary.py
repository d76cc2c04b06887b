"""How a new bundle is exposed, and what it must prove."""

import math
from enum import StrEnum
from typing import Annotated

from pydantic import Field, field_validator

from specrelease_api.checks import Prometheus
from specrelease_api.wire import DnsLabel, Input, Rule, RuledInput

_EARLY_STAGE_SECONDS = 300
_MOST_UNSET_WEIGHT = 90


class OnInconclusive(StrEnum):
    HOLD = "Hold"
    TARGET_ONLY = "TargetOnly"
    ROLLBACK = "Rollback"


class Stage(Input):
    """One step of the canary. An early stage passes once its time is up, a pair of blocks has run
    and no harm has shown. The last must prove a gain."""

    name: DnsLabel
    """Shown as `status.stage`."""
    exposure: float = Field(ge=0, le=100)
    """The most percent of the service's output tokens made with the candidate speculating.
    At 0 the stage is a shadow: proposals are scored and never used."""
    weight: float | None = Field(None, gt=0, le=100)
    """The candidate's percent of requests. Under `service.httpRoute` it is exact to 0.01, and its
    pods are that share of `replicas`, rounded up. Otherwise it is rounded down to whole pods, at
    least one, and clients that keep their connections can skew it. Unset means twice the exposure
    up to 90, and at least one pod's share. At 100, no pod of the serving revision is left, so an
    earlier stage must compare the two."""
    duration_seconds: int | None = Field(None, ge=0)
    """The least time in this stage. Unset means 300 for an early stage with exposure, else 0."""
    deadline_seconds: int = Field(6 * 3600, ge=1)
    """How long past its least time a stage may have no verdict until `onInconclusive` applies. Let
    the last stage's reach your busy hours."""

    @property
    def intended_weight(self) -> float:
        return self.weight or min(2 * self.exposure, _MOST_UNSET_WEIGHT)

    def least_seconds(self, *, last: bool) -> int:
        if self.duration_seconds is not None:
            return self.duration_seconds
        return 0 if last or self.exposure == 0 else _EARLY_STAGE_SECONDS


class Gate(Input):
    """What the pairs of blocks must show. Percentages are relative to K=0 on the same pods."""

    min_gain_percent: float = Field(5, ge=0, le=1000)
    """To pass, the lower bound on the gain in goodput must be above this. Goodput is the tokens for
    each second that a request spends decoding."""
    tail_quantile: float = Field(0.99, ge=0.5, le=0.999)
    """The quantile of time per token that counts as the tail."""
    max_tail_increase_percent: float = Field(50, ge=0, le=1000)
    """To pass, the upper bound on the tail's increase must be below this."""
    max_ttft_increase_percent: float = Field(50, ge=0, le=1000)
    """Fail when the lower bound on the median time to first token's increase is above this."""
    max_error_increase_points: float = Field(1, ge=0, le=50)
    """Fail when the share of requests that fail, are refused or are abandoned is surely up by more
    than this many percentage points. Each is compared with K=0 and with the serving revision.
    Refusals and hang-ups that one client could explain fail nothing, but hold the stage until later
    requests show that they are over."""
    looks: tuple[Annotated[int, Field(ge=10, le=640)], ...] = Field(
        (10, 15, 20, 30, 40, 60, 80, 120, 160), min_length=1, max_length=9
    )
    """The numbers of pairs at which the evidence is analysed. Under 10, the bounds do not hold. The
    candidate stops speculating after the last, so keep one of 40 or more for the comparison with
    the serving revision."""
    alpha: float = Field(0.01, gt=0, le=0.1)
    """The one-sided error rate that the last analysis spends. One at a share s of its pairs spends
    s^1.5 of that, which with the defaults is about 2.5% in all."""
    block_seconds: float = Field(30, ge=0.5, le=3600)
    """The least length of a block. A pod that switches in place runs up to three slices for each,
    of a tenth of this but at least 3 seconds. Blocks are whole between pods, and with a draft model
    or head on vLLM."""
    block_decode_times: float = Field(10, ge=0, le=100)
    """A block also lasts this many mean decoding times, or a third as many if it is sliced.
    Between pods, shorter blocks leak into each other and can show a gain that is not there."""
    shadow_proposals: int = Field(200, ge=1)
    """The proposals that a shadow stage must score."""
    min_requests: int = Field(100, ge=1)
    """The requests that a bundle without speculation must serve in each stage."""
    peak_concurrency: float | None = Field(None, gt=0, le=1024)
    """The requests that one pod decodes at once at the service's peak. Unset means that of the
    last day, or the batch cap if no pod has served for a day.
    Promotion needs no harm there, from live pairs near it or from the replay at the batch cap."""
    min_concurrency: float | None = Field(None, gt=0, le=1024)
    """The last stage begins a pair only while a pod has lately been decoding this many requests
    at once, so that the gain is proven at the load that matters. Unset, any load will do."""
    max_loss_percent: float | None = Field(None, ge=0, le=90)
    """The goodput that speculation may lose at peak load, and after promotion. Unset means 5. It is
    judged at peak by pairs at 80% of `peakConcurrency` or more."""
    max_slowdown_percent: float | None = Field(None, ge=0, le=100)
    """How far the candidate's end-to-end speed, which includes waiting, may be below the serving
    revision's. Raise it to accept a larger model. Unset means 20."""

    def alpha_at(self, pairs: int) -> float:
        """Early looks spend little: a few pairs can miss every burst, and then look certain."""
        return self.alpha * math.pow(min(pairs / self.looks[-1], 1), 1.5)

    pod_spread_percent: float | None = Field(None, ge=0, le=100)
    """On a stock engine, whose baseline is other pods: how much faster one pod may be than another
    for no reason. A gain or a loss must clear this as well. Three times the standard deviation of
    your pods' speeds will do. Unset means 20."""

    @property
    def assumed_pod_spread_percent(self) -> float:
        return 20 if self.pod_spread_percent is None else self.pod_spread_percent

    @property
    def goes_by_the_day(self) -> bool:
        """Whoever says what load matters is not held to that of the last day."""
        return self.peak_concurrency is None and self.min_concurrency is None

    @property
    def allowed_loss_percent(self) -> float:
        return 5 if self.max_loss_percent is None else self.max_loss_percent

    @property
    def allowed_slowdown_percent(self) -> float:
        return 20 if self.max_slowdown_percent is None else self.max_slowdown_percent

    @field_validator("looks")
    @classmethod
    def _in_order(cls, looks: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(looks)))


class Replay(Input):
    """Judge every stage on replayed requests, for a service with too few of its own. The pods
    replay while no client waits, and the candidate answers clients at K=0 until it is promoted."""

    workload: str | None = Field(None, pattern=r"^/.+$", max_length=256)
    """A file of prompts that `template` mounts in the pods, in any format that `specrelease
    evaluate` reads. Its first 1,000 are used, with 256 output tokens where they name none. Those
    that the server would refuse are left out. Unset means the built-in workload."""
    concurrency: int = Field(1, ge=1, le=1024)
    """The requests that each pod keeps open: the load that the verdict will hold for."""


class Canary(RuledInput):
    """How a new bundle earns promotion. Editing what it is judged by starts a new attempt."""

    rules = (
        Rule(
            "the last stage needs an exposure above 0, or nothing would be proven",
            "self.stages[size(self.stages) - 1].exposure > 0.0",
            lambda it: it.stages[-1].exposure > 0,
        ),
        Rule(
            "stage names must differ",
            "self.stages.all(a, self.stages.exists_one(b, a.name == b.name))",
            lambda it: len({stage.name for stage in it.stages}) == len(it.stages),
        ),
    )

    stages: tuple[Stage, ...] = Field(
        (
            Stage(name="shadow", exposure=0),
            Stage(name="small", exposure=5),
            Stage(name="full", exposure=25),
        ),
        min_length=1,
        max_length=10,
    )
    """The stages, in order."""
    gate: Gate = Gate()
    prometheus: Prometheus | None = None
    replay: Replay | None = None
    on_inconclusive: OnInconclusive = OnInconclusive.HOLD
    """What to do when a stage reaches its deadline, or its last analysis, with no verdict. Under
    each, the candidate leaves the traffic unless it is a first release. Hold does not latch it, and
    waits for a promote, a retry or a rollback."""
    holdback_percent: float = Field(1, ge=0, le=25)
    """The share of a promoted pod's time that runs at K=0, to see whether speculation has begun
    to do harm. It is 25 times this, up to 25, while harm is suspected. 0 turns the watch off."""
    paused: bool = False
    """Stay in the current stage. Evidence of harm still disables the candidate."""
