"""What the directives so far ask of a pod, after its own disables and the clock. Pure logic."""

from dataclasses import dataclass, replace

from specrelease_api.control import Directive, Grant, Seen
from specrelease_api.ladder import Rung, highest, lowest
from specrelease_api.receipts import Profile


@dataclass(frozen=True, slots=True)
class Orders:
    boot_id: str
    failure_epoch: int
    rung: Rung = Rung.UNLOADED
    grant: Grant = Grant()  # noqa: RUF009
    expires_at: float | None = None
    certify: str | None = None
    profile: Profile | None = None

    def directed(self, directive: Directive, received_at: float) -> "Orders":
        rung = highest(directive.rung, Rung.UNLOADED)
        if directive.seen != Seen(boot_id=self.boot_id, failure_epoch=self.failure_epoch):
            return self._lowered(rung)
        expires_in = directive.grant.expires_in
        return replace(
            self,
            rung=rung,
            grant=directive.grant,
            expires_at=None if expires_in is None else received_at + expires_in,
            certify=directive.certify,
            profile=directive.profile,
        )

    def disabled(self) -> "Orders":
        """A directive already on its way has not seen the new epoch, so it cannot undo this."""
        return replace(self._lowered(Rung.TARGET_ONLY), failure_epoch=self.failure_epoch + 1)

    def goal(self, now: float) -> Rung:
        expired = self.expires_at is not None and now >= self.expires_at
        return lowest(self.rung, Rung.TARGET_ONLY) if expired else self.rung

    def _lowered(self, rung: Rung) -> "Orders":
        return replace(self, rung=lowest(self.rung, rung))
