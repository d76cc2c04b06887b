"""A governor, and an engine in which every draft is right, on a clock that the test moves."""

import random
from collections import deque

from specrelease_api.control import Directive, Grant, Mode, Seen
from specrelease_api.ladder import Rung
from specrelease_pod.governor.governor import Governor
from specrelease_pod.governor.holds import StoredDisables
from specrelease_pod.permit import PermitHolder, PermitMode, depth_at
from specrelease_pod.records import Arrival, RequestTokens, RoundRecord

DEPTHS = (4, 4, 2)
ROUND_SECONDS = 0.02
ON = Grant(mode=Mode.ON)


class GovernedPod:
    """Records reach the governor `lag` rounds late, as they may from another process."""

    def __init__(self, grant=ON, lag=0, stored=None, **fields):
        self.now, self.lag, self.speculated = 0.0, lag, 0
        chance = random.Random(0)
        stored = stored or StoredDisables()
        self.governor = Governor("boot", stored, self, lambda: chance.random() < 0.5)
        self.holder, self.on_the_way, self.arrived = PermitHolder(), deque(), 0
        self.direct(grant=grant, **fields)

    def monotonic(self):
        return self.now

    def time(self):
        return 1e9 + self.now

    def direct(self, rung=Rung.ENABLED, grant=ON, **fields):
        seen = Seen(boot_id="boot", disable_count=self.governor.orders.disable_count)
        fields = {"release_id": "id", "rung": rung, "grant": grant, "seen": seen} | fields
        self.governor.direct(Directive(**fields), self.now)
        self.governor.confirm(self.governor.goal)

    def round(self, batch=1, *, stalled=False):
        """A governor that has stalled neither gives permits nor reads records."""
        while self.arrived < batch:
            self.on_the_way.append(Arrival(self.arrived, self.now))
            self.arrived += 1
        while not stalled and len(self.on_the_way) > self.lag:
            self.governor.record(self.on_the_way.popleft())
        if not stalled:
            self.holder.accept(self.governor.permit(batch, DEPTHS))
        mode, permit = self.holder.mode_for(self.now, batch), self.holder.permit
        depth = depth_at(permit.depths, batch) if mode is PermitMode.ON else 0
        if depth:
            self.holder.spend(batch * (depth + 1))
            self.speculated += batch * (depth + 1)
        requests = tuple(RequestTokens(id_, depth + 1, depth, depth) for id_ in range(batch))
        start, self.now = self.now, self.now + ROUND_SECONDS
        record = RoundRecord(permit.id, mode, start, self.now, requests, depth=depth)
        self.on_the_way.append(record._replace(seconds=ROUND_SECONDS))
        return depth

    def run(self, seconds, batch=1, **options):
        return [self.round(batch, **options) for _ in range(round(seconds / ROUND_SECONDS))]
