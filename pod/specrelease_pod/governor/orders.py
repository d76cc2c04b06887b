"""What the directives so far ask of a pod, after its own disables and the clock. Pure logic."""

from dataclasses import dataclass, replace

from specrelease_api.control import Directive, Grant
from specrelease_api.ladder import Rung, highest, lowest
from specrelease_api.receipts import Profile
from specrelease_api.triggers import Triggers


@dataclass(frozen=True, slots=True)
class Orders:
    boot_id: str
    disable_count: int
    rung: Rung = Rung.UNLOADED
    stamp: int = 0
    grant: Grant = Grant()  # noqa: RUF009
    expires_at: float | None = None
    certify: str | None = None
    profile: Profile | None = None
    triggers: Triggers = Triggers()  # noqa: RUF009
    harmless: int = 0
    """How many of the latest disables lowered nothing. A directive need not have seen them."""

    def directed(self, directive: Directive, received_at: float) -> "Orders":
        rung = highest(directive.rung, Rung.UNLOADED)
        if not self._is_seen_by(directive):
            return replace(self._lowered(rung), stamp=directive.stamp)
        expires_in = directive.grant.expires_in
        return replace(
            self,
            rung=rung,
            stamp=directive.stamp,
            grant=directive.grant,
            expires_at=None if expires_in is None else received_at + expires_in,
            certify=directive.certify,
            profile=directive.profile,
            triggers=directive.triggers,
        )

    def disabled(self) -> "Orders":
        """A directive already on its way has not seen this disable, so it cannot undo it."""
        lowered = self._lowered(Rung.TARGET_ONLY)
        return replace(lowered, disable_count=self.disable_count + 1, harmless=0)

    def noted(self) -> "Orders":
        """Clients can cause a readiness event, so it must not void a directive on its way."""
        harmless = self.harmless + 1
        return replace(self, disable_count=self.disable_count + 1, harmless=harmless)

    def goal(self, now: float) -> Rung:
        expired = self.expires_at is not None and now >= self.expires_at
        return lowest(self.rung, Rung.TARGET_ONLY) if expired else self.rung

    def _is_seen_by(self, directive: Directive) -> bool:
        seen = directive.seen
        if seen is None or seen.boot_id != self.boot_id:
            return False
        return 0 <= self.disable_count - seen.disable_count <= self.harmless

    def _lowered(self, rung: Rung) -> "Orders":
        return replace(self, rung=lowest(self.rung, rung))
