"""From a grant to permits, and from the records of rounds to the meter and pairs of blocks."""

import math
from collections.abc import Callable

from specrelease_api.control import Grant, Mode
from specrelease_pod.governor.blocks import Blocks
from specrelease_pod.governor.requests import OpenRequests, RequestRecord
from specrelease_pod.governor.trial import TrialMeter
from specrelease_pod.permit import Permit, PermitMode, most_tokens
from specrelease_pod.records import RoundRecord

PERMIT_SECONDS = 2.0
"""How long an engine speculates on after its governor has stalled or died."""
# Slices are measured at equal load, so they need not wait for a backlog to clear.
_SLICED_SHARE = 1 / 3
_MODES = {Mode.OFF: PermitMode.OFF, Mode.SHADOW: PermitMode.SHADOW, Mode.ON: PermitMode.ON}


class Exposure:
    def __init__(
        self,
        coin: Callable[[], bool],
        epoch_time: Callable[[float], float],
        *,
        is_sliced: bool = True,
    ) -> None:
        self.trial = TrialMeter()
        self.requests = OpenRequests()
        self._blocks = Blocks(coin, epoch_time, self.trial.add_pair, is_sliced=is_sliced)
        self._decode_share = _SLICED_SHARE if is_sliced else 1
        self._permit = Permit()
        self._terms: tuple[object, ...] = ()
        self._speculated = 0
        """In every trial, as the engine counts them."""

    @property
    def in_baseline(self) -> bool:
        return self._blocks.in_baseline

    def regrant(self, grant: Grant) -> None:
        before = self.trial.grant
        if (grant.trial, grant.mode) != (before.trial, before.mode):
            self._blocks.discard()
        self.trial.regrant(grant)

    def interrupt(self) -> None:
        """Speculation was withdrawn, however briefly."""
        self._blocks.discard()

    def permit(
        self,
        now: float,
        batch: int,
        depths: tuple[int, ...],
        *,
        enabled: bool,
        until: float | None = None,
    ) -> Permit:
        """The last one again, unless its terms have changed or half of its life is gone."""
        mode, budget = self._allow(now, most_tokens(depths, batch), enabled)
        terms = mode, depths, until, None if budget is None else self._speculated + budget
        expires_at = min(now + PERMIT_SECONDS, math.inf if until is None else until)
        if terms != self._terms or expires_at - self._permit.expires_at > PERMIT_SECONDS / 2:
            id_, self._terms = self._permit.id + 1, terms
            self._permit = Permit(id_, mode, depths, budget, self._speculated, expires_at)
        return self._permit

    def record_round(self, round_: RoundRecord) -> None:
        grant, counts, progress = self.trial.grant, self.trial.counts, self.requests.advance(round_)
        speculated, decode_seconds = progress.speculated, self.requests.decode_seconds(round_.end)
        self._blocks.record(progress, self._block_seconds(decode_seconds), decode_seconds)
        self.trial.day = self._blocks.demand.day
        if (paces := self.trial.paces) and (speculated or grant.mode in (Mode.OFF, Mode.ON)):
            is_in_slice = grant.mode is Mode.BLOCKS and progress.has_drafts
            worth = self._blocks.correction if is_in_slice else 1.0
            paces.record_round(progress, grant.block_seconds, len(self.requests), worth)
        tokens = sum(it.committed for it in round_.requests)
        counts["tokens"] += tokens
        if speculated:
            counts["speculated_tokens"] += tokens
            self._speculated += tokens
        if round_.shadow_proposals:
            counts["shadow_proposals"] += round_.shadow_proposals
            counts["shadow_matches"] += round_.shadow_matches

    def record_request(self, request: RequestRecord) -> None:
        self._blocks.record_end(request.ended, request.outcome)

    def _allow(self, now: float, round_tokens: int, enabled: bool) -> tuple[PermitMode, int | None]:
        """The mode and the budget, for a round that outputs at most `round_tokens`; 0 when idle."""
        grant, blocks, budget = self.trial.grant, self._blocks, None
        if enabled and grant.mode is Mode.BLOCKS:
            budget = grant.allowance - self.trial.counts["speculated_tokens"]
            seconds, loaded = (
                self._block_seconds(self.requests.decode_seconds(now)),
                blocks.concurrency >= grant.least_concurrency,
            )
            speculates = blocks.advance(now, seconds, budget, round_tokens, may_begin=loaded)
        elif enabled and grant.mode is Mode.ON and grant.holdback_percent:
            seconds = self._block_seconds(self.requests.decode_seconds(now))
            percent = grant.holdback_percent
            speculates = blocks.hold_back(now, seconds, percent, busy=round_tokens > 0)
        else:
            self.interrupt()
            return _MODES[grant.mode] if enabled else PermitMode.OFF, None
        return (PermitMode.ON, budget) if speculates else (PermitMode.OFF, None)

    def _block_seconds(self, decode_seconds: float) -> float:
        grant = self.trial.grant
        decoding = grant.block_decode_times * decode_seconds
        return max(grant.block_seconds, self._decode_share * decoding)
