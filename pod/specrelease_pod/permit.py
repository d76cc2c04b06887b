"""What the governor lets an engine do, and the engine's own count of it.

It needs only the standard library, so that it can run inside any engine's process.

With no permit, an expired one, or one whose budget the round could pass, a round runs at K=0. A
permit never outlasts its grant. It also says how many speculated tokens the governor had counted,
so tokens whose records are still on their way come out of the budget too.
"""

from dataclasses import dataclass
from enum import StrEnum


class PermitMode(StrEnum):
    OFF = "off"
    """K=0, and the proposer does no work at all."""
    SHADOW = "shadow"
    """K=0, with one proposal for each request scored against the target's token."""
    ON = "on"


@dataclass(frozen=True, slots=True)
class Permit:
    id: int = 0
    """Counts up. Each round's record names the permit that it ran under."""
    mode: PermitMode = PermitMode.OFF
    depths: tuple[int, ...] = (0,)
    """The most drafts for each request, in a batch of 1, 2 and so on. The last holds from there."""
    budget: int | None = 0
    """The most tokens that rounds in mode ON may output beyond `counted`. None is no bound."""
    counted: int = 0
    """Such tokens in all the records that the governor had read. Those whose records were still on
    their way come out of the budget too, so a governor that lags cannot grant them twice."""
    expires_at: float = 0.0
    """On the monotonic clock, which a pod's processes share."""


def depth_at(depths: tuple[int, ...], batch: int) -> int:
    return depths[min(batch, len(depths)) - 1]


def most_tokens(depths: tuple[int, ...], batch: int) -> int:
    """What a round outputs if every draft is accepted."""
    return batch * (depth_at(depths, batch) + 1)


class PermitHolder:
    """The engine's side, for one governor. It never waits for it."""

    def __init__(self) -> None:
        self.permit = Permit()
        self._spent = 0

    def accept(self, permit: Permit) -> None:
        if permit.id > self.permit.id:
            # An engine that has restarted has counted less than its governor.
            self.permit, self._spent = permit, max(self._spent, permit.counted)

    def mode_for(self, now: float, batch: int) -> PermitMode:
        """For a round that begins now. With no permit, a spent one or an expired one it is OFF."""
        permit = self.permit
        if now >= permit.expires_at:
            return PermitMode.OFF
        if permit.mode is PermitMode.ON and permit.budget is not None:
            left = permit.budget - (self._spent - permit.counted)
            if most_tokens(permit.depths, batch) > left:
                return PermitMode.OFF
        return permit.mode

    def spend(self, tokens: int) -> None:
        """All that a round in mode ON has output."""
        self._spent += tokens
