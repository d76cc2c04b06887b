"""An engine on the governor's terms: each round runs under a permit, and leaves its records."""

import time

from specrelease_pod.permit import Permit, PermitHolder, PermitMode, depth_at
from specrelease_pod.records import Departure, RequestTokens, RoundRecord
from specrelease_runtime.engine.request import Finish
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.step import Engine


class GovernedEngine:
    def __init__(self, engine: Engine) -> None:
        self.depths = (engine.target.settings.max_depth,)
        """For permits. The engine's own policy chooses within them, in each round."""
        self._engine = engine
        self._holder = PermitHolder()
        self._last_end: float | None = None

    @property
    def batch(self) -> int:
        return min(len(self._engine.scheduler), self._engine.target.limits.max_batch)

    def rest(self) -> None:
        """Time in which nothing waits belongs to no round."""
        self._last_end = None

    def step(self, permit: Permit, now: float) -> tuple[Round, RoundRecord, list[Departure]]:
        began, holder, batch = time.perf_counter(), self._holder, self.batch
        holder.accept(permit)
        mode = holder.mode_for(now, batch)
        round_ = self._engine.step(mode, depth_at(holder.permit.depths, batch))
        if mode is PermitMode.ON:
            holder.spend(round_.tokens)
        start, end = self._last_end or now, now + time.perf_counter() - began
        self._last_end = end
        requests = [
            RequestTokens(it.request_id, len(it.tokens), it.accepted + it.rejected, it.accepted)
            for it in round_.outputs
            if it.tokens
        ]
        record = RoundRecord(
            permit_id=holder.permit.id,
            mode=mode,
            start=start,
            end=end,
            requests=tuple(requests),
            batch=batch,
            prompt_tokens=round_.prompt_rows,
            depth=round_.depth,
            seconds=round_.seconds,
            shadow_proposals=round_.shadow_proposals,
            shadow_matches=round_.shadow_matches,
        )
        departures = [
            Departure(it.request_id, end, it.finish is Finish.ERROR)
            for it in round_.outputs
            if it.finish
        ]
        return round_, record, departures
