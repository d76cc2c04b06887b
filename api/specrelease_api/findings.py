"""What the stages of a canary and the holdback have measured, as status shows it."""

from datetime import datetime
from enum import StrEnum
from typing import Self

from specrelease_api.wire import Value


class Verdict(StrEnum):
    PASS = "Pass"
    FAIL = "Fail"
    INSUFFICIENT = "Insufficient"
    UNAVAILABLE = "Unavailable"


class Interval(Value):
    """A change against the baseline, in percent, with a one-sided bound each way."""

    estimate: float
    """The measured change."""
    lower: float
    """The lower bound."""
    upper: float
    """The upper bound."""

    def __str__(self) -> str:
        return f"{self.estimate:+.1f}% ({self.lower:+.1f}% to {self.upper:+.1f}%)"


class Load(Value):
    """Requests decoding in one pod, without the quietest and the busiest tenth of the pairs."""

    low: float
    """The least."""
    high: float
    """The most."""


class GainAtLoad(Value):
    """The change in goodput at one size of batch, with a 95% interval."""

    batch: int
    """The requests decoding in one pod."""
    gain: Interval
    """The change."""


class Look(Value):
    """One analysis: the gate's judgement of the first `pairs` pairs of blocks."""

    pairs: int
    """The pairs that were judged."""
    verdict: Verdict
    """Only Pass promotes, and only evidence of harm is Fail. Unavailable means that something could
    not be measured."""
    message: str
    """The verdict's reason."""
    gain: Interval | None = None
    """The change in goodput: tokens for each second that a request spends decoding."""
    tail: Interval | None = None
    """The change in the tail of time per token."""
    ttft: Interval | None = None
    """The change in the median time to first token."""
    concurrency: float | None = None
    """The mean number of requests decoding in one pod."""
    load: Load | None = None
    """The range of load that the verdict holds for."""
    day: Interval | None = None
    """The gain under the load of the last 24 hours, if a serving pod has been up that long."""
    awaited: float | None = None
    """Set if that load was heavier than what was measured: the concurrency that pairs wait for."""
    curve: tuple[GainAtLoad, ...] | None = None
    """The gain against load, on engines that switch in place."""


class Peak(Value):
    """What is known of peak load. A Pass from either source is enough."""

    concurrency: float | None = None
    """`gate.peakConcurrency`, or else the last day's peak, or else the batch cap."""
    pairs: int = 0
    """The live pairs that ran near it."""
    live: Look | None = None
    """The latest analysis of those."""
    replay: Look | None = None
    """Certification's replay at the batch cap."""


class Comparison(Value):
    """The candidate against the serving revision, at equal load."""

    verdict: Verdict
    """Only Pass promotes. It is Unavailable if the serving revision cannot be measured."""
    message: str
    """The verdict's reason."""
    samples: int = 0
    """The samples of the side that has fewer."""
    goodput: Interval | None = None
    """The change in end-to-end speed: tokens for each second that a request spends in a pod,
    waiting or decoding."""
    ttft: Interval | None = None
    """The change in the geometric mean of time to first token."""


class Outcomes(Value):
    """How requests ended."""

    served: int = 0
    """Answered in full."""
    refused: int = 0
    """Turned away."""
    failed: int = 0
    """Ended by a fault of the server."""
    abandoned: int = 0
    """Left by their client."""

    @classmethod
    def of(cls, requests: int, errors: int, refused: int, abandoned: int) -> Self:
        served = max(requests - errors - refused - abandoned, 0)
        return cls(served=served, refused=refused, failed=errors, abandoned=abandoned)

    @property
    def admitted(self) -> int:
        return self.served + self.failed + self.abandoned

    @property
    def ended(self) -> int:
        return self.admitted + self.refused

    def __sub__(self, earlier: Self) -> Self:
        return self.replace(**{name: max(now - getattr(earlier, name), 0) for name, now in self})


class Sides(Value):
    """How clients' requests ended on each revision."""

    candidate: Outcomes = Outcomes()
    """On the revision under test."""
    serving: Outcomes = Outcomes()
    """On the others."""
    partial: bool | None = None
    """Set if some pods are too old to count refusals and hang-ups, which are then not compared."""


class StageReport(Value):
    """What one stage has measured."""

    name: str
    """The stage's name."""
    intended_weight: float
    """The percent of requests that its pods are counted from."""
    started_at: datetime
    """When the stage was entered."""
    deadline: datetime | None = None
    """When `onInconclusive` applies. Unset while the canary is held; it starts again after."""
    verdict: Verdict = Verdict.INSUFFICIENT
    """The stage's verdict so far."""
    message: str = ""
    """What passed, failed or is still missing."""
    exposure: float = 0
    """The percent of the service's output tokens made with the candidate speculating."""
    weight: float = 0
    """The percent of the service's requests that the candidate answered."""
    replayed: str | None = None
    """The workload that it was judged on, where that was not live traffic."""
    pairs: int = 0
    """The pairs of blocks gathered."""
    look: Look | None = None
    """The latest analysis."""
    peak: Peak | None = None
    """Set in the last stage of a bundle that speculates."""
    comparison: Comparison | None = None
    """Set unless no other revision serves."""
    outcomes: Sides | None = None
    """How clients' requests have ended in this stage."""
    remaining_seconds: int | None = None
    """The time to the first analysis that should decide, if the estimate and the pace hold. Unset
    while the service is idle or a load is awaited."""

    @property
    def is_proven(self) -> bool:
        return self.look is not None and self.look.verdict is Verdict.PASS


class StageOutcome(StrEnum):
    PASSED = "Passed"
    FAILED = "Failed"
    INCONCLUSIVE = "Inconclusive"
    PROMOTED_BY_HAND = "PromotedByHand"
    DISABLED = "Disabled"
    SUPERSEDED = "Superseded"


class KeptReport(Value):
    """A stage that is over. It never changes."""

    attempt: int
    """The attempt that it was part of."""
    revision: str
    """The revision under test."""
    release_id: str | None = None
    """That revision's release ID."""
    ended_at: datetime
    """When the stage ended."""
    outcome: StageOutcome
    """How. Disabled is by a rollback or a trigger, and Superseded by an edit or a retry."""
    stage: StageReport
    """What it had measured."""


class HoldbackReport(Value):
    """The watch on a promoted revision, since it last showed harm."""

    pairs: int = 0
    """The pairs of blocks judged."""
    last_pair_time: datetime | None = None
    """When the watch last began afresh. Pairs that ended by then do not count."""
    recent_gain: float | None = None
    """A moving average of the pairs' change in goodput, in percent. It decides nothing."""
    evidence_of_harm: float = 0
    """Speculation is disabled when this reaches 1."""


class Saved(Value):
    """What speculation has saved since promotions, by the holdback. A second is one of decoding on
    one of a pod's accelerators, or in a pod that has none. It shows once ten pairs of like weight
    are in, leaves out time with no holdback, and starts afresh if status is lost. It is room on the
    accelerators that you have, and money only if you run fewer."""

    seconds: float
    """How many more the same tokens would have taken at K=0, in the same batches."""
    lower: float
    """The lower end of a 95% interval."""
    upper: float
    """The upper end."""
    spent: float
    """The seconds that they did take."""
    pairs: int
    """The pairs that it rests on."""

    def __str__(self) -> str:
        units = (3600, "h"), (60, "min")
        size, unit = next((it for it in units if self.spent >= it[0]), (1, "s"))
        saved, lower, upper = (it / size for it in (self.seconds, self.lower, self.upper))
        return f"{saved:,.1f} {unit} ({lower:,.1f} to {upper:,.1f})"
