"""What a grant lets each round do, and the meter of what live traffic did. Pure logic."""

from collections import Counter
from dataclasses import dataclass

from specrelease_api.blocks import Pair
from specrelease_api.control import Grant, Meter, Mode
from specrelease_api.outcomes import RequestOutcome
from specrelease_pod.governor.blocks import Blocks, Progress
from specrelease_pod.governor.pace import Paces
from specrelease_runtime.engine.request import Finish
from specrelease_runtime.engine.round import Permit, Round

_PERMITS = {Mode.OFF: Permit.OFF, Mode.SHADOW: Permit.SHADOW, Mode.ON: Permit.ON}
_DECODE_TIMES_KEPT = 50


@dataclass(slots=True)
class _Live:
    arrived: float
    first_token: float | None = None


class Exposure:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._grant = Grant()
        self._counts: Counter[str] = Counter()
        self._live: dict[int, _Live] = {}
        self._mean_decode_seconds = 0.0
        self._decodes = 0
        self._paces: Paces | None = None

    @property
    def meter(self) -> Meter:
        paces = tuple(self._paces.by_level.values()) if self._paces else None
        return Meter(trial=self._grant.trial, paces=paces, **self._counts)

    @property
    def in_baseline(self) -> bool:
        return self._blocks.in_baseline

    def take_pairs(self) -> list[Pair]:
        return self._blocks.take_pairs()

    def regrant(self, grant: Grant) -> None:
        if grant.trial != self._grant.trial:
            self._counts.clear()
            self._blocks.take_pairs()
            self._paces = None
        if (grant.trial, grant.mode) != (self._grant.trial, self._grant.mode):
            self._blocks.discard()
        if grant.timed and not self._paces:
            self._paces = Paces()
        self._grant = grant

    def interrupt(self) -> None:
        """Speculation was withdrawn, however briefly."""
        self._blocks.discard()

    def permit(self, now: float, *, enabled: bool, round_tokens: int) -> Permit:
        """For a round that begins now and outputs at most `round_tokens`; 0 when idle."""
        grant, seconds = self._grant, self._block_seconds(now)
        if enabled and grant.mode is Mode.BLOCKS:
            unspent = grant.allowance - self._counts["speculated_tokens"]
            loaded = self._blocks.concurrency >= grant.least_concurrency
            speculates = self._blocks.advance(now, seconds, unspent, round_tokens, may_begin=loaded)
        elif enabled and grant.mode is Mode.ON and grant.holdback_percent:
            percent, busy = grant.holdback_percent, round_tokens > 0
            speculates = self._blocks.hold_back(now, seconds, percent, busy=busy)
        else:
            self.interrupt()
            return _PERMITS[grant.mode] if enabled else Permit.OFF
        return Permit.ON if speculates else Permit.OFF

    def arrive(self, request_id: int, arrived: float) -> None:
        self._live[request_id] = _Live(arrived)

    def record(self, round_: Round, permit: Permit, start: float, end: float) -> None:
        decoded = {id_: 0 for id_, live in self._live.items() if live.first_token is not None}
        first_token_seconds = []
        for output in round_.outputs:
            if output.request_id in decoded:
                decoded[output.request_id] = len(output.tokens)
            elif output.tokens:
                live = self._live[output.request_id]
                live.first_token = end
                first_token_seconds.append(end - live.arrived)
        progress = Progress(start, end, decoded, tuple(first_token_seconds))
        self._blocks.record(progress, self._block_seconds(end))
        as_it_would_serve = permit is Permit.ON or self._grant.mode in (Mode.OFF, Mode.ON)
        if self._paces and self._grant.timed and as_it_would_serve:
            self._paces.record_round(progress, self._grant.block_seconds, len(self._live))
        self._counts.update(
            tokens=round_.tokens,
            speculated_tokens=round_.tokens if permit is Permit.ON else 0,
            shadow_proposals=round_.shadow_proposals,
            shadow_matches=round_.shadow_matches,
        )
        for output in round_.outputs:
            if output.finish:
                self.leave(output.request_id, end)

    def forget(self, request_id: int) -> None:
        """The request neither ended nor failed."""
        self._live.pop(request_id, None)

    def leave(self, request_id: int, now: float) -> None:
        live = self._live.pop(request_id, None)
        if live and live.first_token is not None:
            self._decodes = min(self._decodes + 1, _DECODE_TIMES_KEPT)
            seconds = now - live.first_token
            self._mean_decode_seconds += (seconds - self._mean_decode_seconds) / self._decodes

    def count(self, outcome: RequestOutcome, now: float) -> None:
        """Once for a request, however many choices it has."""
        self._blocks.record_end(now, outcome)

    def count_own(self, round_: Round, now: float) -> int:
        """Where no client waits, a request's finish is its outcome. Returns those served."""
        outcomes = [
            RequestOutcome.FAILED if output.finish is Finish.ERROR else RequestOutcome.SERVED
            for output in round_.outputs
            if output.finish
        ]
        for outcome in outcomes:
            self.count(outcome, now)
        return outcomes.count(RequestOutcome.SERVED)

    def _block_seconds(self, now: float) -> float:
        decode_seconds = self._mean_decode_seconds
        if not self._decodes:
            # Until one ends, requests are known only to last as long as the oldest has.
            starts = [it.first_token for it in self._live.values() if it.first_token is not None]
            decode_seconds = now - min(starts, default=now)
        return max(self._grant.block_seconds, self._grant.block_decode_times * decode_seconds)
