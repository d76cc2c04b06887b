"""The operator's own bookkeeping. It is stored with status, and is no part of the public API.

The decision remembers only here, so a new operator carries on from it: descents under way, the rung
that each pod may be at, the stage's tallies and allowances, and the holdback's test. The CRD leaves
it opaque, and `migration.py` opens a status that has none.
"""

from datetime import datetime

from pydantic import Field

from specrelease_api.blocks import Counts
from specrelease_api.findings import Outcomes, Sides
from specrelease_api.ladder import Cause, Rung, Trigger
from specrelease_api.log_entry import LogEntrySpec, Serving
from specrelease_api.wire import Value


class Descent(Value):
    """A revision's way down the ladder."""

    goal: Rung
    """Where it ends."""
    reached: Rung
    """The last rung that has its DisableEvent."""
    failure_epoch: int
    """Shared by its DisableEvents."""
    stepped_at: datetime
    """When it was ordered, or last went down a rung."""
    left_traffic_at: datetime | None = None
    """When its last pod stopped being offered new requests."""

    @property
    def finished(self) -> bool:
        return self.reached is self.goal


class PodRung(Value):
    """What a pod must be assumed to be doing while it cannot be asked."""

    pod: str
    rung: Rung
    """The highest that it has reported or may yet obey."""
    directed: Rung | None = None
    """What it was last directed to."""
    stamp: int | None = None
    """Of that directive. Until the pod echoes it, an earlier one may still raise the pod."""
    suspended_at: Rung | None = None
    """Where it holds itself, for now."""


class Recorded(Value):
    """A DisableEvent that one pod raised lately, remembered to bound their number."""

    pod: str
    number: int = Field(alias="failureEpoch")
    """The pod's own, for that disable."""
    trigger: Trigger
    reason_code: str
    time: datetime
    """When it was written."""


class CountedPairs(Value):
    """How far one pod's pairs have been judged."""

    pod: str
    through: float
    """The end of the last, in seconds since the Unix epoch by the pod's clock."""


class Trips(Value):
    """The times that one pod has suspended speculation in the current stage."""

    count: int
    number: int = Field(alias="failureEpoch")
    """The pod's own number for the last."""
    reason_code: str
    """The cause of the last."""


class Tally(Counts):
    """A pod's meter in the current stage, as the operator has stored it."""

    pod: str | None = None
    """Unset for the sum over pods that have gone or restarted."""
    boot_id: str | None = None
    """The start of the pod's container that counted."""
    candidate: bool
    """Whether it is of the revision under test."""
    allowance: int = 0
    """The speculated tokens granted."""
    partial: bool | None = None
    """Set if the pod is too old to count `refused` and `abandoned`."""
    trips: Trips | None = None

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes.of(self.requests, self.errors, self.refused, self.abandoned)


class UntoldCause(Value):
    """That of a latch, until a DisableEvent carries it."""

    revision: str
    release_id: str
    cause: Cause
    time: datetime
    """When the latch was set."""


class RevisionLedger(Value):
    descent: Descent | None = None
    recorded: tuple[Recorded, ...] = ()
    wealth: tuple[float, ...] = ()
    """The state of the holdback's test."""
    usual_load: float | None = None
    """The mean concurrency of its recent pairs."""
    counted: tuple[CountedPairs, ...] = ()
    """By pod, so that each of the holdback's pairs counts once however late it comes."""


class SavedSums(Value):
    """Over the holdback's pairs, each with the seconds that it stands for and its log ratio."""

    pairs: int = 0
    seconds: float = 0
    weighted: float = 0
    squares: tuple[float, ...] = (0, 0, 0)
    """The seconds squared, times the log ratio to the powers 0, 1 and 2."""


class Logged(Value):
    """What the release's log has been told."""

    count: int = 0
    parts: dict[str, str] = Field(default_factory=dict)
    """A digest of each part of `spec`."""
    cause: str | None = None
    serving: tuple[Serving, ...] = ()


RaisedPods = dict[str, tuple[PodRung, ...]]
"""By revision, the pods that may be above UNLOADED."""


class ReleaseLedger(Value):
    # Of the current attempt.
    origin: str | None = None
    """The start of the release's UID, which keeps apart the counts of pods that outlast it."""
    reseals: bool = False
    """Whether a retry has discarded a seal that no pod could start."""
    takes_new_key: bool = False
    """Whether a retry has allowed pods with another control key to be replaced."""

    # Of the current stage.
    tallies: tuple[Tally, ...] = ()
    last_rise: Sides | None = None
    """Its outcomes as of the last rise in refusals or hang-ups, to tell when a burst is over."""

    revisions: dict[str, RevisionLedger] = Field(default_factory=dict)
    raised_pods: RaisedPods = Field(default_factory=dict)
    untold: tuple[UntoldCause, ...] = ()
    saved: SavedSums | None = None
    logged: Logged | None = None
    unwritten: tuple[LogEntrySpec, ...] = ()

    @property
    def descents(self) -> dict[str, Descent]:
        """By revision. One that has finished stays for as long as the revision is held down."""
        return {name: it.descent for name, it in self.revisions.items() if it.descent}

    @property
    def is_descending(self) -> bool:
        return not all(descent.finished for descent in self.descents.values())

    def of(self, revision: str) -> RevisionLedger:
        return self.revisions.get(revision) or RevisionLedger()

    def last_known(self, revision: str, pod: str) -> PodRung | None:
        return next((it for it in self.raised_pods.get(revision, ()) if it.pod == pod), None)
