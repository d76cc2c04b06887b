"""The plan that each step of a decision adds to, and the questions that the steps share."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from specrelease_api.bundle import Bundle
from specrelease_api.control import Directive
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Rung
from specrelease_api.receipts import Receipt
from specrelease_api.release import ReleaseSpec
from specrelease_api.status import Command, Latch, Progress, ReleaseStatus, Revision
from specrelease_operator.world import Split, World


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
    evictions: list[str] = field(default_factory=list)
    annotation_patch: dict[str, str | None] = field(default_factory=dict)

    # What one step tells a later one.
    certifying_pods: set[str] = field(default_factory=set)
    carrying: set[str] = field(default_factory=set)
    """Revisions whose speculating pods cannot be spared yet, whatever their ceiling."""
    obstacles: list[Obstacle] = field(default_factory=list)
    standby: dict[str, int] = field(default_factory=dict)
    pods_changing: bool = False
    settled: bool = False
    """Whether only an event, and not the passing of time, can change this plan."""

    @classmethod
    def begin(cls, world: World, now: datetime) -> Self:
        status = world.status
        return cls(
            world=world,
            now=now,
            status=status,
            attempt=status.attempt or 0,
            failure_epoch=status.failure_epoch or 0,
            progress=status.progress or Progress(revision="", rules=""),
            revisions={revision.name: revision for revision in status.revisions},
            latches={latch.release_id: latch for latch in status.latches},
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
        """The revisions that took over the Service and may still serve, latest first."""
        standing = [r for r in self.sealed_revisions if r.succession and not self.is_withdrawn(r)]
        return sorted(standing, key=lambda revision: -(revision.succession or 0))

    @property
    def stable(self) -> Revision | None:
        return next(iter(self.line), None)

    @property
    def sealed_revisions(self) -> list[Revision]:
        return [r for r in self.revisions.values() if r.release_id and r.name in self.seals]

    @property
    def on_trial(self) -> bool:
        """Whether the revision in `spec` is on its way to promotion."""
        current = self.current
        held = current.faults or self.latch_of(current)
        return current in self.sealed_revisions and not current.promoted_by and not held

    @property
    def trial(self) -> str | None:
        """The name under which pods count the current stage's traffic."""
        stages = self.progress.stages
        return f"{self.attempt}-{stages[-1].name}" if self.on_trial and stages else None

    def latch_of(self, revision: Revision) -> Latch | None:
        return self.latches.get(revision.release_id or "")

    def is_stable(self, revision: Revision) -> bool:
        return self.stable is not None and self.stable.name == revision.name

    def is_withdrawn(self, revision: Revision) -> bool:
        latch = self.latch_of(revision)
        return latch is not None and latch.rung is Rung.PRIOR_RELEASE

    def amend(self, revision: Revision, **changes: Any) -> None:
        self.revisions[revision.name] = self.revisions[revision.name].replace(**changes)

    def hand_over(self, revision: Revision) -> None:
        """Make it the stable revision."""
        latest = max(other.succession or 0 for other in self.revisions.values())
        self.amend(revision, succession=latest + 1, took_over_at=self.now)

    def seconds_since(self, time: datetime) -> float:
        return (self.now - time).total_seconds()
