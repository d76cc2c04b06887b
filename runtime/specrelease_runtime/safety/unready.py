"""What keeps our engine's requests at K=0, as faults of readiness for the governor to count."""

from collections.abc import Iterator, Mapping

from specrelease_pod.fault import Fault, FaultKind
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.scheduler import Scheduler

UNCERTIFIED = Fault(
    FaultKind.SAMPLER_NOT_CERTIFIED,
    "a request used a sampler feature that the bundle does not certify",
)


def unready_in(round_: Round) -> Iterator[Fault]:
    if round_.unready:
        message = "the proposer had not yet read all of a request's tokens"
        yield Fault(FaultKind.DRAFT_CACHE_BEHIND, message, round_.unready)
    if round_.unsupported:
        yield Fault(FaultKind.SHAPE_NOT_PROFILED, "no profile covers a round's batch and context")


class Unready:
    """Tells of a lasting state only when it begins."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._obstacles: Mapping[FaultKind, str | None] = {}
        self._unread: set[int] = set()

    def look(self, obstacles: Mapping[FaultKind, str | None], *, enabled: bool) -> list[Fault]:
        before, self._obstacles = self._obstacles, obstacles
        faults = [
            Fault(kind, why) for kind, why in obstacles.items() if why and not before.get(kind)
        ]
        ledgers = self._scheduler
        unread = {it.request.id for it in ledgers if it.request.may_speculate > it.may_speculate}
        newly_unread, self._unread = len(unread - self._unread), unread
        if enabled and newly_unread:
            message = "a request started at K=0, so the proposer never read its prompt"
            faults.append(Fault(FaultKind.DRAFT_CACHE_BEHIND, message, newly_unread))
        return faults
