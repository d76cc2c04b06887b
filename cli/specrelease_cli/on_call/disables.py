"""Gathers the steps that DisableEvents record into the disables that people speak of."""

from datetime import datetime

from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import LADDER, Rung, Scope
from specrelease_api.status import Latch, ReleaseStatus


class Disable(DisableEventSpec):
    """From its first step's rung and time to its last step's."""

    ended_at: datetime

    @property
    def reach(self) -> str:
        pod = f"pod {self.pod}"
        return {Scope.POD: pod, Scope.REQUEST: f"a request in {pod}"}.get(
            self.scope, f"revision {self.revision}"
        )

    @property
    def reason(self) -> str:
        return f"{self.reason_code} (a drill)" if self.drill else self.reason_code

    @property
    def path(self) -> str:
        if self.state_before is self.state_after:
            return f"at {self.state_after}"
        return f"from {self.state_before} to {self.state_after}"

    def is_of(self, latch: Latch) -> bool:
        ours = self.scope, self.release_id, self.reason_code
        same = ours == (Scope.RELEASE, latch.release_id or "", latch.cause.reason_code)
        return same and self.ended_at >= latch.time


def disables_of(events: list[DisableEventSpec], status: ReleaseStatus) -> list[Disable]:
    """Oldest first. A latch stands in for events that are yet to come, or have expired."""
    disables: list[Disable] = []
    descents: dict[tuple[str, int], int] = {}
    for event in sorted(events, key=lambda it: (it.time, LADDER.index(it.state_after))):
        at = descents.get((event.release_id, event.failure_epoch))
        known = None if at is None else disables[at]
        # A release that was deleted and made again counts its epochs anew.
        if at is not None and known and event.continues(known) and _follows(event, known):
            disables[at] = known.replace(state_after=event.state_after, ended_at=event.time)
            continue
        if event.scope is Scope.RELEASE:
            descents[event.release_id, event.failure_epoch] = len(disables)
        disables.append(Disable(**dict(event), ended_at=event.time))
    untold = [it for it in status.latches if not any(d.is_of(it) for d in disables)]
    disables += [_from_latch(status, latch) for latch in untold]
    return sorted(disables, key=lambda disable: disable.time)


def _follows(event: DisableEventSpec, known: Disable) -> bool:
    return not known.state_after.is_below(event.state_before)


def _from_latch(status: ReleaseStatus, latch: Latch) -> Disable:
    revision, descent = status.revision(latch.revision), status.ledger.of(latch.revision).descent
    rung = (revision.state if revision else None) or Rung.UNLOADED
    attempts = [it.attempt for it in status.reports if it.revision == latch.revision]
    return Disable(
        **dict(latch.cause),
        release_id=latch.release_id or "",
        revision=latch.revision,
        attempt=max(attempts, default=status.attempt or 0),
        scope=Scope.RELEASE,
        failure_epoch=descent.failure_epoch if descent else 0,
        state_before=rung,
        state_after=rung,
        time=latch.time,
        ended_at=latch.time,
    )
