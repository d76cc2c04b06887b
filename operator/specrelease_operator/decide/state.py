"""Where a release stands, and the questions that all parts of a decision ask of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from specrelease_api.bundle import Bundle
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.holds import Hold, HoldType
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.ledger import Descent, ReleaseLedger
from specrelease_api.receipts import Receipt
from specrelease_api.release import ReleaseSpec
from specrelease_api.revisions import is_withdrawn, latch_on, line_of
from specrelease_api.status import AttemptProgress, Command, Latch, ReleaseStatus, Revision
from specrelease_operator.world import Pod, World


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


@dataclass(frozen=True)
class State:
    world: World
    now: datetime
    before: ReleaseStatus
    """The stored status, or what could be recalled in its place."""

    # What is remembered.
    attempt: int
    failure_epoch: int
    progress: AttemptProgress
    revisions: Mapping[str, Revision]
    latches: Mapping[str, Latch]
    commands: tuple[Command, ...]
    ledger: ReleaseLedger
    seals: Mapping[str, Bundle]
    receipts: tuple[tuple[str, Receipt], ...]

    # What this judgement has found.
    awaits_seal_job: bool = False
    disable_events: tuple[DisableEventSpec, ...] = ()
    notices: tuple[Notice, ...] = ()

    @property
    def spec(self) -> ReleaseSpec:
        return self.world.spec

    @property
    def current(self) -> Revision:
        """The revision in `spec`."""
        return self.revisions[self.world.revision]

    @property
    def bundle(self) -> Bundle:
        """The one in `spec`: its seal, or as it is written until there is one."""
        return self.seals.get(self.world.revision, self.spec.bundle)

    @cached_property
    def line(self) -> list[Revision]:
        return line_of(self.revisions.values(), self.latches.values())

    @property
    def stable(self) -> Revision | None:
        return next(iter(self.line), None)

    @property
    def sealed_revisions(self) -> list[Revision]:
        return [r for r in self.revisions.values() if self.is_sealed(r)]

    @cached_property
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
        return f"{self.ledger.origin or ''}{self.attempt}-{stages[-1].name}"

    @cached_property
    def holds(self) -> tuple[Hold, ...]:
        """All that are in force, with the fields of `spec` that do the same."""
        holds = [it for it in self.world.holds if it.is_in_force(self.now)]
        if (rung := self.spec.max_state) is not Rung.ENABLED:
            holds.append(Hold(name="spec.maxState", type=HoldType.STOP, max_state=rung))
        if self.spec.canary.paused:
            holds.append(Hold(name="spec.canary.paused", type=HoldType.PAUSE))
        return tuple(holds)

    def hold(self, *types: HoldType) -> Hold | None:
        return next((it for it in self.holds if it.type in types), None)

    @property
    def stop(self) -> Hold | None:
        """The lowest."""
        stops = (it for it in self.holds if it.type is HoldType.STOP)
        return max(stops, key=lambda it: LADDER.index(it.rung), default=None)

    @property
    def may_start_pods(self) -> bool:
        """Whether the revision in `spec` may have its first. A freeze must leave some to serve."""
        running = set(filter(self.world.replicas_of, self.world.deployments))
        has_another = bool(running) or self.stable not in (None, self.current)
        return self.current.name in running or not (has_another and self.hold(HoldType.FREEZE))

    @property
    def turn_takers(self) -> list[Pod]:
        """A canary's pods that always speculate, and so are unready between their turns."""
        proven = {name for name, it in self.revisions.items() if it.promoted_by}
        return [it for it in self.world.pods if it.speculative and it.revision not in proven]

    def latch_of(self, revision: Revision) -> Latch | None:
        return latch_on(revision, self.latches.values())

    def descent_of(self, revision: Revision) -> Descent | None:
        return self.ledger.of(revision.name).descent

    def is_sealed(self, revision: Revision) -> bool:
        return revision.release_id is not None and revision.name in self.seals

    def is_stable(self, revision: Revision) -> bool:
        return (stable := self.stable) is not None and stable.name == revision.name

    def is_withdrawn(self, revision: Revision) -> bool:
        return is_withdrawn(revision, self.latches.values())

    def seconds_since(self, time: datetime) -> float:
        return (self.now - time).total_seconds()

    def has_waited_too_long(self, pod: Pod) -> bool:
        """For it to be ready. Loading is progress, for as long as its start-up probe allows."""
        patience = self.spec.rollout.progress_deadline_seconds
        patience += 0 if pod.problem else round(pod.loading_seconds)
        return self.seconds_since(pod.unready_since or self.now) > patience

    def with_progress(self, **changes: Any) -> Self:
        return replace(self, progress=self.progress.replace(**changes))

    def with_ledger(self, **changes: Any) -> Self:
        return replace(self, ledger=self.ledger.replace(**changes))

    def with_revision(self, revision: Revision, **changes: Any) -> Self:
        changed = self.revisions[revision.name].replace(**changes)
        return replace(self, revisions={**self.revisions, revision.name: changed})

    def with_ledger_of(self, revision: Revision, **changes: Any) -> Self:
        changed = self.ledger.of(revision.name).replace(**changes)
        return self.with_ledger(revisions=self.ledger.revisions | {revision.name: changed})

    def with_notice(self, reason: str, message: str, *, warning: bool = False) -> Self:
        return replace(self, notices=(*self.notices, Notice(reason, message, warning)))
