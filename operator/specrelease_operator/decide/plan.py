"""The plan that each step of a decision adds to, and the questions that the steps share."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.receipts import Receipt
from specrelease_api.release import ReleaseSpec
from specrelease_api.revisions import is_withdrawn, latch_on, line_of
from specrelease_api.status import Command, Latch, Progress, ReleaseStatus, Revision
from specrelease_operator.world import Pod, Record, Split, World


@dataclass(frozen=True)
class Notice:
    """A Kubernetes Event."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Obstacle:
    reason: str
    message: str
    stalls: bool
    """Whether a person is needed, as opposed to patience."""


@dataclass
class Plan:
    world: World
    now: datetime
    before: ReleaseStatus
    """The stored status, or what could be recalled in its place."""

    # What is remembered, in status.
    status: ReleaseStatus
    attempt: int
    failure_epoch: int
    progress: Progress
    revisions: dict[str, Revision]
    latches: dict[str, Latch]
    untold_latches: list[Latch]
    commands: list[Command]

    # What is to be stored.
    seals: dict[str, Bundle]
    receipts: list[tuple[str, Receipt]]
    records: dict[str, Record] = field(default_factory=dict)
    disable_events: list[DisableEventSpec] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)

    # What is to be true of the cluster.
    wants_seal_job: bool = False
    replicas: dict[str, int] = field(default_factory=dict)
    drafter_replicas: dict[str, int] = field(default_factory=dict)
    speculating: dict[str, int] = field(default_factory=dict)
    """Those of a stock engine's replicas that always speculate."""
    selected: str | None = None
    split: Split | None = None
    queries: dict[str, int] = field(default_factory=dict)
    """What to keep asking Prometheus, each with the seconds between readings."""
    directives: dict[str, Directive] = field(default_factory=dict)
    only_scaled: set[str] = field(default_factory=set)
    """Revisions whose Deployments stay as they are, but for their size."""
    discarded: str | None = None
    """A revision whose seal and pods must go, so that it can be sealed again."""
    evictions: list[str] = field(default_factory=list)
    annotation_patch: dict[str, str | None] = field(default_factory=dict)

    # What one step tells a later one.
    certifying_pods: set[str] = field(default_factory=set)
    carrying: set[str] = field(default_factory=set)
    """Revisions whose speculating pods cannot be spared yet, whatever their ceiling."""
    overdue: list[Pod] = field(default_factory=list)
    """Pods that only their replacement can bring in line."""
    obstacles: list[Obstacle] = field(default_factory=list)
    standby: dict[str, int] = field(default_factory=dict)
    pods_changing: bool = False
    settled: bool = False
    """Whether only an event, and not the passing of time, can change this plan."""

    @classmethod
    def begin(cls, world: World, status: ReleaseStatus, now: datetime) -> Self:
        return cls(
            world=world,
            now=now,
            before=status,
            status=status,
            attempt=status.attempt or 0,
            failure_epoch=status.failure_epoch or 0,
            progress=status.progress or Progress(revision="", rules=""),
            revisions={revision.name: revision for revision in status.revisions},
            latches={latch.key: latch for latch in status.latches},
            untold_latches=list(status.untold_latches),
            commands=list(status.commands),
            seals=dict(world.seals),
            receipts=list(world.receipts),
        )

    @property
    def spec(self) -> ReleaseSpec:
        return self.world.spec

    @property
    def current(self) -> Revision:
        """The revision in `spec`."""
        return self.revisions[self.world.revision]

    @property
    def line(self) -> list[Revision]:
        return line_of(self.revisions.values(), self.latches.values())

    @property
    def stable(self) -> Revision | None:
        return next(iter(self.line), None)

    @property
    def sealed_revisions(self) -> list[Revision]:
        return [r for r in self.revisions.values() if self.is_sealed(r)]

    @property
    def on_trial(self) -> bool:
        """Whether the revision in `spec` is on its way to promotion."""
        current = self.current
        if current.promoted_by or current.faults or self.progress.inconclusive:
            return False
        return self.is_sealed(current) and not self.latch_of(current)

    @property
    def trial(self) -> str | None:
        """The name under which pods count the current stage's traffic."""
        stages = self.progress.stages
        if not (stages and self.on_trial):
            return None
        return f"{self.progress.origin or ''}{self.attempt}-{stages[-1].name}"

    def latch_of(self, revision: Revision) -> Latch | None:
        return latch_on(revision, self.latches.values())

    def is_sealed(self, revision: Revision) -> bool:
        return revision.release_id is not None and revision.name in self.seals

    def is_stable(self, revision: Revision) -> bool:
        return (stable := self.stable) is not None and stable.name == revision.name

    def is_withdrawn(self, revision: Revision) -> bool:
        return is_withdrawn(revision, self.latches.values())

    def reaches(self, revision: str) -> bool:
        """Whether requests will. A route counts only once it has taken our weights."""
        routed = self.world.split.revision if self.split and self.world.split else None
        return self.selected in (None, revision) or revision == routed

    def amend(self, revision: Revision, **changes: Any) -> None:
        self.revisions[revision.name] = self.revisions[revision.name].replace(**changes)

    def hand_over(self, revision: Revision) -> None:
        """Make it the stable revision. Those that it goes back past are no way back from it."""
        place = self.revisions[revision.name].succession
        latest = max(other.succession or 0 for other in self.revisions.values())
        for other in list(self.revisions.values()):
            if place and (other.succession or 0) > place:
                self.amend(other, succession=None)
        self.amend(revision, succession=latest + 1, took_over_at=self.now)

    def seconds_since(self, time: datetime) -> float:
        return (self.now - time).total_seconds()
